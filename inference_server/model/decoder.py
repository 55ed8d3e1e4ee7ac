"""The engine's model: a Llama-style decoder over a paged KV cache, with fused QKV and gate/up weights."""

from functools import partial

import torch

from inference_server.model.feed_forward import Dense, Mixture, Places
from inference_server.model.tensor_parallel import TensorParallelGroup
from rl_base.kernels import DenseLayer, Kernels, LayerCache, Matrix, StepBatch
from rl_base.models.architecture import EMBEDDING, FINAL_NORM, OUTPUT, Architecture
from rl_base.models.rope import rope_frequencies

# The dimension of each Hugging Face weight that a tensor-parallel group divides. The others are whole on every rank.
_SPLITS = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}


class Layer:
    def __init__(self, shape: Architecture, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> None:
        matrix = partial(kernels.matrix, dtype=dtype, device=device)
        vector = partial(torch.empty, dtype=dtype, device=device)
        hidden, query, kv = shape.hidden_size, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.attention_norm = vector(hidden)
        self.qkv = matrix(query + 2 * kv, hidden)
        self.qkv_bias = vector(query + 2 * kv) if shape.qkv_bias else None
        self.qk_norm = vector(2, shape.head_dim) if shape.qk_norm else None
        self.attention_output = matrix(hidden, query)
        self.mlp_norm = vector(hidden)
        self.mlp = (Mixture if shape.experts else Dense)(shape, kernels, dtype, device)

        self.places: Places = {
            "input_layernorm.weight": (Matrix(self.attention_norm), 0),
            "self_attn.o_proj.weight": (self.attention_output, 0),
            "post_attention_layernorm.weight": (Matrix(self.mlp_norm), 0),
            **{f"mlp.{name}": place for name, place in self.mlp.places.items()},
        }
        for part, first_row in {"q": 0, "k": query, "v": query + kv}.items():
            self.places[f"self_attn.{part}_proj.weight"] = (self.qkv, first_row)
            if self.qkv_bias is not None:
                self.places[f"self_attn.{part}_proj.bias"] = (Matrix(self.qkv_bias), first_row)
        if self.qk_norm is not None:
            for part, norm in zip("qk", self.qk_norm.unbind(), strict=True):
                self.places[f"self_attn.{part}_norm.weight"] = (Matrix(norm), 0)

    def as_dense(self, rotations: torch.Tensor) -> DenseLayer:
        assert isinstance(self.mlp, Dense)
        vectors = (self.attention_norm, self.qkv_bias, self.qk_norm, self.mlp_norm)
        return DenseLayer(*vectors, self.qkv, self.attention_output, self.mlp.gate_up, self.mlp.down, rotations)


class Decoder:
    def __init__(
        self,
        shape: Architecture,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        tp_group: TensorParallelGroup | None = None,
    ) -> None:
        self.shape, self.kernels, self.dtype, self.device, self.tp_group = (
            shape,
            kernels,
            dtype,
            device,
            tp_group or TensorParallelGroup(),
        )
        self.own_shape = shape.split(self.tp_group.size)
        self._own_weight_shapes = self.own_shape.weight_shapes()
        angles = torch.outer(torch.arange(shape.max_context, dtype=torch.float32), rope_frequencies(shape))
        self._rotations = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
        self.allocate_weights()

    def allocate_weights(self) -> None:
        """They hold nothing until each has been written."""
        shape, kernels, dtype, device = self.shape, self.kernels, self.dtype, self.device
        self._embedding = kernels.matrix(shape.vocab_size, shape.hidden_size, dtype, device)
        self._embedding.is_embedding = True
        self._layers = [Layer(self.own_shape, kernels, dtype, device) for _ in range(shape.layers)]
        self._final_norm = torch.empty(shape.hidden_size, dtype=dtype, device=device)
        self._output = self._embedding
        self._places: Places = {EMBEDDING: (self._embedding, 0), FINAL_NORM: (Matrix(self._final_norm), 0)}
        if not shape.tied_output and self.tp_group.rank == 0:
            self._output = kernels.matrix(shape.vocab_size, shape.hidden_size, dtype, device)
            self._places[OUTPUT] = (self._output, 0)
        for index, layer in enumerate(self._layers):
            self._places |= {f"model.layers.{index}.{name}": place for name, place in layer.places.items()}
        self._fused = None
        if self.tp_group.size == 1 and not shape.experts:
            self._fused = kernels.fuse([layer.as_dense(self._rotations) for layer in self._layers], shape.norm_eps)
        self.has_weights = True

    def release_weights(self) -> None:
        del self._embedding, self._layers, self._final_norm, self._output, self._places, self._fused
        self.has_weights = False

    def write_weight(self, name: str, rows: torch.Tensor, first_row: int = 0) -> None:
        """Takes rows of a whole Hugging Face weight, and keeps this rank's share of them."""
        if share := self._share(name, rows, first_row):
            matrix, start, own_rows = share
            matrix.write(start, own_rows)

    def holds_weight(self, name: str, rows: torch.Tensor, first_row: int = 0) -> bool:
        if not (share := self._share(name, rows, first_row)):
            return True
        matrix, start, own_rows = share
        return torch.equal(matrix.read(start, len(own_rows)), own_rows.to(self.device))

    def hidden_states(self, batch: StepBatch, cache: list[LayerCache]) -> torch.Tensor:
        residual = self._embedding.rows(batch.token_ids)
        update = (self._fused or self._run_layers)(residual, batch, cache)
        return self.kernels.add_rms_norm(residual, update, self._final_norm, self.shape.norm_eps)

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._output(hidden_states)

    def _run_layers(self, residual: torch.Tensor, batch: StepBatch, cache: list[LayerCache]) -> torch.Tensor | None:
        kernels, eps, add_up, update = self.kernels, self.shape.norm_eps, self.tp_group.all_reduce, None
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            qkv = layer.qkv(kernels.add_rms_norm(residual, update, layer.attention_norm, eps))
            if layer.qkv_bias is not None:
                qkv += layer.qkv_bias
            query = kernels.rope_and_cache(qkv, layer.qk_norm, eps, self._rotations, layer_cache, batch)
            update = add_up(layer.attention_output(kernels.paged_attention(query, layer_cache, batch)))
            update = add_up(layer.mlp(kernels.add_rms_norm(residual, update, layer.mlp_norm, eps), layer_cache, batch))
        return update

    def _share(self, name: str, rows: torch.Tensor, first_row: int) -> tuple[Matrix, int, torch.Tensor] | None:
        if name == OUTPUT and self.tp_group.rank:
            return None
        split = _SPLITS.get(name.split(".")[-2])
        if split == 1:
            rows = rows.chunk(self.tp_group.size, dim=1)[self.tp_group.rank]
        elif split == 0:
            count = self._own_weight_shapes[name][0]
            first_row -= self.tp_group.rank * count
            rows, first_row = rows[max(-first_row, 0) : max(count - first_row, 0)], max(first_row, 0)
        matrix, offset = self._places[name]
        return (matrix, offset + first_row, rows) if len(rows) else None
