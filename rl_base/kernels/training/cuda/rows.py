"""Triton programs that take one node's row at a time."""

import triton
import triton.language as tl

# These are slices that start anywhere. Triton would compile anew for each alignment that they happen to have.
_for_any_chunk = triton.jit(do_not_specialize=["temperatures", "normalizers", "pulls", "spreads"])


@triton.jit
def swiglu_backward(of_gate_up, of_output, gate_up, WIDTH: tl.constexpr, LANES: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    gates, real = 2 * row * WIDTH + columns, columns < WIDTH
    gate = tl.load(gate_up + gates, mask=real).to(tl.float32)
    up, opening = tl.load(gate_up + gates + WIDTH, mask=real).to(tl.float32), tl.sigmoid(gate)
    incoming = tl.load(of_output + row * WIDTH + columns, mask=real).to(tl.float32) * opening
    tl.store(of_gate_up + gates, incoming * up * (1 + gate * (1 - opening)), mask=real)
    tl.store(of_gate_up + gates + WIDTH, incoming * gate, mask=real)


@triton.jit
def sum_rows(sums, rows, places, TERMS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr):
    node, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros([LANES], tl.float32)
    for term in tl.static_range(TERMS):
        row = tl.load(places + node * TERMS + term)
        real = columns < tl.where(row < 0, 0, WIDTH)
        total += tl.load(rows + row * WIDTH + columns, mask=real, other=0.0).to(tl.float32)
    tl.store(sums + node * WIDTH + columns, total, mask=columns < WIDTH)


@_for_any_chunk
def softmax_statistics(statistics, logits, temperatures, IDS: tl.constexpr, LANES: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    temperature, peaks = tl.load(temperatures + row), tl.full([LANES], -1e30, tl.float32)
    for first in range(0, IDS, LANES):
        peaks = tl.maximum(peaks, _load_logits(logits, row, first + lanes, IDS))
    peak, totals, moments = tl.max(peaks, 0), tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    for first in range(0, IDS, LANES):
        scores = _floor((_load_logits(logits, row, first + lanes, IDS) - peak) / temperature)
        weights = tl.exp(scores)
        totals, moments = totals + weights, moments + weights * scores
    tl.store(statistics + 3 * row, peak / temperature)
    tl.store(statistics + 3 * row + 1, tl.sum(totals, 0))
    tl.store(statistics + 3 * row + 2, tl.sum(moments, 0))


@_for_any_chunk
def softmax_gradient(
    logits,
    temperatures,
    normalizers,
    pulls,
    spreads,
    first_terms,
    columns,
    pushes,
    IDS: tl.constexpr,
    LANES: tl.constexpr,
):
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    log_probs = _floor(_load_logits(logits, row, ids, IDS) / tl.load(temperatures + row) - tl.load(normalizers + row))
    gradient = -tl.exp(log_probs) * (tl.load(pulls + row) + tl.load(spreads + row) * log_probs)
    for term in range(tl.load(first_terms + row), tl.load(first_terms + row + 1)):
        gradient += tl.where(ids == tl.load(columns + term), tl.load(pushes + term), 0.0)
    tl.store(logits + row * IDS + ids, gradient, mask=ids < IDS)


@triton.jit
def _load_logits(logits, row, ids, IDS: tl.constexpr):
    return tl.load(logits + row * IDS + ids, mask=ids < IDS, other=float("-inf")).to(tl.float32)


@triton.jit
def _floor(scores):
    """So that a cut id's weight of 0 times its score is 0. NaN stays NaN."""
    return tl.where(scores < -200, -200.0, scores)
