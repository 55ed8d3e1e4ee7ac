"""Triton programs between the QKV projection's output and the heads that attention takes: split, QK-norm, RoPE.

`qkv` is [nodes, KV_HEADS, GROUP + 2, 2 * HALF], and a program takes ROWS of its `count` heads. Queries, keys and values
are each [nodes, heads, 2 * HALF]. Borrowed nodes have a GROUP of 0.
"""

# Triton reads a program's annotations as its own types.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rl_base.kernels.inference.cuda.attention import _load_rotation, _paired_dims

_for_any_nodes = triton.jit(do_not_specialize=["count"])


@_for_any_nodes
def split_heads(
    query,
    key,
    qkv,
    qk_norm,
    rotations,
    eps,
    count,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Values stay where they are."""
    rows, groups, slots = _locate(GROUP, ROWS)
    is_query, is_key = (rows < count) & (slots < GROUP), (rows < count) & (slots == GROUP)
    first, second = _load_halves(qkv, rows, is_query | is_key, HALF, ROTARY_DIM, LANES)
    if qk_norm is not None:
        scale = _inverse_rms(first, second, eps, HALF)
        first_weight, second_weight = _load_halves(
            qk_norm, is_key.to(tl.int32), is_query | is_key, HALF, ROTARY_DIM, LANES
        )
        first, second = first * scale * first_weight, second * scale * second_weight
    if ROTARY_DIM > 0:
        rotation = rotations + (groups // KV_HEADS).to(tl.int64) * ROTARY_DIM
        cos, sin = _load_rotation(rotation, tl.arange(0, LANES)[None, :], is_query | is_key, ROTARY_DIM)
        first, second = first * cos - second * sin, second * cos + first * sin
    _store_halves(query, first, second, groups * GROUP + slots, is_query, HALF, ROTARY_DIM, LANES)
    _store_halves(key, first, second, groups, is_key, HALF, ROTARY_DIM, LANES)


@_for_any_nodes
def split_heads_backward(
    of_qkv,
    of_norms,
    of_query,
    of_key,
    of_value,
    qkv,
    qk_norm,
    rotations,
    eps,
    count,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """`of_norms` is [programs, 2, 2 * HALF]: each has a sum of its own, so that the order of additions is fixed."""
    rows, groups, slots = _locate(GROUP, ROWS)
    is_query, is_key = (rows < count) & (slots < GROUP), (rows < count) & (slots == GROUP)
    is_value = (rows < count) & (slots > GROUP)
    of_first, of_second = _load_halves(of_value, groups, is_value, HALF, ROTARY_DIM, LANES)
    _store_halves(of_qkv, of_first, of_second, rows, is_value, HALF, ROTARY_DIM, LANES)

    of_first, of_second = _load_halves(of_query, groups * GROUP + slots, is_query, HALF, ROTARY_DIM, LANES)
    of_keys_first, of_keys_second = _load_halves(of_key, groups, is_key, HALF, ROTARY_DIM, LANES)
    of_first, of_second = of_first + of_keys_first, of_second + of_keys_second  # one of each pair is zero
    if ROTARY_DIM > 0:
        rotation = rotations + (groups // KV_HEADS).to(tl.int64) * ROTARY_DIM
        cos, sin = _load_rotation(rotation, tl.arange(0, LANES)[None, :], is_query | is_key, ROTARY_DIM)
        of_first, of_second = of_first * cos + of_second * sin, of_second * cos - of_first * sin
    if qk_norm is not None:
        first, second = _load_halves(qkv, rows, is_query | is_key, HALF, ROTARY_DIM, LANES)
        scale = _inverse_rms(first, second, eps, HALF)
        first, second = first * scale, second * scale
        of_norm = of_norms + tl.program_id(0).to(tl.int64) * 4 * HALF
        _store_sums(of_norm, of_first * first, of_second * second, is_query, HALF, ROTARY_DIM, LANES)
        _store_sums(of_norm + 2 * HALF, of_first * first, of_second * second, is_key, HALF, ROTARY_DIM, LANES)
        first_weight, second_weight = _load_halves(
            qk_norm, is_key.to(tl.int32), is_query | is_key, HALF, ROTARY_DIM, LANES
        )
        of_first, of_second = of_first * first_weight, of_second * second_weight
        along = tl.sum(of_first * first + of_second * second, 1)[:, None] / (2 * HALF)
        of_first, of_second = (of_first - first * along) * scale, (of_second - second * along) * scale
    _store_halves(of_qkv, of_first, of_second, rows, is_query | is_key, HALF, ROTARY_DIM, LANES)


@triton.jit
def _locate(GROUP: tl.constexpr, ROWS: tl.constexpr):
    """This program's heads, the pair of node and key head that each belongs to, and its slot there."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows // (GROUP + 2), rows % (GROUP + 2)


@triton.jit
def _inverse_rms(first, second, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)


@triton.jit
def _load_halves(heads, rows, real, HALF: tl.constexpr, ROTARY_DIM: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    first_dims, second_dims = _paired_dims(lanes, 2 * HALF, ROTARY_DIM)
    head, mask = heads + rows.to(tl.int64) * (2 * HALF), real & (lanes < HALF)
    return tl.load(head + first_dims, mask, 0.0).to(tl.float32), tl.load(head + second_dims, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(heads, first, second, rows, real, HALF: tl.constexpr, ROTARY_DIM: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    first_dims, second_dims = _paired_dims(lanes, 2 * HALF, ROTARY_DIM)
    head, mask = heads + rows.to(tl.int64) * (2 * HALF), real & (lanes < HALF)
    tl.store(head + first_dims, first, mask)
    tl.store(head + second_dims, second, mask)


@triton.jit
def _store_sums(head, first, second, counted, HALF: tl.constexpr, ROTARY_DIM: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)
    first_dims, second_dims = _paired_dims(lanes, 2 * HALF, ROTARY_DIM)
    tl.store(head + first_dims, tl.sum(tl.where(counted, first, 0.0), 0), lanes < HALF)
    tl.store(head + second_dims, tl.sum(tl.where(counted, second, 0.0), 0), lanes < HALF)
