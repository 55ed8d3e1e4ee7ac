"""SwiGLU on a CPU, through gate.h."""

import torch

from rl_base.kernels.gate.fused import FusedGate
from rl_base.kernels.native.library import Library


class CpuGate(FusedGate):
    library: Library

    def swiglu_forward(self, gate_up: torch.Tensor) -> torch.Tensor:
        output = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        self.library("swiglu", output, gate_up, *output.flatten(0, -2).shape)
        return output

    def swiglu_backward(self, gate_up: torch.Tensor, grad_output: torch.Tensor) -> torch.Tensor:
        grad_gate_up = torch.empty_like(gate_up)
        self.library("swiglu_backward", grad_gate_up, grad_output, gate_up, *grad_output.flatten(0, -2).shape)
        return grad_gate_up
