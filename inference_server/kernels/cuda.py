"""Paged attention in Triton. The other kernels stay torch operations, which a CUDA graph replays at no launch cost."""

import torch
import triton
import triton.language as tl

from inference_server.kernels.layout import LayerCache, StepBatch
from inference_server.kernels.reference import Kernels


@triton.jit
def paged_attention(  # type: ignore[no-untyped-def]
    output,
    query,
    keys,
    values,
    positions,
    starts,
    block_table,
    table_width,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program takes ROWS (token, head) pairs of one sequence and key-value head through an online softmax."""
    sequence, tile, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start + tile * ROWS // GROUP >= end:
        return
    pairs = tile * ROWS + tl.arange(0, ROWS)
    tokens, dims = start + pairs // GROUP, tl.arange(0, WIDTH)
    real = (tokens < end)[:, None] & (dims < HEAD_DIM)[None, :]
    places = ((tokens * KV_HEADS + kv_head) * GROUP + pairs % GROUP)[:, None] * HEAD_DIM + dims[None, :]
    queries = tl.load(query + places, mask=real, other=0.0)
    last_seen = tl.load(positions + tokens, mask=tokens < end, other=0)
    context = tl.max(last_seen, 0) + 1

    peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, context, COLUMNS):
        seen = first + tl.arange(0, COLUMNS)
        written, slots = seen < context, seen % BLOCK_SIZE
        blocks = tl.load(block_table + sequence * table_width + seen // BLOCK_SIZE, mask=written, other=0)
        heads = (blocks.to(tl.int64) * KV_HEADS + kv_head) * (BLOCK_SIZE * HEAD_DIM)
        key_places = (heads + slots)[None, :] + dims[:, None] * BLOCK_SIZE
        key = tl.load(keys + key_places, mask=written[None, :] & (dims < HEAD_DIM)[:, None], other=0.0)
        scores = tl.dot(queries, key, input_precision="ieee") * scale
        scores = tl.where(seen[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value_places = (heads + slots * HEAD_DIM)[:, None] + dims[None, :]
        value = tl.load(values + value_places, mask=written[:, None] & (dims < HEAD_DIM)[None, :], other=0.0)
        sums = sums * shrink[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
    tl.store(output + places, (sums / total[:, None]).to(output.dtype.element_ty), mask=real)


def attention_constants(query: torch.Tensor, cache: LayerCache, longest_chunk: int) -> dict[str, int]:
    (_, heads, head_dim), (_, kv_heads, block_size, _) = query.shape, cache.values.shape
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "HEAD_DIM": head_dim,
        "BLOCK_SIZE": block_size,
        "ROWS": 16 if longest_chunk == 1 else 64,
        "COLUMNS": 128 // query.dtype.itemsize,
        "WIDTH": max(triton.next_power_of_2(head_dim), 16),
    }


class TritonKernels(Kernels):
    def attention(self, query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        output, constants = torch.empty_like(query), attention_constants(query, cache, batch.longest_chunk)
        sequences, table_width = batch.block_table.shape
        tiles = triton.cdiv(batch.longest_chunk * constants["GROUP"], constants["ROWS"])
        tensors = (output, query, cache.keys, cache.values, batch.positions, batch.starts, batch.block_table)
        launch = paged_attention[sequences, tiles, constants["KV_HEADS"]]
        launch(*tensors, table_width, query.shape[2] ** -0.5, **constants)
        return output.flatten(1)
