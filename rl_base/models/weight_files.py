"""Reads a model's safetensors files, one tensor at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from rl_base.models.architecture import EMBEDDING, OUTPUT, Architecture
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
        self._stored = stored = {name: part for tensor in _tensors(folder) for name, part in _weights_in(tensor)}
        if architecture.tied_output and OUTPUT in stored:
            if EMBEDDING in stored and not torch.equal(self[OUTPUT], self[EMBEDDING]):
                raise InputError(f"{folder}: tie_word_embeddings is set, but {OUTPUT} differs from {EMBEDDING}")
            stored.setdefault(EMBEDDING, stored.pop(OUTPUT))
        expected = architecture.weight_shapes()
        for name in sorted(expected.keys() | stored.keys()):
            found = stored[name].shape if name in stored else "no such weight"
            wanted = expected.get(name, "no such weight")
            if found != wanted and not name.endswith("rotary_emb.inv_freq"):
                origin = f" (from {stored[name].key})" if name in stored and stored[name].key != name else ""
                raise InputError(
                    f"{folder}: for {name} the files have {found}{origin}, and config.json implies {wanted}"
                )

    def __getitem__(self, name: str) -> torch.Tensor:
        stored = self._stored[name]
        with safe_open(stored.path, "pt") as file:
            return file.get_slice(stored.key)[stored.index] if stored.index else file.get_tensor(stored.key)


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


def _weights_in(tensor: _Stored) -> Iterator[tuple[str, _Stored]]:
    # A model that was saved without its output layer has no prefix.
    name = f"model.{tensor.key}" if tensor.key.startswith(("embed_tokens.", "layers.", "norm.")) else tensor.key
    module, _, leaf = name.rpartition(".")
    # Fused experts are stacked, each with its gate's rows before those of its up projection.
    parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(leaf)
    if not parts or len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
        yield name, tensor
        return
    experts, rows, columns = tensor.shape[0], tensor.shape[1] // len(parts), tensor.shape[2]
    for expert in range(experts):
        for position, part in enumerate(parts):
            index = (expert, slice(position * rows, (position + 1) * rows))
            yield f"{module}.{expert}.{part}.weight", replace(tensor, shape=(rows, columns), index=index)
