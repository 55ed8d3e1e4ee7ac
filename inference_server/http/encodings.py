"""A reply as bytes: JSON, a server-sent event, or msgpack for a compact one."""

from typing import Any

import msgpack
from pydantic_core import to_json

Json = dict[str, Any]


def encode(body: Any, compact: bool = False) -> bytes:
    return msgpack.packb(body) if compact else to_json(body, inf_nan_mode="null")


def encode_with_choices(fields: Json, choices: list[bytes], compact: bool) -> bytes:
    """The choices are encoded already. Encoding a large reply in one call would hold the interpreter for seconds."""
    if not compact:
        return b"".join([encode(fields)[:-1], b',"choices":[', b",".join(choices), b"]}"])
    packer = msgpack.Packer()
    pairs = [packer.pack(part) for pair in fields.items() for part in pair]
    last_pair = [packer.pack("choices"), packer.pack_array_header(len(choices)), *choices]
    return b"".join([packer.pack_map_header(len(fields) + 1), *pairs, *last_pair])


def encode_event(body: Json) -> bytes:
    # Some clients split events with `str.splitlines`, which also breaks at these three characters.
    data = encode(body)
    for separator in "\x85\u2028\u2029":
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + data + b"\n\n"
