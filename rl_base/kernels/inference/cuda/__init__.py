"""The engine's kernels on a GPU, as launches of Triton programs. Matrix products stay with cuBLAS."""

import torch
import triton

from rl_base.kernels.inference.cuda.attention import paged_attention, rope_and_cache
from rl_base.kernels.inference.cuda.rows import add_rms_norm, swiglu
from rl_base.kernels.inference.cuda.sampling import draw_from_parts, sum_parts
from rl_base.kernels.inference.layout import LayerCache, StepBatch
from rl_base.kernels.inference.reference import Kernels

_GATES = 1024  # for each program
_PART = 2048  # logits for each program


class TritonKernels(Kernels):
    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        output, (rows, width) = torch.empty_like(residual), residual.shape
        add_rms_norm[rows,](output, residual, update, weight, eps, width, triton.next_power_of_2(width), num_warps=8)
        return output

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        output = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        rows, width = output.flatten(0, -2).shape
        swiglu[rows, triton.cdiv(width, _GATES)](output, gate_up.contiguous(), width, _GATES)
        return output

    def rope_and_cache(
        self,
        qkv: torch.Tensor,
        qk_norm: torch.Tensor | None,
        eps: float,
        rotations: torch.Tensor,
        cache: LayerCache,
        batch: StepBatch,
    ) -> torch.Tensor:
        _, kv_heads, block_size, head_dim = cache.values.shape
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        query = qkv.new_empty(len(qkv), heads, head_dim)
        tensors = (query, cache.keys, cache.values, qkv, qk_norm, rotations)
        places = (batch.positions, batch.sequences, batch.block_table, batch.block_table.shape[1])
        sizes = (heads, kv_heads, head_dim, rotations.shape[1], block_size, triton.next_power_of_2(head_dim // 2))
        rope_and_cache[len(qkv), heads + kv_heads](*tensors, *places, eps, *sizes, num_warps=1)
        return query

    def attention(self, query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        (_, heads, head_dim), (_, kv_heads, block_size, _) = query.shape, cache.values.shape
        (sequences, table_width), group = batch.block_table.shape, heads // kv_heads
        rows, columns = 16 if batch.longest_chunk == 1 else 64, 128 // query.dtype.itemsize
        output = torch.empty_like(query)
        tensors = (output, query, cache.keys, cache.values, batch.positions, batch.starts, batch.block_table)
        sizes = (kv_heads, group, head_dim, block_size, rows, columns, max(triton.next_power_of_2(head_dim), 16))
        launch = paged_attention[sequences, triton.cdiv(batch.longest_chunk * group, rows), kv_heads]
        launch(*tensors, table_width, head_dim**-0.5, *sizes)
        return output.flatten(1)

    def draw(
        self, logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, ids = logits.shape
        parts = triton.cdiv(ids, _PART)
        sums = temperatures.new_empty(rows, parts, 2)
        tokens, log_probs = temperatures.new_empty(rows, dtype=torch.int64), torch.empty_like(temperatures)
        sum_parts[rows, parts](sums, logits, temperatures, ids, _PART)
        sizes = (ids, _PART, parts, triton.next_power_of_2(parts))
        draw_from_parts[rows,](tokens, log_probs, sums, logits, temperatures, uniforms, *sizes)
        return tokens, log_probs
