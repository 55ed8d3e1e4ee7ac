"""The one place where whatever a tokenizer or a caller gives becomes a `list[int]`."""

import operator
from collections.abc import Mapping
from typing import Any


def as_token_ids(encoded: Any) -> list[int]:
    """Takes a sequence, a tensor, an array, an `Encoding` or a mapping with `input_ids`, alone or as a batch of one."""
    if isinstance(encoded, Mapping):
        encoded = encoded.get("input_ids")
    ids = _unwrap(encoded)
    if len(ids) == 1 and not isinstance(ids[0], int) and getattr(ids[0], "ndim", 1) > 0:
        ids = _unwrap(ids[0])
    try:
        return list(map(operator.index, ids))
    except TypeError as error:
        raise TypeError(f"expected the token ids of one prompt: {error}") from error


def _unwrap(encoded: Any) -> list[Any]:
    ids = encoded.tolist() if hasattr(encoded, "tolist") else getattr(encoded, "ids", encoded)
    if not isinstance(ids, list | tuple | range):
        raise TypeError(f"expected the token ids of one prompt, got {type(ids).__name__}")
    return list(ids)
