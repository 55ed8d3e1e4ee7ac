"""RMSNorm in plain torch."""

import torch
import torch.nn.functional as F

from rl_base.kernels.autograd import Recomputed


class Norm:
    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        """Over the last dimension, with a gradient."""
        return Recomputed.apply(lambda x, weight: F.rms_norm(x, weight.shape, weight, eps), x, weight)

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        """Adds `update` to `residual` in place, and returns the sum's norm. It has no gradient."""
        if update is not None:
            residual += update
        return rms_norm_in_fp32(residual, weight, eps).to(residual.dtype)


def rms_norm_in_fp32(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)
