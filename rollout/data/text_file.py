"""A data file's text, gzipped or not, with every line ending in a plain line feed."""

import gzip
import io
from pathlib import Path

from rollout.data.columns import DataError
from rollout.data.encoding import decode
from rollout.data.limits import MAX_UNPACKED_BYTES


def read_text(path: Path, encoding: str | None) -> str:
    text = decode(_read_bytes(path), str(path), encoding)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files repeat the byte-order mark, and DOS programs end a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a\x00")


def _read_bytes(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = _unpack(data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(None, "this is a spreadsheet or an archive, not text: save it as CSV")
    return data


def _unpack(data: bytes) -> bytes:
    """Measures it first and keeps nothing, as gzip's own record of the size wraps at 4 GiB."""
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while file.read(2**20):
            if file.tell() > MAX_UNPACKED_BYTES:
                limit = f"{MAX_UNPACKED_BYTES / 2**30:g} GiB, the limit for a gzipped file"
                raise DataError(None, f"it unpacks to more than {limit}: unpack or split it")
        size = file.tell()
        file.rewind()
        return file.read(size)
