"""Paged attention on a GPU."""

import torch
import triton

from rl_base.devices import hardware
from rl_base.kernels.paged_attention import programs
from rl_base.kernels.paged_attention.layout import LayerCache, StepBatch
from rl_base.kernels.paged_attention.reference import PagedAttention

# Two for each of an H100's processors. Triton's interpreter, on a CPU, runs them one by one.
_BUSY_PROGRAMS = {"cuda": 264, "cpu": 12}
_MOST_SEGMENTS = 64
_STAGES = 5  # looking up the blocks takes some of them, and this many leave two buffers each for keys and values


class TritonPagedAttention(PagedAttention):
    def paged_attention(self, query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        """Where the tiles are too few to fill the GPU, each one's context is split into segments, which are merged."""
        (tokens, heads, head_dim), (_, kv_heads, block_size, _) = query.shape, cache.values.shape
        tiles, group = len(batch.starts) - 1, heads // kv_heads
        segments = min(max(_BUSY_PROGRAMS[query.device.type] // (tiles * kv_heads), 1), _MOST_SEGMENTS)
        rows, width = (max(triton.next_power_of_2(size), 16) for size in (batch.tile_tokens * group, head_dim))
        columns = max(min(64, 16384 // (width * query.itemsize)), 16)
        if rows > 32 and not hardware.is_hopper(query.device):  # or registers would spill
            columns = min(columns, 32)
        output, normalizers = torch.empty_like(query), None
        parts = output
        if segments > 1:
            parts = query.new_empty(tokens, heads, segments, head_dim, dtype=torch.float32)
            normalizers = parts.new_empty(tokens, heads, segments)
        step = (batch.positions, batch.sequences, batch.starts, batch.block_table, batch.block_table.shape[1])
        sizes = (kv_heads, group, head_dim, block_size, rows, columns, width)
        launch = programs.paged_attention[tiles, kv_heads, segments]
        launch(parts, normalizers, query, cache.keys, cache.values, *step, head_dim**-0.5, *sizes, num_stages=_STAGES)
        if segments > 1:
            programs.merge_segments[tokens * heads,](
                output, parts, normalizers, segments, head_dim, _MOST_SEGMENTS, width
            )
        return output.flatten(1)
