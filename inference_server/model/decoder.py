"""The engine's model: the layers that a family specifies, over a paged KV cache."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from inference_server.model.attention import PagedAttention
from inference_server.model.feed_forward import Dense, RoutedExperts
from inference_server.model.parameters import Parameters, Placement
from inference_server.model.tensor_parallel import TensorParallelGroup
from rl_base.kernels import DenseLayer, Kernels, LayerCache, Layers, Matrix, StepBatch
from rl_base.models.architecture import Architecture
from rl_base.models.rope import layer_rotations
from rl_base.models.specs import Attention, LayerSpec, Mixture, SwiGLU

# What implements each kind of spec.
_MIXERS: dict[type, Callable[..., Any]] = {Attention: PagedAttention}
_MLPS: dict[type, Callable[..., Any]] = {SwiGLU: Dense, Mixture: RoutedExperts}


class Layer:
    def __init__(
        self, spec: LayerSpec, hidden_size: int, kernels: Kernels, dtype: torch.dtype, rotations: torch.Tensor
    ) -> None:
        self.spec, device = spec, rotations.device
        self.mixer_norm = torch.empty(hidden_size, dtype=dtype, device=device)
        self.mixer = _MIXERS[type(spec.mixer)](spec.mixer, hidden_size, kernels, dtype, rotations)
        self.mlp_norm = torch.empty(hidden_size, dtype=dtype, device=device)
        self.mlp = _MLPS[type(spec.mlp)](spec.mlp, hidden_size, kernels, dtype, device)
        self.parameters: Parameters = self.mixer.parameters | self.mlp.parameters
        self.parameters |= {("mixer_norm", None): Matrix(self.mixer_norm), ("mlp_norm", None): Matrix(self.mlp_norm)}

    def as_dense(self) -> DenseLayer:
        mixer, mlp = self.mixer, self.mlp
        vectors = (self.mixer_norm, mixer.qkv_bias, mixer.qk_norm, self.mlp_norm)
        return DenseLayer(*vectors, mixer.qkv, mixer.output, mlp.gate_up, mlp.down, mixer.rotations)


class Decoder:
    def __init__(
        self,
        shape: Architecture,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        tp_group: TensorParallelGroup | None = None,
    ) -> None:
        self.shape, self.kernels, self.dtype, self.device = shape, kernels, dtype, device
        self.tp_group = tp_group or TensorParallelGroup()
        self.own_shape = shape.split(self.tp_group.size)
        self._placement = Placement(shape, self.tp_group)
        self._rotations = layer_rotations(shape, torch.arange(shape.max_context), device)
        self.allocate_weights()

    def allocate_weights(self) -> None:
        """They hold nothing until each has been written."""
        shape, kernels, dtype, device = self.own_shape, self.kernels, self.dtype, self.device
        self._embedding = kernels.matrix(shape.vocab_size, shape.hidden_size, dtype, device)
        self._embedding.is_embedding = True
        self._layers = [
            Layer(spec, shape.hidden_size, kernels, dtype, rotations)
            for spec, rotations in zip(shape.layer_specs, self._rotations, strict=True)
        ]
        self._final_norm = torch.empty(shape.hidden_size, dtype=dtype, device=device)
        self._output = self._embedding
        if not shape.tied_output and self.tp_group.rank == 0:
            self._output = kernels.matrix(shape.vocab_size, shape.hidden_size, dtype, device)
        ends = {"embedding": self._embedding, "final_norm": Matrix(self._final_norm), "output": self._output}
        self._ends: Parameters = {(name, None): matrix for name, matrix in ends.items()}
        self._fused = self._fuse()
        self.has_weights = True

    def release_weights(self) -> None:
        del self._embedding, self._layers, self._final_norm, self._output, self._ends, self._fused
        self.has_weights = False

    def write_weight(self, name: str, rows: torch.Tensor, first_row: int = 0) -> None:
        """Takes rows of a whole Hugging Face tensor, and keeps this rank's share of them."""
        for matrix, start, own_rows in self._shares(name, rows, first_row):
            matrix.write(start, own_rows)

    def holds_weight(self, name: str, rows: torch.Tensor, first_row: int = 0) -> bool:
        return all(
            torch.equal(matrix.read(start, len(own_rows)), own_rows.to(self.device))
            for matrix, start, own_rows in self._shares(name, rows, first_row)
        )

    def hidden_states(self, batch: StepBatch, cache: list[LayerCache]) -> torch.Tensor:
        residual = self._embedding.rows(batch.token_ids)
        update = (self._fused or self._run_layers)(residual, batch, cache)
        return self.kernels.add_rms_norm(residual, update, self._final_norm, self.shape.final_norm.eps)

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._output(hidden_states)

    def _run_layers(self, residual: torch.Tensor, batch: StepBatch, cache: list[LayerCache]) -> torch.Tensor | None:
        add_and_norm, all_reduce, update = self.kernels.add_rms_norm, self.tp_group.all_reduce, None
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            x = add_and_norm(residual, update, layer.mixer_norm, layer.spec.mixer_norm.eps)
            update = all_reduce(layer.mixer(x, layer_cache, batch))
            x = add_and_norm(residual, update, layer.mlp_norm, layer.spec.mlp_norm.eps)
            update = all_reduce(layer.mlp(x, layer_cache, batch))
        return update

    def _fuse(self) -> Layers | None:
        """The fast path is for one rank with dense attention layers that differ in nothing but RoPE."""
        kinds = {(type(layer.mixer), type(layer.mlp)) for layer in self._layers}
        if self.tp_group.size > 1 or kinds != {(PagedAttention, Dense)}:
            return None
        spec, *others = {layer.spec.with_mixer(rope=None) for layer in self._layers}
        if others or {spec.mlp_norm, spec.mixer.qk_norm} - {spec.mixer_norm, None}:
            return None
        return self.kernels.fuse([layer.as_dense() for layer in self._layers], spec.mixer_norm.eps)

    def _shares(self, name: str, rows: torch.Tensor, first_row: int) -> Iterator[tuple[Matrix, int, torch.Tensor]]:
        for weight, start, own_rows in self._placement.shares(name, rows, first_row):
            parameters = self._ends if weight.layer is None else self._layers[weight.layer].parameters
            yield parameters[weight.fused_into, weight.expert], start, own_rows
