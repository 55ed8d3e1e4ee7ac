"""The trainer's kernels in plain torch. The CPU's and the GPU's override these and are tested against them.

On every device an operation saves the same tensors for its backward pass, so one memory plan holds for all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from rl_base.kernels.inference.reference import rotate
from rl_base.kernels.training.tree_attention import attend_by_segments, gradients_by_segments


@dataclass(frozen=True)
class SoftmaxGradient:
    """For scores s = logits / temperature: ds = pushes at (rows, columns) - p * (pull + spread * log p)."""

    normalizers: torch.Tensor  # each row's log-sum-exp of scores, over the whole vocabulary
    pulls: torch.Tensor
    spreads: torch.Tensor
    rows: torch.Tensor  # ascending
    columns: torch.Tensor
    pushes: torch.Tensor


class AttentionInputs(NamedTuple):
    """The first nodes may be borrowed from another micro-batch. They have keys and values, and no queries."""

    qkv: torch.Tensor  # [own nodes, kv_heads, queries of each + 2, head_dim]: its queries, the key, the value
    borrowed: torch.Tensor  # [borrowed nodes, kv_heads, 2, head_dim]: the key and the value, as they were in `qkv`
    qk_norm: torch.Tensor | None  # [2, head_dim]: the weights for queries and for keys
    rotations: torch.Tensor  # [all nodes, rotary_dim], as `rotate` takes
    ends: torch.Tensor  # [all nodes]: where each one's subtree ends
    eps: float


AttentionGradients = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # of the first three inputs


class Kernels:
    def matmul(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """For use within a forward or backward function: it has no gradient of its own."""
        return torch.matmul(a, b, out=out)

    def add_product(self, total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        """`total` is fp32, whatever the factors are."""
        if total.dtype == a.dtype:
            total.addmm_(a, b)
        elif total.is_cuda:
            torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
        else:
            total += a @ b

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return _Recomputed.apply(lambda x, weight: F.rms_norm(x, weight.shape, weight, eps), x, weight)

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        return _Recomputed.apply(_swiglu, gate_up)

    def sum_rows(self, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Row i is the sum of rows[places[i]], in that order and in fp32; -1 adds nothing. It has no gradient."""
        total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
        for column in places.T:
            total += rows.index_select(0, column.clamp(min=0)).index_fill_(0, (column < 0).nonzero()[:, 0], 0)
        return total.to(rows.dtype)

    def self_attention(self, inputs: AttentionInputs) -> torch.Tensor:
        """QK-norm, RoPE and attention over the prefix tree, to [own nodes, heads, head_dim]."""
        return _SelfAttention.apply(self, *(it.contiguous() if torch.is_tensor(it) else it for it in inputs))

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rotations: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        """`self_attention` for separate [nodes, heads, head_dim]. Fewer queries than keys are the last nodes'."""
        borrowed, own = torch.stack([key, value], dim=2).split([len(key) - len(query), len(query)])
        qkv = torch.cat([query.unflatten(1, (key.shape[1], -1)), own], dim=2)
        return self.self_attention(AttentionInputs(qkv, borrowed, None, rotations, ends, 0.0))

    def attend(self, inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor]:
        """The forward pass of `self_attention`: its output, and the log-sum-exp of each query's scores."""
        output, normalizers = attend_by_segments(*_split_heads(inputs), inputs.ends)
        own = (heads[0].transpose(0, 1)[len(inputs.borrowed) :] for heads in (output, normalizers))
        output, normalizers = (heads.clone(memory_format=torch.contiguous_format) for heads in own)
        return output, normalizers

    def attend_backward(
        self, inputs: AttentionInputs, output: torch.Tensor, normalizers: torch.Tensor, of_output: torch.Tensor
    ) -> AttentionGradients:
        qkv, borrowed = (heads.detach().requires_grad_() for heads in (inputs.qkv, inputs.borrowed))
        qk_norm = None if inputs.qk_norm is None else inputs.qk_norm.detach().requires_grad_()
        leaves = [tensor for tensor in (qkv, borrowed, qk_norm) if tensor is not None]
        with torch.enable_grad():
            query, key, value = _split_heads(inputs._replace(qkv=qkv, borrowed=borrowed, qk_norm=qk_norm))
        of_output, output, normalizers = (
            _heads_first(own, len(inputs.ends)) for own in (of_output, output, normalizers)
        )
        of_heads = gradients_by_segments(of_output, output, normalizers, query, key, value, inputs.ends)
        of_qkv, of_borrowed, *of_norm = torch.autograd.grad((query, key, value), leaves, of_heads)
        return of_qkv, of_borrowed, of_norm[0] if of_norm else None

    def softmax_statistics(self, logits: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
        """Stacked, for each row: its peak score, and with s = score - peak, the sums of e^s and of s e^s."""
        peaks = logits.amax(1).float().clamp(min=-1e30)  # a shard may hold only ids that were cut
        scores = ((logits - peaks[:, None]) / temperatures[:, None]).clamp_(min=-200)
        weights = scores.exp()
        return torch.stack([peaks / temperatures, weights.sum(1), weights.mul_(scores).sum(1)])

    def softmax_gradient(self, logits: torch.Tensor, temperatures: torch.Tensor, of: SoftmaxGradient) -> torch.Tensor:
        """May overwrite `logits`."""
        log_probs = (logits / temperatures[:, None] - of.normalizers[:, None]).clamp_(min=-200)
        gradient = log_probs.exp().mul_(log_probs.mul_(-of.spreads[:, None]).sub_(of.pulls[:, None]))
        gradient.view(-1).index_add_(0, of.rows * logits.shape[1] + of.columns, of.pushes)
        return gradient.to(logits.dtype)


class _SelfAttention(torch.autograd.Function):
    """Of queries and keys it saves only what the projection gave: norming and rotating them again costs little."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, *fields: Any) -> torch.Tensor:
        *tensors, ctx.eps = fields
        output, normalizers = kernels.attend(AttentionInputs(*fields))
        ctx.kernels = kernels
        ctx.save_for_backward(output, normalizers, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        output, normalizers, *tensors = ctx.saved_tensors
        inputs = AttentionInputs._make([*tensors, ctx.eps])
        return None, *ctx.kernels.attend_backward(inputs, output, normalizers, of_output.contiguous()), None, None, None


class _Recomputed(torch.autograd.Function):
    """Saves a function's inputs alone, where autograd would save its steps, and other ones on each device."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(*inputs), inputs, of_output)


def _swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def _split_heads(inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Normed and rotated, as [1, heads, all nodes, head_dim]."""
    qkv, borrowed, qk_norm, rotations, ends, eps = inputs
    query, (key, value) = qkv[:, :, :-2].flatten(1, 2), torch.cat([borrowed, qkv[:, :, -2:]]).unbind(2)
    if qk_norm is not None:
        query = F.rms_norm(query.float(), query.shape[2:], qk_norm[0].float(), eps)
        key = F.rms_norm(key.float(), key.shape[2:], qk_norm[1].float(), eps)
    query, key = rotate(query, rotations[len(borrowed) :]), rotate(key, rotations)
    query, key, value = (_heads_first(heads.to(qkv.dtype), len(ends)) for heads in (query, key, value))
    return query, key, value


def _heads_first(heads: torch.Tensor, nodes: int) -> torch.Tensor:
    """From the last nodes' [nodes, heads, ...] to [1, heads, all nodes, ...], with zeros for the others."""
    if len(heads) < nodes:
        heads = torch.cat([heads.new_zeros(nodes - len(heads), *heads.shape[1:]), heads])
    return heads.transpose(0, 1)[None]
