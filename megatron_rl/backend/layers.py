"""The parts of a Megatron layer that run on our kernels. Megatron keeps the parallel linear layers between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP

from inference_server.model.architecture import Architecture
from megatron_rl.kernels import choose_kernels
from megatron_rl.packing import PackedBatch, Trunk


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


class TreeAttention(torch.nn.Module):
    """As `core_attention`. In place of a mask and a bias it is handed each node's subtree end and context."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        subtree_ends: torch.Tensor,
        attention_bias: NodeContext,
        **_: Any,
    ) -> torch.Tensor:
        query, key, value = (heads.squeeze(1) for heads in (query, key, value))  # from [nodes, 1, heads, head_dim]
        if trunk := attention_bias.batch.trunk:
            key, value = self._through_trunk(torch.stack([key, value]), trunk, attention_bias)
        kernels = choose_kernels(query.device, query.dtype)
        attended = kernels.attention(query, key, value, attention_bias.rotations, subtree_ends)
        return attended.flatten(1).unsqueeze(1)

    def _through_trunk(self, heads: torch.Tensor, trunk: Trunk, context: NodeContext) -> torch.Tensor:
        """From and to [keys and values, nodes, heads, head_dim]."""

        def owe(gradient: torch.Tensor) -> None:
            trunk.gradients[self] = gradient.float() + trunk.gradients.get(self, 0)

        def settle(gradient: torch.Tensor) -> torch.Tensor:
            del trunk.heads[self]
            total = gradient.clone()
            total[:, : trunk.length] += trunk.gradients.pop(self)
            return total

        if context.batch.role == "lend":
            trunk.heads[self] = heads[:, : trunk.length].detach().clone()
        elif context.batch.role == "borrow":
            borrowed = trunk.heads[self].detach().requires_grad_()
            borrowed.register_hook(owe)
            return torch.cat([borrowed, heads], dim=1)
        elif context.forward_only:
            del trunk.heads[self]
        elif heads.requires_grad:  # not in the first of a recomputed layer's two passes
            heads.register_hook(settle)
        return heads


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
        experts = probabilities.topk(self._shape.active_experts)[1] if self._replayed is None else self._replayed
        chosen = torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, experts, True)
        weights = probabilities * chosen
        if self._shape.renormalize_routing:
            weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
        return weights.to(hidden_states.dtype), chosen

    def _note_routing(self, layer: Any, _: Any, arguments: dict[str, Any]) -> None:
        routing = arguments["attention_bias"].routing
        self._replayed = None if routing is None else routing[:, layer.layer_number - 1].long()


class GatedMLP(MLP):
    def forward(self, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        gate_up = self.linear_fc1(hidden_states)[0]
        return self.linear_fc2(_cheap(partial(choose_kernels(gate_up.device, gate_up.dtype).swiglu, gate_up)))


def recomputing_cheap_results() -> torch.autograd.graph.saved_tensors_hooks:
    """Norms and gates are a third of what a backward pass needs, and take next to no time to compute again."""

    def pack(tensor: torch.Tensor) -> torch.Tensor | Callable[[], torch.Tensor]:
        whole = tensor if tensor._base is None else tensor._base  # Megatron passes views on
        same = whole.shape == tensor.shape and whole.stride() == tensor.stride()
        return (same and vars(whole).get("compute")) or tensor.detach()

    def unpack(saved: torch.Tensor | Callable[[], torch.Tensor]) -> torch.Tensor:
        with torch.no_grad():
            return saved if isinstance(saved, torch.Tensor) else saved()

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _cheap(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    result = compute()
    vars(result)["compute"] = compute
    return result
