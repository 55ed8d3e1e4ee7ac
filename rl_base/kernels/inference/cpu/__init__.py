"""The engine's kernels on CPU, as calls into engine.cpp."""

from pathlib import Path
from typing import Any

import torch

from rl_base.kernels.inference.cpu.library import Library, has_matrix_units
from rl_base.kernels.inference.cpu.matrices import OneDnnMatrix, PanelMatrix, SeparateMatrices
from rl_base.kernels.inference.layout import LayerCache, StepBatch
from rl_base.kernels.inference.reference import DenseLayer, ExpertMatrices, Kernels, Layers, Matrix

SOURCE = Path(__file__).with_name("engine.cpp")


class CpuKernels(Kernels):
    def __init__(self, library: Library) -> None:
        self._library = library

    def fuse(self, layers: list[DenseLayer], eps: float) -> Layers | None:
        """Between kernels Python finds the caches flushed by the weights, which costs a tenth of a decode step."""
        matrices = [part for part in layers[0] if isinstance(part, PanelMatrix) and part.inputs % 2 == 0]
        if len(matrices) < 4:  # an odd row of bf16 needs padding
            return None
        qkv, attention_output, _, down = matrices
        rotary_dims = torch.tensor([layer.rotations.shape[1] for layer in layers])
        table = torch.column_stack([torch.stack([_addresses(list(layer)) for layer in layers]), rotary_dims])

        def run(residual: torch.Tensor, batch: StepBatch, cache: list[LayerCache]) -> torch.Tensor:
            update, heads = torch.empty_like(residual), attention_output.inputs // cache[0].values.shape[3]
            blocks = _addresses([layer.keys for layer in cache]), _addresses([layer.values for layer in cache])
            model = (table, len(layers), qkv.inputs, down.inputs, float(eps))
            self._library("dense_layers", residual, update, *model, *blocks, *_paged(heads, cache[0], batch))
            return update

        return run

    def matrix(self, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> Matrix:
        if has_matrix_units(dtype):
            return OneDnnMatrix(outputs, inputs, dtype)
        return PanelMatrix(self._library, outputs, inputs, dtype)

    def expert_matrices(
        self, experts: int, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device
    ) -> ExpertMatrices:
        return SeparateMatrices([self.matrix(outputs, inputs, dtype, device) for _ in range(experts)])

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        output = torch.empty_like(residual)
        self._library("add_rms_norm", output, residual, update, weight, *residual.shape, float(eps))
        return output

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        self._library("swiglu", output, gate_up, *output.shape)
        return output

    def rope_and_cache(
        self,
        qkv: torch.Tensor,
        qk_norm: torch.Tensor | None,
        eps: float,
        rotations: torch.Tensor,
        cache: LayerCache,
        batch: StepBatch,
    ) -> torch.Tensor:
        _, kv_heads, _, head_dim = cache.values.shape
        query = qkv.new_empty(len(qkv), qkv.shape[1] // head_dim - 2 * kv_heads, head_dim)
        paged = (cache.keys, cache.values, *_paged(query.shape[1], cache, batch))
        self._library("rope_and_cache", query, qkv, qk_norm, float(eps), rotations, rotations.shape[1], *paged)
        return query

    def attention(self, query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        output = torch.empty_like(query)
        self._library("attention", output, query, cache.keys, cache.values, *_paged(query.shape[1], cache, batch))
        return output.flatten(1)

    def draw(
        self, logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, log_probs = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits), dtype=torch.float32)
        # Biased logits are fp32 whatever the model is, so all rows are drawn as fp32: a neighbour changes nothing.
        self._library("draw", tokens, log_probs, logits.float(), temperatures, uniforms, *logits.shape)
        return tokens, log_probs


def _paged(heads: int, cache: LayerCache, batch: StepBatch) -> tuple[torch.Tensor | int, ...]:
    _, kv_heads, block_size, head_dim = cache.values.shape
    tensors = (batch.positions, batch.sequences, batch.block_table)
    return *tensors, len(batch.positions), batch.block_table.shape[1], heads, kv_heads, head_dim, block_size


def _addresses(parts: list[Any]) -> torch.Tensor:
    tensors = (part.panels if isinstance(part, PanelMatrix) else part for part in parts)
    return torch.tensor([0 if tensor is None else tensor.data_ptr() for tensor in tensors])
