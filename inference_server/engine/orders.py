"""What a trainer tells an engine, and an engine's first process tells its others."""

from dataclasses import dataclass
from typing import Any

from inference_server.transport.codec import Codec


@dataclass(frozen=True)
class Forward:
    step: bytes  # int32, as `Runner` lays it out


@dataclass(frozen=True)
class Attach:
    """Engine to trainer, once. Answered by `Attached` before the first bucket."""

    pid: int


@dataclass(frozen=True)
class Attached:
    cuda_handle: list[Any] | None


@dataclass(frozen=True)
class Piece:
    name: str
    first_row: int
    shape: list[int]
    offset: int  # in elements


@dataclass(frozen=True)
class Bucket:
    pieces: list[Piece]
    compare: bool  # with the engine's weights, in place of writing them


@dataclass(frozen=True)
class Commit:
    version: int
    recompute: bool


@dataclass(frozen=True)
class Release:
    """An update begins, and can use the memory of an idle KV cache."""


@dataclass(frozen=True)
class Taken:
    """The engine's answer to a bucket, a commit or a release."""

    busy_seconds: float


ORDERS: Codec[Any] = Codec(Forward | Attach | Attached | Bucket | Commit | Release | Taken)
