"""What a model's config.json says, for the architectures that engine and trainer both implement."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
FINAL_NORM = "model.norm.weight"

# What transformers assumes where config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
# Options that change the computation, with the values that are implemented.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "llama3"),
    "quantization_config": (),
    "is_causal": (True,),
}
# Up to its width a sliding window is full attention, so a wide one only limits the context.
_NARROWEST_WINDOW = 1024


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    ffn_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    qkv_bias: bool
    qk_norm: bool
    tied_output: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises ValueError, naming the option, for whatever would be computed differently from transformers."""
        path = folder / "config.json"
        try:
            return cls._from_config(json.loads(path.read_text(encoding="utf-8-sig")))
        except KeyError as error:
            raise ValueError(f"{path}: {error} is missing") from error
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    @classmethod
    def _from_config(cls, given: dict[str, Any]) -> Self:
        kind = given["model_type"]
        classes = given.get("architectures") or []
        if kind not in _DEFAULTS or any(name.lower() != f"{kind}forcausallm" for name in classes):
            raise ValueError(
                f"the architecture {kind} ({', '.join(classes)}) is not supported; "
                f"the supported causal language models are {', '.join(_DEFAULTS)}"
            )
        config = _DEFAULTS[kind] | given
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        config |= {"rope_type": rope.get("type", "default")} | rope
        for option, implemented in _IMPLEMENTED.items():
            if config.get(option) is not None and config[option] not in implemented:
                raise ValueError(f"{option} = {config[option]!r} is not implemented")
        if set(config.get("layer_types") or ()) - {"full_attention"}:
            raise ValueError(f"layer_types = {sorted(set(config['layer_types']))} is not implemented")

        context = config["max_position_embeddings"]
        window = config["sliding_window"] if kind == "mistral" else None
        if window is not None and window < min(context, _NARROWEST_WINDOW):
            raise ValueError(f"sliding_window = {window} is not implemented; {_NARROWEST_WINDOW} or more is")
        scaling = None
        if config["rope_type"] == "llama3":
            original = config.get("original_max_position_embeddings", context)
            scaling = Llama3Scaling(rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], original)
        heads = config["num_attention_heads"]
        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            ffn_size=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            max_context=min(context, window or context),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_theta=config.get("rope_theta", 10000.0),
            rope_scaling=scaling,
            qkv_bias=kind == "qwen2",
            qk_norm=kind == "qwen3",
            tied_output=config.get("tie_word_embeddings", False),
        )

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight under its Hugging Face name. A tied output layer has none of its own."""
        hidden, query, kv = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "self_attn.o_proj.weight": (hidden, query),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (self.ffn_size, hidden),
            "mlp.up_proj.weight": (self.ffn_size, hidden),
            "mlp.down_proj.weight": (hidden, self.ffn_size),
        }
        for part, rows in {"q": query, "k": kv, "v": kv}.items():
            layer[f"self_attn.{part}_proj.weight"] = (rows, hidden)
            if self.qkv_bias:
                layer[f"self_attn.{part}_proj.bias"] = (rows,)
            if self.qk_norm and part != "v":
                layer[f"self_attn.{part}_norm.weight"] = (self.head_dim,)
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, hidden), FINAL_NORM: (hidden,)}
        if not self.tied_output:
            shapes[OUTPUT] = (self.vocab_size, hidden)
        return shapes | {f"model.layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}
