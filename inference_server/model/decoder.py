"""The engine's model: a Llama-style decoder over a paged KV cache, with fused QKV and gate/up weights."""

from collections.abc import Callable
from functools import partial

import torch

from inference_server.kernels.layout import LayerCache, StepBatch
from inference_server.kernels.reference import Kernels
from inference_server.model.architecture import EMBEDDING, FINAL_NORM, OUTPUT, Architecture
from inference_server.model.rope import rope_frequencies

# Copies rows of a Hugging Face weight, starting at the given row, to their place.
Writer = Callable[[int, torch.Tensor], None]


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
        self.gate_up = matrix(2 * shape.ffn_size, hidden)
        self.down = matrix(hidden, shape.ffn_size)

        self.writers: dict[str, Writer] = {
            "input_layernorm.weight": _into(self.attention_norm),
            "self_attn.o_proj.weight": self.attention_output.write,
            "post_attention_layernorm.weight": _into(self.mlp_norm),
            "mlp.gate_proj.weight": self.gate_up.write,
            "mlp.up_proj.weight": _shifted(self.gate_up.write, shape.ffn_size),
            "mlp.down_proj.weight": self.down.write,
        }
        for part, first_row in {"q": 0, "k": query, "v": query + kv}.items():
            self.writers[f"self_attn.{part}_proj.weight"] = _shifted(self.qkv.write, first_row)
            if self.qkv_bias is not None:
                self.writers[f"self_attn.{part}_proj.bias"] = _into(self.qkv_bias[first_row:])
        if self.qk_norm is not None:
            self.writers["self_attn.q_norm.weight"] = _into(self.qk_norm[0])
            self.writers["self_attn.k_norm.weight"] = _into(self.qk_norm[1])


class Decoder:
    def __init__(self, shape: Architecture, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.kernels, self.dtype, self.device = shape, kernels, dtype, device
        self._embedding = kernels.matrix(shape.vocab_size, shape.hidden_size, dtype, device)
        self._embedding.is_embedding = True
        self._layers = [Layer(shape, kernels, dtype, device) for _ in range(shape.layers)]
        self._final_norm = torch.empty(shape.hidden_size, dtype=dtype, device=device)
        self._output = self._embedding
        self._writers: dict[str, Writer] = {EMBEDDING: self._embedding.write, FINAL_NORM: _into(self._final_norm)}
        if not shape.tied_output:
            self._output = kernels.matrix(shape.vocab_size, shape.hidden_size, dtype, device)
            self._writers[OUTPUT] = self._output.write
        for index, layer in enumerate(self._layers):
            self._writers |= {f"model.layers.{index}.{name}": writer for name, writer in layer.writers.items()}
        angles = torch.outer(torch.arange(shape.max_context, dtype=torch.float32), rope_frequencies(shape))
        self._rotations = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)

    def write_weight(self, name: str, rows: torch.Tensor, first_row: int = 0) -> None:
        self._writers[name](first_row, rows)

    def hidden_states(self, batch: StepBatch, cache: list[LayerCache]) -> torch.Tensor:
        kernels, eps = self.kernels, self.shape.norm_eps
        residual, update = self._embedding.rows(batch.token_ids), None
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            qkv = layer.qkv(kernels.add_rms_norm(residual, update, layer.attention_norm, eps))
            if layer.qkv_bias is not None:
                qkv += layer.qkv_bias
            query = kernels.rope_and_cache(qkv, layer.qk_norm, eps, self._rotations, layer_cache, batch)
            update = layer.attention_output(kernels.attention(query, layer_cache, batch))
            gate_up = layer.gate_up(kernels.add_rms_norm(residual, update, layer.mlp_norm, eps))
            update = layer.down(kernels.swiglu(gate_up))
        return kernels.add_rms_norm(residual, update, self._final_norm, eps)

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._output(hidden_states)


def _into(vector: torch.Tensor) -> Writer:
    def write(first_row: int, rows: torch.Tensor) -> None:
        vector[first_row : first_row + len(rows)] = rows

    return write


def _shifted(write: Writer, offset: int) -> Writer:
    return lambda first_row, rows: write(offset + first_row, rows)
