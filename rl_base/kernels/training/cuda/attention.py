"""Tree attention in Triton, by square tiles of nodes, of which it visits only those where a query sees a key.

Heads are [nodes, heads, head_dim], with values VALUE_STEP heads apart. The first `borrowed` nodes have no queries.
Each sum is one program's, so results repeat to the bit.
"""

import triton
import triton.language as tl

_for_any_tree = triton.jit(do_not_specialize=["nodes", "borrowed"])


@_for_any_tree
def attend(
    output,
    normalizers,
    query,
    key,
    value,
    ends,
    tile_counts,
    tile_lists,
    nodes,
    borrowed,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """`normalizers` is [queries, heads]: the log-sum-exp of each query's scores."""
    tile, head = tl.program_id(0), tl.program_id(1)
    if (tile + 1) * TILE <= borrowed:
        return
    asking, kv_head = tile * TILE + tl.arange(0, TILE), head // (HEADS // KV_HEADS)
    rows, real = (asking - borrowed) * HEADS + head, (borrowed <= asking) & (asking < nodes)
    queries = _load_heads(query, rows, real, HEAD_DIM, WIDTH)
    peak, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, WIDTH], tl.float32)
    for index in range(tl.load(tile_counts + tile)):
        seen = tl.load(tile_lists + tile * tl.num_programs(0) + index) * TILE + tl.arange(0, TILE)
        keys = _load_heads(key, seen * KV_HEADS + kv_head, seen < nodes, HEAD_DIM, WIDTH)
        values = _load_heads(value, (seen * KV_HEADS + kv_head) * VALUE_STEP, seen < nodes, HEAD_DIM, WIDTH)
        stops = tl.load(ends + seen, mask=seen < nodes, other=0)
        scores = _masked(_dot(queries, tl.trans(keys)) * scale, asking[:, None], seen[None, :], stops[None, :])
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        sums = sums * shrink[:, None] + _dot(weights, values)
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
    _store_heads(output, sums / total[:, None], rows, real, HEAD_DIM, WIDTH)
    tl.store(normalizers + rows, peak + tl.log(total), mask=real)


@_for_any_tree
def query_gradients(
    of_query,
    output,
    alongs,
    of_output,
    normalizers,
    query,
    key,
    value,
    ends,
    tile_counts,
    tile_lists,
    nodes,
    borrowed,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Also fills `alongs`, for `key_gradients`, with each output's dot product with its gradient."""
    tile, head = tl.program_id(0), tl.program_id(1)
    if (tile + 1) * TILE <= borrowed:
        return
    asking, kv_head = tile * TILE + tl.arange(0, TILE), head // (HEADS // KV_HEADS)
    rows, real = (asking - borrowed) * HEADS + head, (borrowed <= asking) & (asking < nodes)
    queries = _load_heads(query, rows, real, HEAD_DIM, WIDTH)
    incoming = _load_heads(of_output, rows, real, HEAD_DIM, WIDTH)
    along = tl.sum(incoming.to(tl.float32) * _load_heads(output, rows, real, HEAD_DIM, WIDTH).to(tl.float32), 1)
    tl.store(alongs + rows, along, mask=real)
    normalizer, sums = tl.load(normalizers + rows, mask=real, other=0.0), tl.zeros([TILE, WIDTH], tl.float32)
    for index in range(tl.load(tile_counts + tile)):
        seen = tl.load(tile_lists + tile * tl.num_programs(0) + index) * TILE + tl.arange(0, TILE)
        keys = _load_heads(key, seen * KV_HEADS + kv_head, seen < nodes, HEAD_DIM, WIDTH)
        values = _load_heads(value, (seen * KV_HEADS + kv_head) * VALUE_STEP, seen < nodes, HEAD_DIM, WIDTH)
        stops = tl.load(ends + seen, mask=seen < nodes, other=0)
        scores = _masked(_dot(queries, tl.trans(keys)) * scale, asking[:, None], seen[None, :], stops[None, :])
        slopes = tl.exp(scores - normalizer[:, None]) * (_dot(incoming, tl.trans(values)) - along[:, None])
        sums += _dot(slopes, keys)
    _store_heads(of_query, sums * scale, rows, real, HEAD_DIM, WIDTH)


@_for_any_tree
def key_gradients(
    of_key,
    of_value,
    alongs,
    of_output,
    normalizers,
    query,
    key,
    value,
    ends,
    tile_counts,
    tile_lists,
    nodes,
    borrowed,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The queries that see a tile of keys are one run of nodes, since each subtree is."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    seen = tile * TILE + tl.arange(0, TILE)
    own, stops = seen * KV_HEADS + kv_head, tl.load(ends + seen, mask=seen < nodes, other=0).to(tl.int32)
    keys = _load_heads(key, own, seen < nodes, HEAD_DIM, WIDTH)
    values = _load_heads(value, own * VALUE_STEP, seen < nodes, HEAD_DIM, WIDTH)
    key_sums, value_sums = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(tl.maximum(tile * TILE, borrowed) * GROUP, tl.max(stops, 0) * GROUP, TILE):
        pairs = first + tl.arange(0, TILE)  # of a node and one of this key's query heads
        asking = pairs // GROUP
        rows, real = (asking - borrowed) * HEADS + kv_head * GROUP + pairs % GROUP, asking < nodes
        queries = _load_heads(query, rows, real, HEAD_DIM, WIDTH)
        incoming = _load_heads(of_output, rows, real, HEAD_DIM, WIDTH)
        scores = _masked(_dot(keys, tl.trans(queries)) * scale, asking[None, :], seen[:, None], stops[:, None])
        weights = tl.exp(scores - tl.load(normalizers + rows, mask=real, other=0.0)[None, :])
        value_sums += _dot(weights, incoming)
        along = tl.load(alongs + rows, mask=real, other=0.0)
        key_sums += _dot(weights * (_dot(values, tl.trans(incoming)) - along[None, :]), queries)
    _store_heads(of_key, key_sums * scale, own, seen < nodes, HEAD_DIM, WIDTH)
    _store_heads(of_value, value_sums, own, seen < nodes, HEAD_DIM, WIDTH)


@triton.jit
def _masked(scores, asking, seen, stops):
    return tl.where((seen <= asking) & (asking < stops.to(tl.int32)), scores, float("-inf"))


@triton.jit
def _dot(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _load_heads(heads, rows, real, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(heads + rows.to(tl.int64)[:, None] * HEAD_DIM + dims, real[:, None] & (dims < HEAD_DIM), 0.0)


@triton.jit
def _store_heads(heads, sums, rows, real, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)[None, :]
    tl.store(heads + rows.to(tl.int64)[:, None] * HEAD_DIM + dims, sums, real[:, None] & (dims < HEAD_DIM))
