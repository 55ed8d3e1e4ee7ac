"""Carries the keys and values of a shared prefix from one micro-batch to the next, and their gradients back.

The cache holds one path from the tree's root, by position. Megatron's schedules run all forward passes in one order and
all backward passes in the same, but a pipeline stage runs some forward passes ahead. So only forward passes touch the
keys and values, never in place, and only backward passes touch the gradients.
"""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class PrefixCache:
    """For one run over a list of micro-batches. Tensors are by layer, as [positions, kv_heads, 2, head_dim]."""

    longest: int  # prefix that one of them reads
    keys_values: dict[object, torch.Tensor] = field(default_factory=dict)  # before QK-norm and RoPE
    gradients: dict[object, torch.Tensor] = field(default_factory=dict)  # in fp32

    def clear(self) -> None:
        self.keys_values.clear()
        self.gradients.clear()


@dataclass(frozen=True)
class SharedPrefix:
    """One micro-batch's use of the cache. The fields are those of `MicroBatch`."""

    cache: PrefixCache
    cached: int
    nodes_to_cache: torch.Tensor
    nodes_to_uncache: torch.Tensor
    _for_recomputation: dict[object, torch.Tensor] = field(default_factory=dict)

    def exchange(self, layer: object, qkv: torch.Tensor, forward_only: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Caches what the next micro-batch needs of a layer's `qkv`. Gives `qkv` and the prefix's keys and values."""
        keys_values = self._for_recomputation.pop(layer, None)
        if keys_values is None:
            keys_values = self._update_cache(layer, qkv.detach()[:, :, -2:])
            if not forward_only and not torch.is_grad_enabled():  # the first of a recomputed layer's two passes
                self._for_recomputation[layer] = keys_values
        return _PassGradients.apply(qkv, keys_values, self, layer)

    def _update_cache(self, layer: object, own: torch.Tensor) -> torch.Tensor:
        path = self.cache.keys_values[layer][: self.cached] if self.cached else own.new_empty(0, *own.shape[1:])
        if len(self.nodes_to_cache):
            path = torch.cat([path, own[self.nodes_to_cache]])
        self.cache.keys_values[layer] = path
        return path[: self.cached]


class _PassGradients(torch.autograd.Function):
    """Leaves the prefix's gradient in the cache, and gives nodes that were cached the gradient left for them."""

    @staticmethod
    def forward(
        ctx: Any, qkv: torch.Tensor, keys_values: torch.Tensor, prefix: SharedPrefix, layer: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.prefix, ctx.layer = prefix, layer
        return qkv, keys_values

    @staticmethod
    def backward(ctx: Any, grad_qkv: torch.Tensor, grad_prefix: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cache, cached, nodes = ctx.prefix.cache, ctx.prefix.cached, ctx.prefix.nodes_to_uncache
        if ctx.layer not in cache.gradients:
            shape = (cache.longest, *grad_prefix.shape[1:])
            cache.gradients[ctx.layer] = grad_prefix.new_zeros(shape, dtype=torch.float32)
        gradients = cache.gradients[ctx.layer]
        gradients[:cached] += grad_prefix
        if len(nodes):
            left, grad_qkv = gradients[cached : cached + len(nodes)], grad_qkv.clone()
            grad_qkv[nodes, :, -2:] = (left + grad_qkv[nodes, :, -2:]).to(grad_qkv.dtype)
            left.zero_()
        return grad_qkv, None, None, None
