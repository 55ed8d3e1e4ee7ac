"""Lets a torch reference save for its backward pass what the fast kernels save."""

from collections.abc import Callable
from typing import Any

import torch


class Recomputed(torch.autograd.Function):
    """Saves a function's inputs alone, where autograd would save its steps, and other ones on each device."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(*inputs), inputs, grad_output)
