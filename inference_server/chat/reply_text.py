"""Sampled ids to text, piece by piece. However the ids are split, the joined text is the same."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import AnyStr

from inference_server.chat.tokenizer import Vocabulary


class ReplyText:
    """Leaves out special tokens and all from the stop string on, and holds back what may yet become one."""

    def __init__(self, vocabulary: Vocabulary, stop: Iterable[str] = (), starts_text: bool = False) -> None:
        self._vocabulary = vocabulary
        self._stop = [string.encode() for string in stop]
        self._strip_space = starts_text and vocabulary.pads_first_word
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # The engine finds stop strings in special tokens too, so their bytes stay in line, marked as not visible.
        self._held = b""
        self._visible = b""

    def push(self, ids: Sequence[int], last: bool) -> str:
        spelled = [self._vocabulary.bytes_of(token) for token in ids]
        hidden = self._vocabulary.hidden_ids
        self._held += b"".join(spelled)
        self._visible += b"".join(
            (b"\0" if token in hidden else b"\1") * len(piece) for token, piece in zip(ids, spelled, strict=True)
        )
        if last:  # the engine ends a reply at the token that completes a stop string, so none comes earlier
            end = min((at for stop in self._stop if (at := self._held.find(stop)) >= 0), default=len(self._held))
        else:
            end = min((start_of_partial(self._held, stop) for stop in self._stop), default=len(self._held))
        text = self._decoder.decode(bytes(compress(self._held[:end], self._visible)), last)
        self._held, self._visible = self._held[end:], self._visible[end:]
        if text and self._strip_space:
            self._strip_space = False
            return text.removeprefix(" ")
        return text


def start_of_partial(text: AnyStr, marker: AnyStr) -> int:
    """Where the longest end of `text` that begins `marker` starts; `len(text)` if there is none."""
    start = text.find(marker[:1], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[:1], start + 1)
    return len(text) if start < 0 else start
