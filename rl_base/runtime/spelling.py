"""The hint that follows the refusal of an unknown name."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name[:100], list(valid), n=1)
    return f"; did you mean `{nearest[0]}`?" if nearest else ""
