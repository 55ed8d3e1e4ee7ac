"""The engine's kernels on CPU, as calls into engine.cpp."""

from pathlib import Path

import torch
import torch.nn.functional as F

from inference_server.kernels.cpu.library import Library, has_matrix_units
from inference_server.kernels.layout import LayerCache, StepBatch
from inference_server.kernels.reference import ExpertMatrices, Kernels, Matrix

SOURCE = Path(__file__).with_name("engine.cpp")


class PanelMatrix(Matrix):
    """Rows are written straight into the layout that the product reads, so there is no second copy."""

    def __init__(self, library: Library, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        self._library, self._outputs, self._inputs = library, outputs, inputs
        self._width = library("panel_width")
        self._per_word = 4 // dtype.itemsize
        self._words = -(-inputs // self._per_word)
        self._panels = torch.zeros(-(-outputs // self._width), self._words, self._width, self._per_word, dtype=dtype)

    def write(self, first_row: int, rows: torch.Tensor) -> None:
        if rows.shape[1] != self._inputs or not 0 <= first_row <= self._outputs - len(rows):
            raise ValueError(f"rows {tuple(rows.shape)} from {first_row} do not fit {self._outputs} x {self._inputs}")
        self._library("write_rows", self._panels, self._as_words(rows), first_row, len(rows), self._words)

    def read(self, first_row: int, count: int) -> torch.Tensor:
        return self.rows(torch.arange(first_row, first_row + count))

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self._panels[indices // self._width, :, indices % self._width].flatten(1)[:, : self._inputs].contiguous()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output = x.new_empty(len(x), self._outputs)
        self._library("linear", output, self._as_words(x), self._panels, len(x), self._outputs, self._words)
        return output

    def _as_words(self, rows: torch.Tensor) -> torch.Tensor:
        rows = rows.to(self._panels.dtype).contiguous()
        return F.pad(rows, (0, 1)) if self._inputs % self._per_word else rows


class OneDnnMatrix(Matrix):
    """For CPUs with matrix units, which oneDNN uses. It packs the weight anew once all rows are written."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        super().__init__(torch.empty(outputs, inputs, dtype=dtype))
        self._shape, self._dtype = (outputs, inputs), dtype
        self._rows_missing = outputs

    def write(self, first_row: int, rows: torch.Tensor) -> None:
        if not self._rows_missing:
            self._weight, self._rows_missing = torch.empty(self._shape, dtype=self._dtype), self._shape[0]
        super().write(first_row, rows)
        self._rows_missing -= len(rows)
        if not self._rows_missing:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, 64)
            if not self.is_embedding:
                del self._weight

    def read(self, first_row: int, count: int) -> torch.Tensor:
        return self(torch.eye(self._shape[1], dtype=self._dtype))[:, first_row : first_row + count].T

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        # One row alone takes another path in oneDNN, which rounds differently.
        padded = x.repeat(2, 1) if len(x) == 1 else x
        return torch.ops.mkldnn._linear_pointwise(padded, self._packed, None, "none", [], "")[: len(x)]


class SeparateMatrices(ExpertMatrices):
    def __init__(self, matrices: list[Matrix]) -> None:
        self.matrices = matrices

    def __call__(self, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        shares = zip(self.matrices, x.tensor_split(ends[:-1].tolist()), strict=True)
        return torch.cat([matrix(rows) for matrix, rows in shares if len(rows)])


class CpuKernels(Kernels):
    def __init__(self, library: Library) -> None:
        self._library = library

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
        self._library("rope_and_cache", query, qkv, qk_norm, float(eps), rotations, *_paged(query, cache, batch))
        return query

    def attention(self, query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        output = torch.empty_like(query)
        self._library("attention", output, query, *_paged(query, cache, batch))
        return output.flatten(1)

    def draw(
        self, logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, log_probs = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits), dtype=torch.float32)
        # Biased logits are fp32 whatever the model is, so all rows are drawn as fp32: a neighbour changes nothing.
        self._library("draw", tokens, log_probs, logits.float(), temperatures, uniforms, *logits.shape)
        return tokens, log_probs


def _paged(query: torch.Tensor, cache: LayerCache, batch: StepBatch) -> tuple[torch.Tensor | int, ...]:
    (tokens, heads, head_dim), (_, kv_heads, block_size, _) = query.shape, cache.values.shape
    tensors = (cache.keys, cache.values, batch.positions, batch.sequences, batch.block_table)
    return *tensors, tokens, batch.block_table.shape[1], heads, kv_heads, head_dim, block_size
