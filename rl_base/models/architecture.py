"""What a model's config.json says, for the architectures that engine and trainer both implement."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rl_base.runtime.errors import InputError

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
FINAL_NORM = "model.norm.weight"

# What transformers assumes where config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"max_position_embeddings": 32768, "num_key_value_heads": 4, "num_experts_per_tok": 8},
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
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
}
# Up to its width a sliding window is full attention, so a wide one only limits the context.
_NARROWEST_WINDOW = 1024
# All that a config.json of these architectures may hold, with what has no bearing on the computation last.
KNOWN_OPTIONS = frozenset(_IMPLEMENTED) | frozenset(
    """model_type architectures vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads max_position_embeddings rms_norm_eps rope_theta rope_scaling rope_parameters sliding_window
    layer_types tie_word_embeddings num_experts num_local_experts num_experts_per_tok moe_intermediate_size
    norm_topk_prob initializer_range bos_token_id eos_token_id pad_token_id dtype torch_dtype transformers_version
    use_cache attention_dropout pretraining_tp max_window_layers output_router_logits router_aux_loss_coef""".split()  # noqa: SIM905
)
_MOST_EXPERTS = 256  # routing is recorded in bytes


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
    ffn_size: int  # of each expert, in a mixture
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
    experts: int  # 0 in a dense model
    active_experts: int
    renormalize_routing: bool

    def __post_init__(self) -> None:
        for name in ("vocab_size", "hidden_size", "ffn_size", "layers", "heads", "kv_heads", "head_dim", "max_context"):
            if type(size := getattr(self, name)) is not int or size < 1:
                raise InputError(f"{name} must be a whole number above 0, not {size!r}")
        if self.head_dim % 2 or self.rope_theta <= 0 or self.norm_eps < 0:
            raise InputError("head_dim must be even, rope_theta above 0, and rms_norm_eps not negative")
        if not bool(self.experts) <= self.active_experts <= self.experts:
            raise InputError(f"num_experts_per_tok must be from 1 to num_experts, not {self.active_experts}")

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises InputError, naming the option, for whatever would be computed differently from transformers."""
        path = folder / "config.json"
        try:
            return cls.from_config(json.loads(path.read_text(encoding="utf-8-sig")))
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error

    @classmethod
    def from_config(cls, given: dict[str, Any]) -> Self:
        try:
            return cls._from_config(given)
        except KeyError as error:
            raise InputError(f"{error} is missing") from error
        except (TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"an option has a value that makes no sense: {error}") from error

    @classmethod
    def _from_config(cls, given: dict[str, Any]) -> Self:
        kind = given["model_type"]
        classes = given.get("architectures") or []
        if kind not in _DEFAULTS or any(name.lower() != f"{kind}forcausallm".replace("_", "") for name in classes):
            raise InputError(
                f"the architecture {kind} ({', '.join(classes)}) is not supported; "
                f"the supported causal language models are {', '.join(_DEFAULTS)}"
            )
        config = _DEFAULTS[kind] | given
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        config |= {"rope_type": rope.get("type", "default")} | rope
        for option, implemented in _IMPLEMENTED.items():
            if config.get(option) is not None and config[option] not in implemented:
                raise InputError(f"{option} = {config[option]!r} is not implemented")
        if set(config.get("layer_types") or ()) - {"full_attention"}:
            raise InputError(f"layer_types = {sorted(set(config['layer_types']))} is not implemented")

        context = config["max_position_embeddings"]
        window = config["sliding_window"] if kind == "mistral" else None
        if window is not None and window < min(context, _NARROWEST_WINDOW):
            raise InputError(f"sliding_window = {window} is not implemented; {_NARROWEST_WINDOW} or more is")
        scaling = None
        if config["rope_type"] == "llama3":
            original = config.get("original_max_position_embeddings", context)
            scaling = Llama3Scaling(rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], original)
        heads = config["num_attention_heads"]
        experts = (config.get("num_local_experts") or config["num_experts"]) if kind == "qwen3_moe" else 0
        if experts > _MOST_EXPERTS:
            raise InputError(f"num_experts = {experts} is not implemented; up to {_MOST_EXPERTS} is")
        if heads % (kv_heads := heads if config.get("num_key_value_heads") is None else config["num_key_value_heads"]):
            raise InputError(f"num_attention_heads = {heads} is no multiple of num_key_value_heads = {kv_heads}")
        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            ffn_size=config["moe_intermediate_size" if experts else "intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=kv_heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            max_context=min(context, window or context),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_theta=config.get("rope_theta", 10000.0),
            rope_scaling=scaling,
            qkv_bias=kind == "qwen2",
            qk_norm=kind.startswith("qwen3"),
            tied_output=config.get("tie_word_embeddings", False),
            experts=experts,
            active_experts=config["num_experts_per_tok"] if experts else 0,
            renormalize_routing=bool(config.get("norm_topk_prob")),
        )

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.weight_shapes().values()))

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    @property
    def tensor_sizes(self) -> list[int]:
        """The numbers of ranks that can split a layer."""
        return [ranks for ranks in range(1, self.kv_heads + 1) if self.kv_heads % ranks == self.ffn_size % ranks == 0]

    def split(self, ranks: int) -> Self:
        """One rank's share of each layer."""
        if ranks not in self.tensor_sizes:
            raise InputError(f"{ranks} ranks cannot split this model's layers; {self.tensor_sizes} can")
        return replace(
            self, heads=self.heads // ranks, kv_heads=self.kv_heads // ranks, ffn_size=self.ffn_size // ranks
        )

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight under its Hugging Face name. A tied output layer has none of its own."""
        hidden, query, kv = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "self_attn.o_proj.weight": (hidden, query),
            "post_attention_layernorm.weight": (hidden,),
        }
        if self.experts:
            layer["mlp.gate.weight"] = (self.experts, hidden)
        for mlp in [f"mlp.experts.{index}" for index in range(self.experts)] or ["mlp"]:
            layer |= {f"{mlp}.{part}_proj.weight": (self.ffn_size, hidden) for part in ("gate", "up")}
            layer[f"{mlp}.down_proj.weight"] = (hidden, self.ffn_size)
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
