"""Attention over a prefix tree, through torch's fused CPU kernels. Its cost follows the tree."""

import torch

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attend_by_segments(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, ends: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention of each segment's subtree over the segment, merged by log-sum-exp, which it returns too.

    Heads are [1, heads, nodes, head_dim]. Node i attends to node j where j <= i < ends[j].
    """
    output = torch.zeros_like(query, dtype=torch.float32)
    total = torch.full(query.shape[:3], -torch.inf)
    for keys, queries in _segments(ends):
        part, weight = _flash(query[:, :, queries], key[:, :, keys], value[:, :, keys], is_causal=True)
        output[:, :, queries].lerp_(part.float(), torch.sigmoid(weight - total[:, :, queries])[..., None])
        total[:, :, queries] = torch.logaddexp(total[:, :, queries], weight)
    return output.to(query.dtype), total


def gradients_by_segments(
    grad_output: torch.Tensor,
    output: torch.Tensor,
    total: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    ends: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    grad_query = torch.zeros_like(query, dtype=torch.float32)
    grad_key, grad_value = torch.empty_like(key), torch.empty_like(value)
    # Given the merged output and log-sum-exp, the kernel yields exactly this segment's share.
    for keys, queries in _segments(ends):
        inputs = (query[:, :, queries], key[:, :, keys], value[:, :, keys])
        merged = (output[:, :, queries], total[:, :, queries])
        share, grad_key[:, :, keys], grad_value[:, :, keys] = _flash_backward(
            grad_output[:, :, queries], *inputs, *merged, 0.0, True
        )
        grad_query[:, :, queries] += share
    return grad_query.to(query.dtype), grad_key, grad_value


def _segments(subtree_ends: torch.Tensor) -> list[tuple[slice, slice]]:
    """Each unbranched run of nodes, and the nodes that see it: itself and its subtree."""
    ends, lengths = subtree_ends.unique_consecutive(return_counts=True)
    runs = zip(lengths.cumsum(0).tolist(), lengths.tolist(), ends.tolist(), strict=True)
    return [(slice(stop - length, stop), slice(stop - length, end)) for stop, length, end in runs]
