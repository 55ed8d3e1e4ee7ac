"""Bytes to text. Unicode and Windows-1252 are recognised; anything else has to be named."""

import codecs
import re

from rollout.data.columns import DataError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What other encodings look like when read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff]{4}|[^\x00-\x7f]{5}"  # a word in another script
    r"|[Â-ß][\x80-\x9f¡-ª¬-º¼-¿]|â[€‚ˆ]"  # UTF-8 in part
    r"|[a-z][‚ƒ„†‡ˆ‰Š‹ŒŽÐÑÒÓÔÕ˜›Ÿ]|[^\W\d][¡-¬¯-³¹-¿][^\W\d]"  # DOS, Mac or Central European letters
)
_ADVICE = "save the file as UTF-8, or name its `encoding` (such as cp1252, cp1251 or shift_jis)"


def decode(data: bytes, encoding: str | None) -> str:
    """The text, with every line ending in a plain line feed."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(None, "this is a spreadsheet or an archive, not text: save it as CSV")
    marked = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    known = marked or encoding or _unmarked_utf16(data)
    try:
        text = data.decode(known or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if known:
            raise DataError(line, f"this is not valid {known}: {_ADVICE}") from error
        text = data.decode("cp1252", errors="replace")
        if odd := re.search("\ufffd", text) or _NOT_WESTERN.search(text):
            sample = text[max(0, odd.start() - 15) : odd.end() + 15]
            raise DataError(line, f"this is not UTF-8, and as Windows-1252 it has {sample!r}: {_ADVICE}") from error
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files repeat the byte-order mark, and DOS programs end a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a\x00")


def _unmarked_utf16(data: bytes) -> str | None:
    even, odd = data[0:2000:2].count(0), data[1:2000:2].count(0)
    if max(even, odd) <= len(data[:2000]) // 20:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"
