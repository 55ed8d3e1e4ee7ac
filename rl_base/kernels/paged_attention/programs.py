"""Attention over a paged KV cache, in Triton."""

import triton
import triton.language as tl

# A step's indices are slices of one array. Triton would compile anew for each alignment that they happen to have.
for_any_step = triton.jit(do_not_specialize=["positions", "sequences", "starts", "block_table", "table_width"])


@for_any_step
def paged_attention(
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
    places = ((tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP)[:, None] * HEAD_DIM + dims[None, :]
    queries = tl.load(query + places, mask=real, other=0.0)
    last_seen = tl.load(positions + tokens, mask=tokens < end, other=0)
    context = tl.max(last_seen, 0) + 1

    peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, context, COLUMNS):
        seen = first + tl.arange(0, COLUMNS)
        written, slots = seen < context, seen % BLOCK_SIZE
        # Keys are read by whole blocks, which allows wide loads. An unwritten one spoils only a score that is masked.
        held = seen // BLOCK_SIZE <= (context - 1) // BLOCK_SIZE
        blocks = tl.load(block_table + sequence * table_width + seen // BLOCK_SIZE, mask=held, other=0)
        heads = (blocks.to(tl.int64) * KV_HEADS + kv_head) * (BLOCK_SIZE * HEAD_DIM)
        key_places = (heads + slots)[None, :] + dims[:, None] * BLOCK_SIZE
        key = tl.load(keys + key_places, mask=held[None, :] & (dims < HEAD_DIM)[:, None], other=0.0)
        scores = tl.dot(queries, key, input_precision="ieee") * scale
        scores = tl.where(seen[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value_places = (heads + slots * HEAD_DIM)[:, None] + dims[None, :]
        value = tl.load(values + value_places, mask=written[:, None] & (dims < HEAD_DIM)[None, :], other=0.0)
        sums = sums * shrink[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
    tl.store(output + places, (sums / total[:, None]).to(output.dtype.element_ty), mask=real)
