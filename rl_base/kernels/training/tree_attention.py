"""Attention over a prefix tree, through torch's fused CPU kernels. Its cost follows the tree."""

from typing import Any

import torch

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def tree_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """On [1, heads, nodes, head_dim]. Node i attends to node j where j <= i < ends[j]."""
    return _TreeAttention.apply(query, key, value, ends)


def attend_by_segments(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, ends: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention of each segment's subtree over the segment, merged by log-sum-exp, which it returns too."""
    output = torch.zeros_like(query, dtype=torch.float32)
    total = torch.full(query.shape[:3], -torch.inf)
    for keys, queries in _segments(ends):
        part, weight = _flash(query[:, :, queries], key[:, :, keys], value[:, :, keys], is_causal=True)
        output[:, :, queries].lerp_(part.float(), torch.sigmoid(weight - total[:, :, queries])[..., None])
        total[:, :, queries] = torch.logaddexp(total[:, :, queries], weight)
    return output.to(query.dtype), total


def gradients_by_segments(
    of_output: torch.Tensor,
    output: torch.Tensor,
    total: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    ends: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    of_query = torch.zeros_like(query, dtype=torch.float32)
    of_key, of_value = torch.empty_like(key), torch.empty_like(value)
    # Given the merged output and log-sum-exp, the kernel yields exactly this segment's share.
    for keys, queries in _segments(ends):
        inputs = (query[:, :, queries], key[:, :, keys], value[:, :, keys])
        merged = (output[:, :, queries], total[:, :, queries])
        share, of_key[:, :, keys], of_value[:, :, keys] = _flash_backward(
            of_output[:, :, queries], *inputs, *merged, 0.0, True
        )
        of_query[:, :, queries] += share
    return of_query.to(query.dtype), of_key, of_value


def _segments(subtree_ends: torch.Tensor) -> list[tuple[slice, slice]]:
    """Each unbranched run of nodes, and the nodes that see it: itself and its subtree."""
    ends, lengths = subtree_ends.unique_consecutive(return_counts=True)
    runs = zip(lengths.cumsum(0).tolist(), lengths.tolist(), ends.tolist(), strict=True)
    return [(slice(stop - length, stop), slice(stop - length, end)) for stop, length, end in runs]


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        output, total = attend_by_segments(*inputs)
        ctx.save_for_backward(output, total, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *gradients_by_segments(of_output, *ctx.saved_tensors), None
