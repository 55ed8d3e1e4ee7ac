"""The parts of a Megatron layer that run on our kernels. Megatron keeps the parallel linear layers between them."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.attention import SelfAttention

from megatron_rl.trainer.backend.context_parallel import gather_heads, scatter_heads
from megatron_rl.trainer.packing import PackedBatch
from rl_base.kernels import AttentionInputs, choose_kernels


@dataclass(frozen=True)
class NodeContext:
    """Travels as Megatron's `attention_bias`, which reaches each layer untouched, in a recomputation too."""

    batch: PackedBatch
    forward_only: bool
    rotations: list[torch.Tensor]  # for each of the model's layers
    routing: torch.Tensor | None  # [this rank's nodes, layers, active experts]


class EmbeddingRows(torch.autograd.Function):
    """Zero for ids of other ranks. Its gradient goes to the rows used, not through a whole second vocabulary."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.weight, ctx.rows = weight, rows.clamp(0, len(weight) - 1)
        ctx.here = (ctx.rows == rows)[:, None]
        return weight[ctx.rows] * ctx.here

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        ctx.weight.main_grad.index_add_(0, ctx.rows, gradient.float() * ctx.here)
        return None, None


class TreeAttention(SelfAttention):
    """In place of a mask and a bias it is handed each node's subtree end and context."""

    def forward(
        self, hidden_states: torch.Tensor, attention_mask: torch.Tensor, attention_bias: NodeContext, **_: Any
    ) -> tuple[torch.Tensor, None]:
        qkv, group = self.linear_qkv(hidden_states)[0], parallel_state.get_context_parallel_group()
        qkv = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        own_shape, qkv = qkv.shape, scatter_heads(qkv, group)
        cached = qkv.new_empty(0, qkv.shape[1], 2, qkv.shape[3])
        if prefix := attention_bias.batch.prefix:
            qkv, cached = prefix.exchange(self, qkv, attention_bias.forward_only)
        qk_norm = torch.stack([self.q_layernorm.weight, self.k_layernorm.weight]) if self.config.qk_layernorm else None
        rotations, eps = attention_bias.rotations[self.layer_number - 1], self.config.layernorm_epsilon
        inputs = AttentionInputs(qkv, cached, qk_norm, rotations, attention_mask, eps)
        output = choose_kernels(qkv.device, qkv.dtype).tree_attention(inputs)
        return self.linear_proj(gather_heads(output, own_shape, group))
