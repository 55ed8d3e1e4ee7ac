"""Attention over a prefix tree, through torch's fused CPU kernels. Its cost follows the tree."""

from typing import Any

import torch

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def tree_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """On [1, heads, nodes, head_dim]. Node i attends to node j where j <= i < ends[j]."""
    return _SegmentAttention.apply(query, key, value, _segments(ends))


def _segments(subtree_ends: torch.Tensor) -> list[tuple[slice, slice]]:
    """Each unbranched run of nodes, and the nodes that see it: itself and its subtree."""
    ends, lengths = subtree_ends.unique_consecutive(return_counts=True)
    runs = zip(lengths.cumsum(0).tolist(), lengths.tolist(), ends.tolist(), strict=True)
    return [(slice(stop - length, stop), slice(stop - length, end)) for stop, length, end in runs]


class _SegmentAttention(torch.autograd.Function):
    """Causal attention of each segment's subtree over the segment, merged by log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: list[tuple[slice, slice]]
    ) -> torch.Tensor:
        output = torch.zeros_like(query, dtype=torch.float32)
        total = torch.full(query.shape[:3], -torch.inf)
        for keys, queries in segments:
            part, weight = _flash(query[:, :, queries], key[:, :, keys], value[:, :, keys], is_causal=True)
            output[:, :, queries].lerp_(part.float(), torch.sigmoid(weight - total[:, :, queries])[..., None])
            total[:, :, queries] = torch.logaddexp(total[:, :, queries], weight)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, total)
        ctx.segments = segments
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, total = ctx.saved_tensors
        of_query = torch.zeros_like(query, dtype=torch.float32)
        of_key, of_value = torch.empty_like(key), torch.empty_like(value)
        # Given the merged output and log-sum-exp, the kernel yields exactly this segment's share.
        for keys, queries in ctx.segments:
            inputs = (query[:, :, queries], key[:, :, keys], value[:, :, keys])
            merged = (output[:, :, queries], total[:, :, queries])
            share, of_key[:, :, keys], of_value[:, :, keys] = _flash_backward(
                gradient[:, :, queries], *inputs, *merged, 0.0, True
            )
            of_query[:, :, queries] += share
        return of_query.to(query.dtype), of_key, of_value, None
