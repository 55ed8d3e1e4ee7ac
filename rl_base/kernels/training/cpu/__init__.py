"""The trainer's kernels on CPU, as calls into trainer.cpp."""

from pathlib import Path
from typing import Any

import torch

from rl_base.kernels.inference.cpu.library import Library, has_matrix_units
from rl_base.kernels.training.reference import AttentionGradients, AttentionInputs, Kernels, SoftmaxGradient

SOURCE = Path(__file__).with_name("trainer.cpp")


class CpuKernels(Kernels):
    def __init__(self, library: Library) -> None:
        self._library = library

    def matmul(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if has_matrix_units(a.dtype):
            return super().matmul(a, b, out)
        out = a.new_empty(*a.shape[:-1], b.shape[1]) if out is None else out
        self._multiply(out if len(b) else out.zero_(), None, a.flatten(0, -2), b)
        return out

    def add_product(self, total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        if has_matrix_units(a.dtype):
            super().add_product(total, a, b)
        else:
            self._multiply(None, total, a, b)

    def _multiply(self, out: torch.Tensor | None, total: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor) -> None:
        if a.dtype != b.dtype or a.shape[1] != len(b) or (total is not None and total.dtype != torch.float32):
            raise ValueError(f"cannot multiply {a.dtype} {tuple(a.shape)} by {b.dtype} {tuple(b.shape)}")
        a, b = (factor if 1 in factor.stride() else factor.contiguous() for factor in (a, b))
        factors = (a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride())
        if a.numel() and b.numel():
            self._library("matmul", out, total, *factors, len(a), b.shape[1], len(b))

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return _RmsNorm.apply(self._library, x.contiguous(), weight, float(eps))

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        return _SwiGlu.apply(self._library, gate_up.contiguous())

    def attend(self, inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor]:
        sizes = nodes, borrowed, heads, _, head_dim, _ = _attention_sizes(inputs)
        output = inputs.qkv.new_empty(nodes - borrowed, heads, head_dim)
        normalizers = torch.empty(heads, nodes - borrowed)
        self._library("tree_attention", output, normalizers, *inputs[:-1], float(inputs.eps), *sizes)
        return output, normalizers

    def attend_backward(
        self, inputs: AttentionInputs, output: torch.Tensor, normalizers: torch.Tensor, of_output: torch.Tensor
    ) -> AttentionGradients:
        of_norm = None if inputs.qk_norm is None else torch.empty_like(inputs.qk_norm)
        gradients = torch.empty_like(inputs.qkv), torch.empty_like(inputs.borrowed), of_norm
        saved = (output, normalizers, *inputs[:-1], float(inputs.eps))
        self._library("tree_attention_backward", *gradients, of_output, *saved, *_attention_sizes(inputs))
        return gradients

    def softmax_statistics(self, logits: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
        statistics = temperatures.new_empty(3, len(logits))
        self._library("softmax_statistics", *statistics, logits, temperatures, *logits.shape)
        return statistics

    def softmax_gradient(self, logits: torch.Tensor, temperatures: torch.Tensor, of: SoftmaxGradient) -> torch.Tensor:
        first_terms = torch.searchsorted(of.rows, torch.arange(len(logits) + 1))
        terms = (of.normalizers, of.pulls, of.spreads, first_terms, of.columns, of.pushes)
        self._library("softmax_gradient", logits, temperatures, *terms, *logits.shape)
        return logits


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        output = torch.empty_like(x)
        library("rms_norm", output, x, weight, x.numel() // len(weight), len(weight), eps)
        ctx.save_for_backward(x, weight)
        ctx.library, ctx.eps = library, eps
        return output

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight = torch.empty_like(x), torch.zeros(64, len(weight))
        sizes = (x.numel() // len(weight), len(weight), len(of_weight))
        ctx.library("rms_norm_backward", of_x, of_weight, of_output.contiguous(), x, weight, *sizes, ctx.eps)
        return None, of_x, of_weight.sum(0).to(weight.dtype), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, gate_up: torch.Tensor) -> torch.Tensor:
        output = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        ctx.library, ctx.sizes = library, output.flatten(0, -2).shape
        library("swiglu", output, gate_up, *ctx.sizes)
        ctx.save_for_backward(gate_up)
        return output

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gate_up,) = ctx.saved_tensors
        of_gate_up = torch.empty_like(gate_up)
        ctx.library("swiglu_backward", of_gate_up, of_output.contiguous(), gate_up, *ctx.sizes)
        return None, of_gate_up


def _attention_sizes(inputs: AttentionInputs) -> tuple[int, ...]:
    _, kv_heads, slots, head_dim = inputs.qkv.shape
    return len(inputs.ends), len(inputs.borrowed), kv_heads * (slots - 2), kv_heads, head_dim, inputs.rotations.shape[1]
