"""Reads a model's safetensors files, one tensor at a time."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from rl_base.models.architecture import Architecture
from rl_base.models.specs import Weight
from rl_base.runtime.errors import InputError


@dataclass(frozen=True)
class _Stored:
    """Where a weight lies: a file's tensor, or the part of it that `index` selects."""

    path: Path
    key: str
    shape: tuple[int, ...]
    index: tuple[int, slice] | None = None


class WeightFiles:
    """Gives weights by the names of `Architecture.weight_shapes`, from any layout that transformers saves.

    Raises InputError unless the files hold exactly the weights that the architecture calls for.
    """

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        family, expected = architecture.family, architecture.weight_shapes()
        self._stored = stored = dict(_under_usual_names(_tensors(folder), architecture))
        embedding, output = family.names["embedding"], family.names["output"]
        if architecture.tied_output and output in stored:
            if embedding in stored and not torch.equal(self[output], self[embedding]):
                raise InputError(f"{folder}: tie_word_embeddings is set, but {output} differs from {embedding}")
            stored.setdefault(embedding, stored.pop(output))
        for name in sorted(expected.keys() | stored.keys()):
            found = stored[name].shape if name in stored else "no such weight"
            wanted = expected.get(name, "no such weight")
            if found != wanted and not name.endswith(family.buffers):
                origin = f" (from {stored[name].key})" if name in stored and stored[name].key != name else ""
                raise InputError(
                    f"{folder}: for {name} the files have {found}{origin}, and config.json implies {wanted}"
                )

    def __getitem__(self, name: str) -> torch.Tensor:
        stored = self._stored[name]
        with safe_open(stored.path, "pt") as file:
            return file.get_slice(stored.key)[stored.index] if stored.index else file.get_tensor(stored.key)

    def rows_of(self, weight: Weight) -> torch.Tensor:
        """One weight of the table, which may be only part of its tensor."""
        return self[weight.name][weight.rows]


def _tensors(folder: Path) -> Iterator[_Stored]:
    index = folder / "model.safetensors.index.json"
    files = {"model.safetensors"}
    if index.exists() and not (folder / "model.safetensors").exists():
        try:
            files = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{index} cannot be read: {error!r}") from error
    for path in sorted(folder / file for file in files):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    yield _Stored(path, key, tuple(file.get_slice(key).get_shape()))
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} cannot be read: {error}") from error


def _under_usual_names(tensors: Iterable[_Stored], architecture: Architecture) -> Iterator[tuple[str, _Stored]]:
    family = architecture.family
    stacks: dict[str, list[str]] = {}  # the names of the weights that each holds for every {expert}
    for layer in range(architecture.layers):
        for role, stack in family.stacked_names.items():
            usual = family.names[role].format(layer=layer, expert="{expert}")
            stacks.setdefault(stack.format(layer=layer), []).append(usual)
    known = architecture.weight_shapes().keys() | stacks.keys()
    for tensor in tensors:
        name = family.base_prefix + tensor.key if family.base_prefix + tensor.key in known else tensor.key
        parts = stacks.get(name)
        if not parts or len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
            yield name, tensor
            continue
        experts, rows, columns = tensor.shape[0], tensor.shape[1] // len(parts), tensor.shape[2]
        for expert in range(experts):
            for position, part in enumerate(parts):
                index = (expert, slice(position * rows, (position + 1) * rows))
                yield part.format(expert=expert), replace(tensor, shape=(rows, columns), index=index)
