"""Every kernel in plain torch, for any device. Faster kernels override these and are tested against them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from rl_base.kernels.inference.layout import LayerCache, StepBatch


class Matrix:
    """A weight of shape [outputs, inputs], in whichever layout its products are fastest."""

    is_embedding = False  # only then must `rows` work

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight

    def write(self, first_row: int, rows: torch.Tensor) -> None:
        self._weight[first_row : first_row + len(rows)] = rows

    def read(self, first_row: int, count: int) -> torch.Tensor:
        return self._weight[first_row : first_row + count]

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return F.embedding(indices, self._weight)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self._weight)


class ExpertMatrices:
    def __init__(self, stacked: torch.Tensor) -> None:
        self._stacked = stacked
        self.matrices = [Matrix(weight) for weight in stacked.unbind()]

    def __call__(self, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """The rows of `x` are sorted by expert, and each expert's stop at its entry of `ends`."""
        return F.grouped_mm(x, self._stacked.transpose(1, 2), offs=ends)


class DenseLayer(NamedTuple):
    attention_norm: torch.Tensor
    qkv_bias: torch.Tensor | None
    qk_norm: torch.Tensor | None
    mlp_norm: torch.Tensor
    qkv: Matrix
    attention_output: Matrix
    gate_up: Matrix
    down: Matrix
    rotations: torch.Tensor


# Adds to the residual in place, and returns the last layer's update, which it has yet to add.
Layers = Callable[[torch.Tensor, StepBatch, list[LayerCache]], torch.Tensor]


class Kernels:
    def fuse(self, layers: list[DenseLayer], eps: float) -> Layers | None:
        """One call that equals the decoder's loop over these layers, if there is one."""
        return None

    def matrix(self, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> Matrix:
        return Matrix(torch.empty(outputs, inputs, dtype=dtype, device=device))

    def expert_matrices(
        self, experts: int, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device
    ) -> ExpertMatrices:
        return ExpertMatrices(torch.empty(experts, outputs, inputs, dtype=dtype, device=device))

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        """Adds `update` to `residual` in place, and returns the sum's norm."""
        if update is not None:
            residual += update
        return _rms_norm(residual, weight, eps).to(residual.dtype)

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def rope_and_cache(
        self,
        qkv: torch.Tensor,
        qk_norm: torch.Tensor | None,
        eps: float,
        rotations: torch.Tensor,
        cache: LayerCache,
        batch: StepBatch,
    ) -> torch.Tensor:
        """Stores the step's keys and values and returns its queries, [tokens, heads, head_dim].

        `qk_norm` is [2, head_dim], for queries and keys; `rotations` has a row for each position, as `rotate` takes.
        """
        _, kv_heads, block_size, head_dim = cache.values.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if qk_norm is not None:
            query, key = _rms_norm(query, qk_norm[0], eps), _rms_norm(key, qk_norm[1], eps)
        rotations = rotations.index_select(0, batch.positions)
        blocks, offsets = batch.slots(block_size)
        cache.keys[blocks, :, :, offsets] = rotate(key, rotations).to(qkv.dtype)
        cache.values[blocks, :, offsets] = value
        return rotate(query, rotations).to(qkv.dtype)

    def attention(self, query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        """Causal attention of each token over its sequence's blocks, as [tokens, heads * head_dim]."""
        starts, counts = batch.starts[:-1], batch.starts.diff()
        output = torch.empty_like(query)
        # Decodes go apart from prefills, so that they are not padded to a prefill's length.
        for chosen in (counts == 1, counts > 1):
            if chosen.any():
                steps = torch.arange(int(counts[chosen].max()), device=query.device)
                tokens = starts[chosen, None] + steps.minimum(counts[chosen, None] - 1)
                attended = _padded_attention(query[tokens], batch.positions[tokens], batch.block_table[chosen], cache)
                real = steps < counts[chosen, None]
                output[tokens[real]] = attended[real]
        return output.flatten(1)

    def draw(
        self, logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's token at quantile `uniforms`, and its log-probability, which is NaN for non-finite logits.

        Temperature 0 takes the likeliest token, with its log-probability at temperature 1.
        """
        greedy = temperatures == 0
        log_probs = (logits.float() / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]
        tokens = torch.where(greedy, logits.argmax(-1), drawn.clamp(max=logits.shape[1] - 1))
        return tokens, log_probs.gather(1, tokens[:, None])[:, 0]


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def rotate(x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    """RoPE of [tokens, heads, head_dim], in fp32. `rotations` is [tokens, rotary_dim]: cosines, then sines.

    Only each head's first `rotary_dim` dimensions are rotated, which may be none.
    """
    half = rotations.shape[1] // 2
    cos, sin = rotations[:, None].split([half, half], dim=-1)
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _padded_attention(
    query: torch.Tensor, positions: torch.Tensor, block_table: torch.Tensor, cache: LayerCache
) -> torch.Tensor:
    block_size = cache.values.shape[2]
    block_table = block_table[:, : int(positions.max()) // block_size + 1]
    keys = cache.keys[block_table].permute(0, 2, 1, 4, 3).flatten(2, 3)
    values = cache.values[block_table].transpose(1, 2).flatten(2, 3)
    visible = torch.arange(keys.shape[2], device=query.device) <= positions[:, None, :, None]
    # Unwritten slots may hold NaN, which a mask alone would let through.
    unwritten = ~visible[:, :, -1, :, None]
    keys, values = keys.masked_fill(unwritten, 0), values.masked_fill(unwritten, 0)
    attended = F.scaled_dot_product_attention(query.transpose(1, 2), keys, values, visible, enable_gqa=True)
    return attended.transpose(1, 2)
