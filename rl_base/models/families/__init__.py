"""The supported model families. Each is the file of its `model_type`, which defines FAMILY."""

import importlib
import json
from pathlib import Path

from rl_base.models.family import Family, ReplyFormat

_MODEL_TYPES = [
    "llama",
    "mistral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
]

FAMILIES: dict[str, Family] = {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in _MODEL_TYPES}


def reply_format(folder: Path) -> ReplyFormat:
    """Of the model in `folder`, which may hold only a tokenizer."""
    path = folder / "config.json"
    family = FAMILIES.get(json.loads(path.read_bytes()).get("model_type")) if path.exists() else None
    return family.reply_format if family else ReplyFormat()
