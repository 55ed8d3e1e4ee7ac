"""Paged attention on a GPU."""

import torch
import triton

from rl_base.kernels.paged_attention import programs
from rl_base.kernels.paged_attention.layout import LayerCache, StepBatch
from rl_base.kernels.paged_attention.reference import PagedAttention


class TritonPagedAttention(PagedAttention):
    def paged_attention(self, query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        (_, heads, head_dim), (_, kv_heads, block_size, _) = query.shape, cache.values.shape
        (sequences, table_width), group = batch.block_table.shape, heads // kv_heads
        rows, columns = 16 if batch.longest_chunk == 1 else 64, 128 // query.dtype.itemsize
        output = torch.empty_like(query)
        tensors = (output, query, cache.keys, cache.values, batch.positions, batch.starts, batch.block_table)
        sizes = (kv_heads, group, head_dim, block_size, rows, columns, max(triton.next_power_of_2(head_dim), 16))
        launch = programs.paged_attention[sequences, triton.cdiv(batch.longest_chunk * group, rows), kv_heads]
        launch(*tensors, table_width, head_dim**-0.5, *sizes)
        return output.flatten(1)
