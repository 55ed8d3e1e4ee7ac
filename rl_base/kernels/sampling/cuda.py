"""Drawing tokens on a GPU."""

import torch
import triton

from rl_base.kernels.sampling import programs
from rl_base.kernels.sampling.reference import Sampling

_PART = 2048  # logits for each program


class TritonSampling(Sampling):
    def draw(
        self, logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, ids = logits.shape
        parts = triton.cdiv(ids, _PART)
        sums = temperatures.new_empty(rows, parts, 2)
        tokens, log_probs = temperatures.new_empty(rows, dtype=torch.int64), torch.empty_like(temperatures)
        programs.sum_parts[rows, parts](sums, logits, temperatures, ids, _PART)
        sizes = (ids, _PART, parts, triton.next_power_of_2(parts))
        programs.draw_from_parts[rows,](tokens, log_probs, sums, logits, temperatures, uniforms, *sizes)
        return tokens, log_probs
