"""Attention over a paged KV cache, in plain torch."""

import torch
import torch.nn.functional as F

from rl_base.kernels.paged_attention.layout import LayerCache, StepBatch


class PagedAttention:
    def paged_attention(self, query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        """Causal attention of each token over its sequence's blocks, as [tokens, heads * head_dim]."""
        starts, counts = batch.starts[:-1], batch.starts.diff()
        output = torch.empty_like(query)
        # Decodes go apart from prefills, so that they are not padded to a prefill's length.
        for chosen in (counts == 1, counts > 1):
            if chosen.any():
                steps = torch.arange(int(counts[chosen].max()), device=query.device)
                tokens = starts[chosen, None] + steps.minimum(counts[chosen, None] - 1)
                tables = batch.block_table[batch.sequences[tokens[:, 0]]]
                attended = _padded_attention(query[tokens], batch.positions[tokens], tables, cache)
                real = steps < counts[chosen, None]
                output[tokens[real]] = attended[real]
        return output.flatten(1)


def _padded_attention(
    query: torch.Tensor, positions: torch.Tensor, block_table: torch.Tensor, cache: LayerCache
) -> torch.Tensor:
    block_size = cache.values.shape[2]
    block_table = block_table[:, : int(positions.max()) // block_size + 1]
    keys = cache.keys[block_table].permute(0, 2, 1, 4, 3).flatten(2, 3)
    values = cache.values[block_table].transpose(1, 2).flatten(2, 3)
    visible = torch.arange(keys.shape[2], device=query.device) <= positions[:, None, :, None]
    # Unwritten slots may hold NaN, which a mask alone would let through.
    unwritten = ~visible[:, :, -1, :, None]
    keys, values = keys.masked_fill(unwritten, 0), values.masked_fill(unwritten, 0)
    attended = F.scaled_dot_product_attention(query.transpose(1, 2), keys, values, visible, enable_gqa=True)
    return attended.transpose(1, 2)
