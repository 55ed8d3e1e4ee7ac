"""Shortens text that is shown to people."""


def both_ends(text: str, head: int, tail: int, separator: str = " ") -> str:
    """The end stays too, since a solution ends with its answer and a traceback with its cause."""
    if (hidden := len(text) - head - tail) <= 0:
        return text
    return separator.join([text[:head], f"[{hidden} characters left out]", text[-tail:]])
