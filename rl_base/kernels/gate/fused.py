"""Joins a forward and a backward kernel of SwiGLU for autograd."""

from typing import Any

import torch

from rl_base.kernels.gate.reference import Gate


class FusedGate(Gate):
    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        return _SwiGlu.apply(self, gate_up.contiguous())

    def swiglu_backward(self, gate_up: torch.Tensor, grad_output: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: FusedGate, gate_up: torch.Tensor) -> torch.Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate_up)
        return kernels.swiglu_forward(gate_up)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, ctx.kernels.swiglu_backward(*ctx.saved_tensors, grad_output.contiguous())
