"""The parts of a Megatron layer that run on our kernels. Megatron keeps the parallel linear layers between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP

from megatron_rl.trainer.packing import PackedBatch, Trunk
from rl_base.kernels.training import choose_kernels
from rl_base.kernels.training.reference import AttentionInputs
from rl_base.models.architecture import Architecture


@dataclass(frozen=True)
class NodeContext:
    """Travels as Megatron's `attention_bias`, which reaches each layer untouched, in a recomputation too."""

    batch: PackedBatch
    forward_only: bool
    rotations: torch.Tensor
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


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Tells Megatron to sum this gradient over the tensor ranks, which each see other tokens.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _cheap(partial(choose_kernels(x.device, x.dtype).rms_norm, x, self.weight, self.eps))


class TreeAttention(SelfAttention):
    """In place of a mask and a bias it is handed each node's subtree end and context."""

    def forward(
        self, hidden_states: torch.Tensor, attention_mask: torch.Tensor, attention_bias: NodeContext, **_: Any
    ) -> tuple[torch.Tensor, None]:
        qkv = self.linear_qkv(hidden_states)[0]
        qkv = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        borrowed = qkv.new_empty(0, qkv.shape[1], 2, qkv.shape[3])
        if trunk := attention_bias.batch.trunk:
            if attention_bias.batch.role == "borrow":
                borrowed = self._borrow(trunk)
            else:
                self._lend_or_settle(qkv, trunk, attention_bias)
        qk_norm = torch.stack([self.q_layernorm.weight, self.k_layernorm.weight]) if self.config.qk_layernorm else None
        rotations, eps = attention_bias.rotations, self.config.layernorm_epsilon
        inputs = AttentionInputs(qkv, borrowed, qk_norm, rotations, attention_mask, eps)
        return self.linear_proj(choose_kernels(qkv.device, qkv.dtype).self_attention(inputs).view(len(qkv), 1, -1))

    def _borrow(self, trunk: Trunk) -> torch.Tensor:
        def owe(gradient: torch.Tensor) -> None:
            trunk.gradients[self] = gradient.float() + trunk.gradients.get(self, 0)

        borrowed = trunk.heads[self].detach().requires_grad_()
        borrowed.register_hook(owe)
        return borrowed

    def _lend_or_settle(self, qkv: torch.Tensor, trunk: Trunk, context: NodeContext) -> None:
        def settle(gradient: torch.Tensor) -> torch.Tensor:
            del trunk.heads[self]
            total = gradient.clone()
            total[: trunk.length, :, -2:] += trunk.gradients.pop(self)
            return total

        if context.batch.role == "lend":
            trunk.heads[self] = qkv[: trunk.length, :, -2:].detach().clone(memory_format=torch.contiguous_format)
        elif context.forward_only:
            del trunk.heads[self]
        elif qkv.requires_grad:  # not in the first of a recomputed layer's two passes
            qkv.register_hook(settle)


class Router(torch.nn.Module):
    """Sends each token to the experts that the engine chose, since near ties would otherwise fall differently."""

    def __init__(self, layer: Any, shape: Architecture) -> None:
        super().__init__()
        self.weight = layer.mlp.router.weight
        self._shape = shape
        self._replayed: torch.Tensor | None = None
        layer.register_forward_pre_hook(self._note_routing, with_kwargs=True)

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        probabilities = F.linear(hidden_states.flatten(0, -2), self.weight).float().softmax(-1)
        replayed, self._replayed = self._replayed, None
        experts = probabilities.detach().topk(self._shape.active_experts)[1] if replayed is None else replayed
        chosen = torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, experts, True)
        weights = probabilities * chosen
        if self._shape.renormalize_routing:
            weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
        return weights, chosen  # in fp32, as in the engine

    def _note_routing(self, layer: Any, _: Any, arguments: dict[str, Any]) -> None:
        routing = arguments["attention_bias"].routing
        self._replayed = None if routing is None else routing[:, layer.layer_number - 1].long()


class GatedMLP(MLP):
    """An expert is also given each token's routing weight."""

    def forward(
        self, hidden_states: torch.Tensor, per_token_scale: torch.Tensor | None = None, **_: Any
    ) -> tuple[torch.Tensor, None]:
        gate_up = self.linear_fc1(hidden_states)[0]
        swiglu = partial(choose_kernels(gate_up.device, gate_up.dtype).swiglu, gate_up)
        gated = _cheap(swiglu)
        if per_token_scale is not None:
            gated = _scaled(gated, per_token_scale)
            vars(gated)["compute"] = lambda: _scaled(swiglu(), per_token_scale)
        return self.linear_fc2(gated)


def recomputing_cheap_results() -> torch.autograd.graph.saved_tensors_hooks:
    """Norms and gates are a third of what a backward pass needs, and take next to no time to compute again."""

    def pack(tensor: torch.Tensor) -> torch.Tensor | Callable[[], torch.Tensor]:
        whole = tensor if tensor._base is None else tensor._base  # Megatron passes views on
        if not (compute := vars(whole).get("compute")):
            return tensor.detach()
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: compute().as_strided(*view)

    def unpack(saved: torch.Tensor | Callable[[], torch.Tensor]) -> torch.Tensor:
        with torch.no_grad():
            return saved if isinstance(saved, torch.Tensor) else saved()

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _cheap(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    result = compute()
    vars(result)["compute"] = compute
    return result


def _scaled(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (rows * scales[:, None]).to(rows.dtype)
