"""Finds the config's columns in a file, whatever their case and spacing."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass


class DataError(ValueError):
    """A fault at one place in a file. The loader adds the file's name."""

    def __init__(self, place: int | str | None, cause: str) -> None:
        super().__init__(cause)
        self.place = place  # a line's number, or text such as "row 3"


def fold(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Columns:
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()  # given the config's spelling if they are there

    def rename(self, found: Sequence[str]) -> list[str]:
        """The name under which each found column reaches the user's code."""
        names = [name.strip() for name in found]
        for wanted in dict.fromkeys(self.required + self.optional):
            matches = [at for at, name in enumerate(found) if fold(name) == fold(wanted)]
            if len(matches) > 1:
                raise ValueError(f"more than one column could be {wanted!r}; {listing(found)}")
            if matches:
                names[matches[0]] = wanted
            elif wanted in self.required:
                hint = "".join(f" (is it {name!r}?)" for name in difflib.get_close_matches(wanted, found, 1, 0.7))
                raise ValueError(f"there is no column {wanted!r}{hint}; {listing(found)}")
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"more than one column is named {repeated[0]!r}; {listing(found)}")
        return names


def listing(found: Sequence[str]) -> str:
    return f"columns found: {', '.join(f'{name!r:.60}' for name in found) or 'none'}"
