"""Bytes to text, for data and configs alike: Unicode, or else Windows-1252. Any other encoding has to be named."""

import itertools
import json
import logging
import re

from rollout.data.columns import DataError

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_SHOWN_PLACES = 4
_log = logging.getLogger(__name__)


def decode(data: bytes, source: str, encoding: str | None = None, errors: str = "strict") -> str:
    """A byte-order mark overrules `encoding`. `errors` is for the five bytes that Windows-1252 leaves undefined."""
    found = json.detect_encoding(data)  # tells Unicode's forms apart, in any text
    chosen = found if found in _WITH_MARK else encoding or found
    try:
        return data.decode(chosen)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    advice = "save the file as UTF-8 or, for data, name its `encoding` (such as cp1252, cp1251 or shift_jis)"
    if encoding or chosen != "utf-8":
        raise DataError(line, f"this is not valid {chosen}: {advice}")
    try:
        text = data.decode("cp1252", errors)
    except UnicodeDecodeError:
        raise DataError(line, f"this is not UTF-8, nor Windows-1252: {advice}") from None
    # Nearly any bytes are valid Windows-1252, so only a reader can tell whether this is right.
    places = itertools.islice(re.finditer(r"[^\x00-\x7f]+", text), _SHOWN_PLACES)
    sample = " ... ".join(text[max(0, found.start() - 15) : found.start() + 20] for found in places)
    _log.warning(
        "%s, line %d: not UTF-8, so read as Windows-1252: %r. If that is wrong, %s", source, line, sample, advice
    )
    return text
