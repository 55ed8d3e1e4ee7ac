"""What a layer computes, as plain data. Each kind of part also says which weights it has, and how ranks split it.

A new mechanism is a new kind here, with one implementation in the engine and one in the trainer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from rl_base.runtime.errors import InputError

_MOST_EXPERTS = 256  # routing is recorded in bytes


@dataclass(frozen=True)
class Weight:
    """A row of a model's table of weights: one matrix or vector with one role, such as the queries' projection."""

    role: str
    kind: Literal["embedding", "linear", "router", "norm", "bias"]
    shape: tuple[int, ...]
    fused_into: str  # the parameter that holds it in engine and trainer, after the table's earlier weights for it
    split: int | None = None  # the dimension that tensor-parallel ranks divide
    expert: int | None = None
    layer: int | None = None
    name: str = ""  # of the Hugging Face tensor that holds it
    first_row: int = 0  # in that tensor, which may hold several weights

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.shape[0])


@dataclass(frozen=True)
class Rope:
    """Rotates the first `2 * len(frequencies)` dimensions of each query and key head."""

    frequencies: tuple[float, ...]  # radians for each position
    attention_factor: float  # on the cosines and sines
    theta: float
    scaling_factor: float | None  # both are part of the frequencies already


@dataclass(frozen=True)
class RMSNorm:
    eps: float

    def weights(self, role: str, size: int) -> Iterator[Weight]:
        yield Weight(role, "norm", (size,), role)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None  # the model's context ends here, where a window is still full attention
    qkv_bias: bool = False
    qk_norm: RMSNorm | None = None  # of each head, before RoPE

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(
                f"num_attention_heads = {self.heads} is no multiple of num_key_value_heads = {self.kv_heads}"
            )

    @property
    def split_size(self) -> int:
        """What the number of tensor-parallel ranks must divide."""
        return self.kv_heads

    def split(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks, kv_heads=self.kv_heads // ranks)

    def weights(self, hidden_size: int) -> Iterator[Weight]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        for role, rows in {"query": queries, "key": keys, "value": keys}.items():
            yield Weight(role, "linear", (rows, hidden_size), "qkv", split=0)
            if self.qkv_bias:
                yield Weight(f"{role}_bias", "bias", (rows,), "qkv_bias", split=0)
        if self.qk_norm:
            yield from self.qk_norm.weights("query_norm", self.head_dim)
            yield from self.qk_norm.weights("key_norm", self.head_dim)
        yield Weight("attention_output", "linear", (hidden_size, queries), "attention_output", split=1)


@dataclass(frozen=True)
class SwiGLU:
    ffn_size: int

    @property
    def split_size(self) -> int:
        return self.ffn_size

    def split(self, ranks: int) -> Self:
        return replace(self, ffn_size=self.ffn_size // ranks)

    def weights(self, hidden_size: int) -> Iterator[Weight]:
        yield Weight("gate", "linear", (self.ffn_size, hidden_size), "gate_up", split=0)
        yield Weight("up", "linear", (self.ffn_size, hidden_size), "gate_up", split=0)
        yield Weight("down", "linear", (hidden_size, self.ffn_size), "down", split=1)


@dataclass(frozen=True)
class Mixture:
    """Each token goes to the `active_experts` that a softmax router rates highest."""

    expert: SwiGLU
    experts: int
    active_experts: int
    renormalize: bool  # the chosen experts' weights, so that they sum to 1

    def __post_init__(self) -> None:
        if self.experts > _MOST_EXPERTS:
            raise InputError(f"num_experts = {self.experts} is not implemented; up to {_MOST_EXPERTS} is")
        if not 1 <= self.active_experts <= self.experts:
            raise InputError(f"num_experts_per_tok must be from 1 to num_experts, not {self.active_experts}")

    @property
    def ffn_size(self) -> int:
        return self.expert.ffn_size

    @property
    def split_size(self) -> int:
        return self.expert.split_size

    def split(self, ranks: int) -> Self:
        return replace(self, expert=self.expert.split(ranks))

    def weights(self, hidden_size: int) -> Iterator[Weight]:
        yield Weight("router", "router", (self.experts, hidden_size), "router")
        for expert in range(self.experts):
            for weight in self.expert.weights(hidden_size):
                yield replace(weight, role=f"expert_{weight.role}", expert=expert)


@dataclass(frozen=True)
class LayerSpec:
    """`x += mixer(mixer_norm(x))`, then `x += mlp(mlp_norm(x))`."""

    mixer_norm: RMSNorm
    mixer: Attention
    mlp_norm: RMSNorm
    mlp: SwiGLU | Mixture

    def with_mixer(self, **changes: object) -> Self:
        return replace(self, mixer=replace(self.mixer, **changes))  # type: ignore[arg-type]

    def split(self, ranks: int) -> Self:
        """One tensor-parallel rank's share."""
        return replace(self, mixer=self.mixer.split(ranks), mlp=self.mlp.split(ranks))

    def weights(self, hidden_size: int) -> Iterator[Weight]:
        yield from self.mixer_norm.weights("mixer_norm", hidden_size)
        yield from self.mixer.weights(hidden_size)
        yield from self.mlp_norm.weights("mlp_norm", hidden_size)
        yield from self.mlp.weights(hidden_size)
