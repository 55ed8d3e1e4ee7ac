"""Drawing tokens on a CPU, through sampling.h."""

import torch

from rl_base.kernels.native.library import Library
from rl_base.kernels.sampling.reference import Sampling


class CpuSampling(Sampling):
    library: Library

    def draw(
        self, logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, log_probs = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits), dtype=torch.float32)
        # Biased logits are fp32 whatever the model is, so all rows are drawn as fp32: a neighbour changes nothing.
        self.library("draw", tokens, log_probs, logits.float(), temperatures, uniforms, *logits.shape)
        return tokens, log_probs
