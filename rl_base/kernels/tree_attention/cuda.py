"""Tree attention on a GPU."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton

from rl_base.kernels.rope.programs import split_heads, split_heads_backward
from rl_base.kernels.rope.reference import rotary_dim
from rl_base.kernels.tree_attention import programs
from rl_base.kernels.tree_attention.reference import AttentionGradients, AttentionInputs, TreeAttention

_HEAD_VALUES = 4096  # for each program


class TritonTreeAttention(TreeAttention):
    def tree_attention_forward(self, inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor]:
        query, key, value = _split(inputs)
        output, normalizers = torch.empty_like(query), inputs.rotations.new_empty(query.shape[:2])
        tiles, tree = _tiled_tree(inputs)
        programs.attend[tiles, query.shape[1]](output, normalizers, query, key, value, *tree, num_stages=2)
        return output, normalizers

    def tree_attention_backward(
        self, inputs: AttentionInputs, output: torch.Tensor, normalizers: torch.Tensor, grad_output: torch.Tensor
    ) -> AttentionGradients:
        query, key, value = _split(inputs)
        grad_query, grad_key, grad_value, deltas = map(torch.empty_like, (query, key, key, normalizers))
        tiles, tree = _tiled_tree(inputs)
        known = (deltas, grad_output, normalizers, query, key, value, *tree)
        programs.query_gradients[tiles, query.shape[1]](grad_query, output, *known, num_stages=2)
        programs.key_gradients[tiles, key.shape[1]](grad_key, grad_value, *known, num_stages=2)
        del query, key, value, known  # before their like is allocated again
        return _split_backward(inputs, grad_query, grad_key, grad_value)


def _split(inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Queries and keys, normed and rotated, and values, which are a view unless there is a prefix."""
    qkv, prefix_kv = inputs.qkv, inputs.prefix_kv
    own, kv_heads, slots, head_dim = qkv.shape
    query = qkv.new_empty(own, kv_heads * (slots - 2), head_dim)
    key = qkv.new_empty(len(inputs.ends), kv_heads, head_dim)
    for heads, first in ((qkv, len(prefix_kv)), (prefix_kv, 0)):
        if len(heads):
            split_heads[_program_count(heads),](query, key[first:], *_split_arguments(heads, first, inputs))
    return query, key, torch.cat([prefix_kv[:, :, -1], qkv[:, :, -1]]) if len(prefix_kv) else qkv[:, :, -1]


def _split_backward(
    inputs: AttentionInputs, grad_query: torch.Tensor, grad_key: torch.Tensor, grad_value: torch.Tensor
) -> AttentionGradients:
    qkv, prefix_kv, qk_norm = inputs[:3]
    grad_qkv, grad_prefix_kv, sums = torch.empty_like(qkv), torch.empty_like(prefix_kv), []
    for grad_heads, heads, first in ((grad_qkv, qkv, len(prefix_kv)), (grad_prefix_kv, prefix_kv, 0)):
        if len(heads):
            grad_norms = None if qk_norm is None else inputs.rotations.new_empty(_program_count(heads), *qk_norm.shape)
            gradients = (grad_heads, grad_norms, grad_query, grad_key[first:], grad_value[first:])
            split_heads_backward[_program_count(heads),](*gradients, *_split_arguments(heads, first, inputs))
            sums += [] if grad_norms is None else [grad_norms.sum(0)]
    return grad_qkv, grad_prefix_kv, torch.stack(sums).sum(0).to(qkv.dtype) if sums else None


def _program_count(heads: torch.Tensor) -> int:
    return triton.cdiv(heads.shape[:3].numel() * triton.next_power_of_2(heads.shape[3]), _HEAD_VALUES)


def _split_arguments(heads: torch.Tensor, first_node: int, inputs: AttentionInputs) -> tuple[Any, ...]:
    nodes, kv_heads, slots, head_dim = heads.shape
    width = triton.next_power_of_2(head_dim)
    sizes: tuple[int, ...] = (
        nodes * kv_heads * slots,
        kv_heads,
        slots - 2,
        head_dim // 2,
        rotary_dim(inputs.rotations, head_dim),
    )
    sizes += (_HEAD_VALUES // width, width // 2)
    return heads, inputs.qk_norm, inputs.rotations[first_node:], float(inputs.eps), *sizes


def _tiled_tree(inputs: AttentionInputs) -> tuple[int, tuple[Any, ...]]:
    """The number of tiles, and the arguments that all of attention's programs end with."""
    (_, kv_heads, slots, head_dim), ends, prefix = inputs.qkv.shape, inputs.ends, len(inputs.prefix_kv)
    tile, width = 64 if head_dim * inputs.qkv.itemsize <= 256 else 32, max(triton.next_power_of_2(head_dim), 16)
    sizes = (kv_heads * (slots - 2), kv_heads, head_dim, 1 if prefix else slots, tile, width)
    tree = (ends, *_visible_tiles(ends, tile), len(ends), prefix)
    return triton.cdiv(len(ends), tile), (*tree, head_dim**-0.5, *sizes)


@functools.lru_cache(maxsize=4)  # by identity: all layers pass the same tensor
def _visible_tiles(ends: torch.Tensor, tile: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each tile of queries: how many tiles of keys it sees, and which, at the start of its row."""
    reaches = F.pad(ends, (0, -len(ends) % tile)).view(-1, tile).amax(1)
    firsts = torch.arange(0, len(ends), tile, device=ends.device)
    visible = (firsts <= firsts[:, None]) & (firsts[:, None] < reaches)
    return visible.sum(1, dtype=torch.int32), visible.byte().argsort(dim=1, descending=True, stable=True).int()
