"""The sum of each token's experts in Triton, in a fixed order."""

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
