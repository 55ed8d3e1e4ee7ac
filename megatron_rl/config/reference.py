"""Writes docs/config.md from the schema: `make docs`."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from megatron_rl.config.loading import section_type
from megatron_rl.config.schema import Config
from megatron_rl.config.yaml_text import MAX_BYTES, MAX_DEPTH

_INTRODUCTION = f"""# Config reference

<!-- Generated from the schema by `make docs`. -->

Only `model` and `environments` are required. Relative paths start at the config's folder, except `output_dir` and
`tensorboard`, which start at the working directory. A file may have {MAX_BYTES >> 20} MiB and {MAX_DEPTH} levels.

An override such as `optimizer.lr=1e-5` replaces one key, and its value is YAML. A list's entry is named by its
position or its name: `environments.0.train=other.csv`. `--check` prints the resolved config and loads no weights.

Which keys of an environment apply depends on its `type`: see [tasks](tasks.md) and [agents](agents.md). The defaults
under `grpo` are those of the `grpo` [preset](algorithms.md).
"""


def config_reference() -> str:
    return "\n".join([_INTRODUCTION, *_tables(Config, "")])


def _tables(model: type[BaseModel], prefix: str) -> Iterator[str]:
    rows = [f"## {f'`{prefix[:-1]}`' if prefix else 'Top level'}\n", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`"
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            rows.append(f"| `{name}` | {default} | {field.description}{listed} |")
    yield "\n".join(rows) + "\n"
    for name in model.model_fields:
        if section := section_type(model, name):
            yield from _tables(section, f"{prefix}{name}.")


if __name__ == "__main__":
    print(config_reference(), end="")
