"""SwiGLU in plain torch. `gate_up` is [..., 2 * width]: the gates, then the values."""

import torch
import torch.nn.functional as F

from rl_base.kernels.autograd import Recomputed


class Gate:
    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        """With a gradient."""
        return Recomputed.apply(_swiglu, gate_up)

    def swiglu_forward(self, gate_up: torch.Tensor) -> torch.Tensor:
        """With no gradient, and rounded once."""
        return _swiglu(gate_up.float()).to(gate_up.dtype)


def _swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up
