"""Typed messages as versioned msgpack: `[version, type name, fields]`. Nothing here can run code."""

from typing import Any, Generic, TypeVar, get_args

import msgpack
from pydantic import TypeAdapter

VERSION = 1
M = TypeVar("M")


class ProtocolError(ValueError):
    """A frame is not a message of this protocol version."""


class Codec(Generic[M]):
    """Encodes and decodes the members of a union of dataclasses."""

    def __init__(self, union: Any) -> None:
        self._adapters = {kind.__name__: TypeAdapter(kind) for kind in get_args(union)}

    def encode(self, message: M) -> bytes:
        name = type(message).__name__
        return msgpack.packb([VERSION, name, self._adapters[name].dump_python(message)])

    def decode(self, frame: bytes) -> M:
        try:
            version, name, fields = msgpack.unpackb(frame)
            if version != VERSION:
                raise ValueError(f"the peer speaks version {version!r:.20}, this side version {VERSION}")
            if name not in self._adapters:
                raise ValueError(f"unknown type {name!r:.40}")
            return self._adapters[name].validate_python(fields)
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise ProtocolError(f"bad message: {error}") from error
