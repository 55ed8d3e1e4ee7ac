"""The tensors that kernels share: a layer's KV blocks and the tokens of one step."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class LayerCache:
    keys: torch.Tensor  # [blocks, kv_heads, head_dim, block_size]: transposed, so one vector holds many tokens
    values: torch.Tensor  # [blocks, kv_heads, block_size, head_dim]
    routing: torch.Tensor | None = None  # [blocks, block_size, active experts], in a mixture of experts


@dataclass(frozen=True)
class StepBatch:
    """The tokens of all sequences in one row, each sequence's together and in order. All int32."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    sequences: torch.Tensor  # [tokens], each token's row of `block_table`
    block_table: torch.Tensor  # [sequences, most blocks], padded with 0
    starts: torch.Tensor  # [sequences + 1], where each one's tokens begin
    longest_chunk: int  # the most tokens of one sequence; 1 in a decode step

    def slots(self, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's block, and its place in it."""
        return self.block_table[self.sequences, self.positions // block_size], self.positions % block_size
