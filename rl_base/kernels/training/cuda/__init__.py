"""The trainer's kernels on a GPU, as launches of Triton programs. Matrix products stay with cuBLAS."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton

from rl_base.kernels.inference.cuda import TritonKernels as EngineKernels
from rl_base.kernels.training.cuda.attention import attend, key_gradients, query_gradients
from rl_base.kernels.training.cuda.heads import split_heads, split_heads_backward
from rl_base.kernels.training.cuda.rows import softmax_gradient, softmax_statistics, sum_rows, swiglu_backward
from rl_base.kernels.training.reference import AttentionGradients, AttentionInputs, Kernels, SoftmaxGradient

_COLUMNS = 1024  # for each program
_HEAD_VALUES = 4096  # for each program
_LOGITS = 4096  # at a time


class TritonKernels(Kernels):
    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        return _SwiGlu.apply(gate_up.contiguous())

    def sum_rows(self, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        (nodes, terms), width = places.shape, rows.shape[1]
        sums = rows.new_empty(nodes, width)
        sum_rows[nodes, triton.cdiv(width, _COLUMNS)](sums, rows.contiguous(), places, terms, width, _COLUMNS)
        return sums

    def attend(self, inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor]:
        query, key, value = _split(inputs)
        output, normalizers = torch.empty_like(query), inputs.rotations.new_empty(query.shape[:2])
        tiles, tree = _tiled_tree(inputs)
        attend[tiles, query.shape[1]](output, normalizers, query, key, value, *tree, num_stages=2)
        return output, normalizers

    def attend_backward(
        self, inputs: AttentionInputs, output: torch.Tensor, normalizers: torch.Tensor, of_output: torch.Tensor
    ) -> AttentionGradients:
        query, key, value = _split(inputs)
        of_query, of_key, of_value, alongs = map(torch.empty_like, (query, key, key, normalizers))
        tiles, tree = _tiled_tree(inputs)
        known = (alongs, of_output, normalizers, query, key, value, *tree)
        query_gradients[tiles, query.shape[1]](of_query, output, *known, num_stages=2)
        key_gradients[tiles, key.shape[1]](of_key, of_value, *known, num_stages=2)
        del query, key, value, known  # before their like is allocated again
        return _split_backward(inputs, of_query, of_key, of_value)

    def softmax_statistics(self, logits: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
        statistics = temperatures.new_empty(len(logits), 3)
        softmax_statistics[len(logits),](statistics, logits, temperatures, logits.shape[1], _LOGITS, num_warps=8)
        return statistics.T

    def softmax_gradient(self, logits: torch.Tensor, temperatures: torch.Tensor, of: SoftmaxGradient) -> torch.Tensor:
        rows, ids = logits.shape
        first_terms = torch.searchsorted(of.rows, torch.arange(rows + 1, device=logits.device))
        terms = (of.normalizers, of.pulls, of.spreads, first_terms, of.columns, of.pushes)
        softmax_gradient[rows, triton.cdiv(ids, _LOGITS)](logits, temperatures, *terms, ids, _LOGITS)
        return logits


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate_up)
        return EngineKernels().swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> torch.Tensor:
        (gate_up,) = ctx.saved_tensors
        of_gate_up, (rows, width) = torch.empty_like(gate_up), of_output.flatten(0, -2).shape
        swiglu_backward[rows, triton.cdiv(width, _COLUMNS)](
            of_gate_up, of_output.contiguous(), gate_up, width, _COLUMNS
        )
        return of_gate_up


def _split(inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Queries and keys, normed and rotated, and values, which are a view unless some are borrowed."""
    qkv, borrowed = inputs.qkv, inputs.borrowed
    own, kv_heads, slots, head_dim = qkv.shape
    query = qkv.new_empty(own, kv_heads * (slots - 2), head_dim)
    key = qkv.new_empty(len(inputs.ends), kv_heads, head_dim)
    for heads, first in ((qkv, len(borrowed)), (borrowed, 0)):
        if len(heads):
            split_heads[_programs(heads),](query, key[first:], *_split_arguments(heads, first, inputs))
    return query, key, torch.cat([borrowed[:, :, -1], qkv[:, :, -1]]) if len(borrowed) else qkv[:, :, -1]


def _split_backward(
    inputs: AttentionInputs, of_query: torch.Tensor, of_key: torch.Tensor, of_value: torch.Tensor
) -> AttentionGradients:
    qkv, borrowed, qk_norm = inputs[:3]
    of_qkv, of_borrowed, sums = torch.empty_like(qkv), torch.empty_like(borrowed), []
    for of_heads, heads, first in ((of_qkv, qkv, len(borrowed)), (of_borrowed, borrowed, 0)):
        if len(heads):
            of_norms = None if qk_norm is None else inputs.rotations.new_empty(_programs(heads), *qk_norm.shape)
            gradients = (of_heads, of_norms, of_query, of_key[first:], of_value[first:])
            split_heads_backward[_programs(heads),](*gradients, *_split_arguments(heads, first, inputs))
            sums += [] if of_norms is None else [of_norms.sum(0)]
    return of_qkv, of_borrowed, torch.stack(sums).sum(0).to(qkv.dtype) if sums else None


def _programs(heads: torch.Tensor) -> int:
    return triton.cdiv(heads.shape[:3].numel() * triton.next_power_of_2(heads.shape[3]), _HEAD_VALUES)


def _split_arguments(heads: torch.Tensor, first_node: int, inputs: AttentionInputs) -> tuple[Any, ...]:
    nodes, kv_heads, slots, head_dim = heads.shape
    width = triton.next_power_of_2(head_dim)
    sizes: tuple[int, ...] = (nodes * kv_heads * slots, kv_heads, slots - 2, head_dim // 2, inputs.rotations.shape[1])
    sizes += (_HEAD_VALUES // width, width // 2)
    return heads, inputs.qk_norm, inputs.rotations[first_node:], float(inputs.eps), *sizes


def _tiled_tree(inputs: AttentionInputs) -> tuple[int, tuple[Any, ...]]:
    """The number of tiles, and the arguments that all of attention's programs end with."""
    (_, kv_heads, slots, head_dim), ends, borrowed = inputs.qkv.shape, inputs.ends, len(inputs.borrowed)
    tile, width = 64 if head_dim * inputs.qkv.itemsize <= 256 else 32, max(triton.next_power_of_2(head_dim), 16)
    sizes = (kv_heads * (slots - 2), kv_heads, head_dim, 1 if borrowed else slots, tile, width)
    tree = (ends, *_visible_tiles(ends, tile), len(ends), borrowed)
    return triton.cdiv(len(ends), tile), (*tree, head_dim**-0.5, *sizes)


@functools.lru_cache(maxsize=4)  # by identity: all layers pass the same tensor
def _visible_tiles(ends: torch.Tensor, tile: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each tile of queries: how many tiles of keys it sees, and which, at the start of its row."""
    reaches = F.pad(ends, (0, -len(ends) % tile)).view(-1, tile).amax(1)
    firsts = torch.arange(0, len(ends), tile, device=ends.device)
    visible = (firsts <= firsts[:, None]) & (firsts[:, None] < reaches)
    return visible.sum(1, dtype=torch.int32), visible.byte().argsort(dim=1, descending=True, stable=True).int()
