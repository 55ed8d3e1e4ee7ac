"""The sum of each token's experts on a GPU."""

import torch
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
