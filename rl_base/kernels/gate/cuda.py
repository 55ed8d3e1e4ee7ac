"""SwiGLU on a GPU."""

import torch
import triton

from rl_base.kernels.gate import programs
from rl_base.kernels.gate.fused import FusedGate

_GATES = 1024  # for each program


class TritonGate(FusedGate):
    def swiglu_forward(self, gate_up: torch.Tensor) -> torch.Tensor:
        output = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        rows, width = output.flatten(0, -2).shape
        programs.swiglu[rows, triton.cdiv(width, _GATES)](output, gate_up.contiguous(), width, _GATES)
        return output

    def swiglu_backward(self, gate_up: torch.Tensor, grad_output: torch.Tensor) -> torch.Tensor:
        grad_gate_up, (rows, width) = torch.empty_like(gate_up), grad_output.flatten(0, -2).shape
        programs.swiglu_backward[rows, triton.cdiv(width, _GATES)](grad_gate_up, grad_output, gate_up, width, _GATES)
        return grad_gate_up
