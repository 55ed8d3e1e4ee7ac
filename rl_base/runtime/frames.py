"""Messages on a pipe or a socket between a process and its child, each preceded by its length."""

import struct
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from asyncio import StreamReader

_LENGTH = struct.Struct("!Q")


def frame(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def read_frame(stream: BinaryIO) -> bytes:
    """Empty at the end of the stream."""
    header = stream.read(_LENGTH.size)
    return header and stream.read(_LENGTH.unpack(header)[0])


async def receive_frame(stream: "StreamReader") -> bytes:
    """Raises asyncio.IncompleteReadError at the end of the stream."""
    (length,) = _LENGTH.unpack(await stream.readexactly(_LENGTH.size))
    return await stream.readexactly(length)
