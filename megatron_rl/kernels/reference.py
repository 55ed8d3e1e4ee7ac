"""The trainer's kernels in plain torch. The CPU's and the GPU's override these and are tested against them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from inference_server.kernels.reference import rotate
from megatron_rl.kernels.tree_attention import tree_attention


@dataclass(frozen=True)
class SoftmaxGradient:
    """For scores s = logits / temperature: ds = pushes at (rows, columns) - p * (pull + spread * log p)."""

    normalizers: torch.Tensor  # each row's log-sum-exp of scores, over the whole vocabulary
    pulls: torch.Tensor
    spreads: torch.Tensor
    rows: torch.Tensor  # ascending
    columns: torch.Tensor
    pushes: torch.Tensor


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
        return F.rms_norm(x, weight.shape, weight, eps)

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rotations: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        """RoPE, then attention over the prefix tree. Heads are [nodes, heads, head_dim], in and out.

        Where there are fewer queries than keys, they are the last nodes'.
        """
        borrowed = len(key) - len(query)
        query = F.pad(query, (0, 0, 0, 0, borrowed, 0)) if borrowed else query
        cos, sin = rotations[:, None].chunk(2, dim=-1)
        query, key = (rotate(heads, cos, sin).to(value.dtype) for heads in (query, key))
        query, key, value = (heads.transpose(0, 1)[None] for heads in (query, key, value))
        return tree_attention(query, key, value, ends)[0].transpose(0, 1)[borrowed:]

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
