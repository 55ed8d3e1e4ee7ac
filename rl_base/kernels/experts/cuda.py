"""The products and sums of a mixture of experts on a GPU."""

import torch
import torch.nn.functional as F
import triton

from rl_base.kernels.experts import programs
from rl_base.kernels.experts.reference import Experts

_COLUMNS = 1024  # for each program


class TritonExperts(Experts):
    def sum_rows(self, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        (nodes, count), width = places.shape, rows.shape[1]
        sums = rows.new_empty(nodes, width)
        programs.sum_rows[nodes, triton.cdiv(width, _COLUMNS)](sums, rows.contiguous(), places, count, width, _COLUMNS)
        return sums

    def grouped_matmul(self, rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return F.grouped_mm(rows, stack, offs=ends) if len(rows) else rows.new_empty(0, stack.shape[2])

    def add_grouped_products(self, totals: torch.Tensor, a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> None:
        """torch's grouped product would round each to bf16 first, in a tensor as large as all experts."""
        (experts, height, width), (tile, step) = totals.shape, (128, 64) if a.itemsize == 2 else (64, 32)
        launch = programs.add_grouped_products[triton.cdiv(width, tile), triton.cdiv(height, tile), experts]
        launch(totals, a, b, ends, height, width, tile, step, num_warps=8)
