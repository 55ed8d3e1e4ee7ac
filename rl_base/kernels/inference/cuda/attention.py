"""Triton programs that write and read the paged KV cache."""

import triton
import triton.language as tl

# A step's indices are slices of one array. Triton would compile anew for each alignment that they happen to have.
_for_any_step = triton.jit(do_not_specialize=["positions", "sequences", "starts", "block_table", "table_width"])


@_for_any_step
def rope_and_cache(
    query,
    keys,
    values,
    qkv,
    qk_norm,
    rotations,
    positions,
    sequences,
    block_table,
    table_width,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
):
    """A program rotates one token's query or key head. One that has a key also stores its value."""
    token, head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    position, real = tl.load(positions + token), lanes < HEAD_DIM // 2
    first_dims, second_dims = _paired_dims(lanes, HEAD_DIM, ROTARY_DIM)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    first = tl.load(source + first_dims, mask=real, other=0.0).to(tl.float32)
    second = tl.load(source + second_dims, mask=real, other=0.0).to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 0) / HEAD_DIM + eps)
        weight = qk_norm + tl.where(head < HEADS, 0, HEAD_DIM)
        first *= scale * tl.load(weight + first_dims, mask=real).to(tl.float32)
        second *= scale * tl.load(weight + second_dims, mask=real).to(tl.float32)
    if ROTARY_DIM > 0:
        cos, sin = _load_rotation(rotations + position * ROTARY_DIM, lanes, real, ROTARY_DIM)
        first, second = first * cos - second * sin, second * cos + first * sin
    if head < HEADS:
        rotated = query + (token * HEADS + head) * HEAD_DIM
        tl.store(rotated + first_dims, first, mask=real)
        tl.store(rotated + second_dims, second, mask=real)
    else:
        block = tl.load(block_table + tl.load(sequences + token) * table_width + position // BLOCK_SIZE)
        start, slot = (block.to(tl.int64) * KV_HEADS + head - HEADS) * (BLOCK_SIZE * HEAD_DIM), position % BLOCK_SIZE
        tl.store(keys + start + slot + first_dims * BLOCK_SIZE, first, mask=real)
        tl.store(keys + start + slot + second_dims * BLOCK_SIZE, second, mask=real)
        value, cached = source + KV_HEADS * HEAD_DIM + lanes, values + start + slot * HEAD_DIM + lanes
        tl.store(cached, tl.load(value, mask=real), mask=real)
        tl.store(cached + HEAD_DIM // 2, tl.load(value + HEAD_DIM // 2, mask=real), mask=real)


@triton.jit
def _paired_dims(lanes, HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr):
    """The two dimensions of a head that each lane holds: first the pairs that rotate, then the rest in two halves."""
    first, second = lanes, lanes + HEAD_DIM // 2
    if ROTARY_DIM > 0 and ROTARY_DIM < HEAD_DIM:
        rotates, shifted = lanes < ROTARY_DIM // 2, lanes + ROTARY_DIM // 2
        first, second = tl.where(rotates, first, shifted), tl.where(rotates, shifted, second)
    return first, second


@triton.jit
def _load_rotation(rotation, lanes, real, ROTARY_DIM: tl.constexpr):
    """Each lane's cosine and sine, of an angle of 0 for the dimensions that do not rotate."""
    rotates = real & (lanes < ROTARY_DIM // 2)
    return tl.load(rotation + lanes, rotates, 1.0), tl.load(rotation + ROTARY_DIM // 2 + lanes, rotates, 0.0)


@_for_any_step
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
