"""The supported model families. Each is the file of its `model_type`, which defines FAMILY."""

import importlib

from rl_base.models.family import Family

_MODEL_TYPES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
]

FAMILIES: dict[str, Family] = {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in _MODEL_TYPES}
