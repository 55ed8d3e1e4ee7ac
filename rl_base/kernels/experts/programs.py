"""The sum of each token's experts, and the experts' weight gradients, in Triton and in a fixed order."""

import triton
import triton.language as tl


@triton.jit
def sum_rows(sums, rows, places, COUNT: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr):
    node, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros([LANES], tl.float32)
    for index in tl.static_range(COUNT):
        row = tl.load(places + node * COUNT + index)
        real = columns < tl.where(row < 0, 0, WIDTH)
        total += tl.load(rows + row * WIDTH + columns, mask=real, other=0.0).to(tl.float32)
    tl.store(sums + node * WIDTH + columns, total, mask=columns < WIDTH)


@triton.jit
def add_grouped_products(
    totals, a, b, ends, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr
):
    """A program takes one tile of one expert's total through all of that expert's rows."""
    expert = tl.program_id(2)
    start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    if start == end:
        return
    columns, rows = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros([TILE, TILE], tl.float32)
    for first in range(start, end, STEP):
        tokens = (first + tl.arange(0, STEP)).to(tl.int64)[:, None]
        left = tl.load(a + tokens * HEIGHT + rows[None, :], (tokens < end) & (rows < HEIGHT)[None, :], 0.0)
        right = tl.load(b + tokens * WIDTH + columns[None, :], (tokens < end) & (columns < WIDTH)[None, :], 0.0)
        sums = tl.dot(tl.trans(left), right, sums, input_precision="ieee")
    places = totals + expert.to(tl.int64) * (HEIGHT * WIDTH) + rows[:, None] * WIDTH + columns[None, :]
    real = (rows < HEIGHT)[:, None] & (columns < WIDTH)[None, :]
    tl.store(places, tl.load(places, real) + sums, real)
