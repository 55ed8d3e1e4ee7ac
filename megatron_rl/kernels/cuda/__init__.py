"""The trainer's kernels on a GPU, as launches of Triton programs. Matrix products stay with cuBLAS."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton

from inference_server.kernels.cuda import TritonKernels as EngineKernels
from megatron_rl.kernels.cuda.attention import attend, key_gradients, query_gradients
from megatron_rl.kernels.cuda.rows import rotate, softmax_gradient, softmax_statistics, swiglu_backward
from megatron_rl.kernels.reference import Kernels, SoftmaxGradient

_GATES = 1024  # for each program
_LOGITS = 4096  # at a time


class TritonKernels(Kernels):
    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        return _SwiGlu.apply(gate_up.contiguous())

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rotations: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        return _Attention.apply(query, key, value.contiguous(), rotations, ends)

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
        swiglu_backward[rows, triton.cdiv(width, _GATES)](of_gate_up, of_output.contiguous(), gate_up, width, _GATES)
        return of_gate_up


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rotations: torch.Tensor,
        ends: torch.Tensor,
    ) -> torch.Tensor:
        (queries, heads, head_dim), (nodes, kv_heads, _) = query.shape, key.shape
        query, key = _rotated(query, rotations, 1.0), _rotated(key, rotations, 1.0)
        tile, width = 64 if head_dim * query.itemsize <= 256 else 32, max(triton.next_power_of_2(head_dim), 16)
        output, normalizers = torch.empty_like(query), rotations.new_empty(queries, heads)
        ctx.tree = (ends, *_visible_tiles(ends, tile))
        ctx.sizes = (nodes, nodes - queries, head_dim**-0.5, heads, kv_heads, head_dim, tile, width)
        ctx.tiles = triton.cdiv(nodes, tile)
        attend[ctx.tiles, heads](output, normalizers, query, key, value, *ctx.tree, *ctx.sizes, num_stages=2)
        ctx.save_for_backward(output, normalizers, query, key, value, rotations)
        return output

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        output, normalizers, query, key, value, rotations = ctx.saved_tensors
        of_query, of_key, of_value, alongs = map(torch.empty_like, (query, key, value, normalizers))
        inputs = (alongs, of_output.contiguous(), normalizers, query, key, value, *ctx.tree, *ctx.sizes)
        query_gradients[ctx.tiles, query.shape[1]](of_query, output, *inputs, num_stages=2)
        key_gradients[ctx.tiles, key.shape[1]](of_key, of_value, *inputs, num_stages=2)
        return _rotated(of_query, rotations, -1.0), _rotated(of_key, rotations, -1.0), of_value, None, None


def _rotated(heads: torch.Tensor, rotations: torch.Tensor, direction: float) -> torch.Tensor:
    """`heads` are the last nodes'."""
    output, (nodes, count, head_dim) = heads.new_empty(heads.shape), heads.shape
    sizes = (count, head_dim // 2, triton.next_power_of_2(count), triton.next_power_of_2(head_dim // 2))
    rotate[nodes,](output, heads.contiguous(), rotations[len(rotations) - nodes :], direction, *sizes)
    return output


@functools.lru_cache(maxsize=4)  # by identity: all layers pass the same tensor
def _visible_tiles(ends: torch.Tensor, tile: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each tile of queries: how many tiles of keys it sees, and which, at the start of its row."""
    reaches = F.pad(ends, (0, -len(ends) % tile)).view(-1, tile).amax(1)
    firsts = torch.arange(0, len(ends), tile, device=ends.device)
    visible = (firsts <= firsts[:, None]) & (firsts[:, None] < reaches)
    return visible.sum(1, dtype=torch.int32), visible.byte().argsort(dim=1, descending=True, stable=True).int()
