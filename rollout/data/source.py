"""How a config names a Hugging Face data set."""

import re
from typing import NamedTuple, Self


class HubSource(NamedTuple):
    name: str
    subset: str | None
    split: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"hf:([^:@]+)(?::([^:@]+))?(?:@(.+))?", text)
        return cls(*match.groups()) if match else None

    def __str__(self) -> str:
        return f"hf:{self.name}{f':{self.subset}' if self.subset else ''}{f'@{self.split}' if self.split else ''}"
