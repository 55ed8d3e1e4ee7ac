"""Reads a model out of any Megatron torch_dist checkpoint, one weight at a time and with no process group."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, LoadPlan
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megatron_rl.config.upstream.stored import refuse_other_models
from megatron_rl.trainer.backend.plain_pickle import load_plain_values
from megatron_rl.trainer.backend.weights import parameter_table
from rl_base.models.architecture import Architecture
from rl_base.runtime.errors import InputError

_COMMON_STATE = "common_state/shard_0_1"

# Checkpoints name a norm after the linear layer that Transformer Engine fuses it into.
_STORED_NAMES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


def read_weights(path: Path, shape: Architecture) -> Iterator[tuple[str, torch.Tensor]]:
    """Under their Hugging Face names. Raises InputError unless the checkpoint holds this model and no more."""
    checked_arguments(path)
    reader = FileSystemReader(iteration_folder(path))
    with _reading(path):
        metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, is_coordinator=True)
    stored = {key: it for key, it in metadata.state_dict_metadata.items() if isinstance(it, TensorStorageMetadata)}
    unread = {key for key in stored if key.startswith(("embedding.", "decoder.", "output_layer."))}
    shapes = shape.weight_shapes()
    for parameter in parameter_table(shape):
        rows = [shapes[source][0] for source in parameter.sources]
        size = (sum(rows), *shapes[parameter.sources[0]][1:])
        if not (places := [place for place in _places(parameter.name, shape) if place[0] in stored]):
            raise InputError(f"load: {path} has no {parameter.name}")
        key, index, counts = places[0]
        found = tuple(stored[key].size)
        padded = not key.startswith("decoder.") and found[0] > size[0] and found[1:] == size[1:]
        if found != counts + size and not padded:
            raise InputError(f"load: {key} in {path} is {found}, and the model needs {counts + size}")
        whole = torch.empty((1,) * len(index) + size, dtype=stored[key].properties.dtype)
        chunk = ChunkStorageMetadata(torch.Size(index + (0,) * len(size)), whole.shape)
        with _reading(path):
            reader.read_data(LoadPlan(create_read_items_for_chunk_list(key, stored[key], [chunk])), _Into(whole)).wait()
        unread.discard(key)
        yield from parameter.separate(whole.view(size), rows)
    if unread:
        raise InputError(f"load: {path} has weights that this architecture lacks: {', '.join(sorted(unread)[:3])}")


def stored_arguments(path: Path) -> dict[str, Any]:
    """The flags that Megatron-LM was run with, where it saved them."""
    folder = iteration_folder(path)
    with _reading(path):
        arguments = _common_state(folder).get("args")
        return vars(arguments) if arguments else {}


def checked_arguments(path: Path) -> dict[str, Any]:
    """Raises InputError if they describe a model that is not implemented, as its weights alone may not show."""
    refuse_other_models(stored := stored_arguments(path), path)
    return stored


def _common_state(folder: Path) -> dict[str, Any]:
    """What is not sharded. Earlier releases of Megatron give it a file, and later ones store it among the shards."""
    if (file := folder / "common.pt").exists():
        return load_plain_values(io.BytesIO(file.read_bytes()))
    reader = FileSystemReader(folder)
    metadata = reader.read_metadata()
    if _COMMON_STATE not in metadata.state_dict_metadata:
        return {}
    reader.set_up_storage_reader(metadata, is_coordinator=True)
    plan = create_default_local_load_plan({_COMMON_STATE: io.BytesIO()}, metadata)
    reader.read_data(plan, planner := _PlainValues()).wait()
    return planner.loaded[0]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"load: {path} is damaged or incomplete: {error!r}") from error


class _Into(DefaultLoadPlanner):
    def __init__(self, target: torch.Tensor) -> None:
        super().__init__()
        self._target = target

    def lookup_tensor(self, index: Any) -> torch.Tensor:
        return self._target


class _PlainValues(DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.loaded = load_plain_values(value)


def iteration_folder(path: Path) -> Path:
    if (tracker := path / "latest_checkpointed_iteration.txt").exists():
        newest = tracker.read_text().strip()
        path = path / (f"iter_{int(newest):07d}" if newest.isdecimal() else newest)
    if not (path / ".metadata").is_file() or not (path / "metadata.json").is_file():
        raise InputError(f"load: {path} is no torch_dist checkpoint: it needs a .metadata and a metadata.json")
    return path


def _places(name: str, shape: Architecture) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """The keys it may be under, with its index in that stack and the stack's size."""
    if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
        yield name, (), ()
        return
    layer, rest = int(match[1]), match[2]
    expert: tuple[int, ...] = ()
    if of_expert := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(.*)", rest):
        rest, expert = f"mlp.experts.experts.{of_expert[2]}", (int(of_expert[1]),)
    experts = (shape.experts,) * len(expert)
    for spelling in (rest, _STORED_NAMES.get(rest, rest)):
        yield f"decoder.layers.{spelling}", (layer, *expert), (shape.layers, *experts)
        yield f"decoder.layers.{layer}.{spelling}", expert, experts
