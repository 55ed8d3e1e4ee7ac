"""Writes weights as a folder that transformers opens."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from inference_server.hardware import choose_dtype
from inference_server.model.architecture import Architecture
from inference_server.model.files import find_files
from megatron_rl.backend.model import TreeGPT
from megatron_rl.backend.policy import load_checkpoint_weights
from megatron_rl.backend.weights import gather_weights
from megatron_rl.backend.world import megatron_world
from megatron_rl.config.schema import ParallelConfig
from megatron_rl.run.checkpoints import find_checkpoint, read_state
from megatron_rl.run.initial_model import describe_model

_SHARD_BYTES = 2**31
_COMPANIONS = ("generation_config.json", "*token*", "vocab.*", "merges.txt", "chat_template.*")


def export_model(
    weights: Iterable[tuple[str, torch.Tensor]], source: Path, description: dict[str, Any], target: Path
) -> None:
    """`source` supplies the tokenizer, and `description` becomes config.json. Holds one shard at a time."""
    draft, replaced = (target.with_name(f".{target.name}.{suffix}") for suffix in ("draft", "replaced"))
    for leftover in (draft, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    for path in {path for pattern in _COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, draft / path.name)

    shard_of: dict[str, int] = {}
    shard: dict[str, torch.Tensor] = {}
    number, total_size, dtype = 1, 0, torch.float32
    for name, weight in weights:
        if shard and sum(tensor.nbytes for tensor in shard.values()) + weight.nbytes > _SHARD_BYTES:
            save_file(shard, draft / str(number), {"format": "pt"})
            shard, number = {}, number + 1
        shard[name], shard_of[name] = weight.to("cpu", copy=True), number
        total_size, dtype = total_size + weight.nbytes, weight.dtype
    save_file(shard, draft / str(number), {"format": "pt"})
    names = {
        n: f"model-{n:05d}-of-{number:05d}.safetensors" if number > 1 else "model.safetensors"
        for n in shard_of.values()
    }
    for n, name in names.items():
        (draft / str(n)).rename(draft / name)
    if number > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": {name: names[n] for name, n in shard_of.items()}}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    config = dict(description)
    config |= dict.fromkeys({"dtype", "torch_dtype"} & config.keys() | {"dtype"}, str(dtype).removeprefix("torch."))
    (draft / "config.json").write_text(json.dumps(config, indent=2))
    if target.exists():
        target.rename(replaced)
    draft.rename(target)
    shutil.rmtree(replaced, ignore_errors=True)


def export_checkpoint(path: Path, target: Path) -> None:
    """On the CPU and in one process, whatever layout wrote the checkpoint."""
    if not (checkpoint := find_checkpoint(path)):
        raise ValueError(f"{path} is neither a checkpoint nor a run's folder with one")
    state, cpu = read_state(checkpoint), torch.device("cpu")
    description = describe_model(state.config["model"], state.config["architecture"])
    with megatron_world(ParallelConfig(), cpu):
        model = TreeGPT(
            Architecture.from_config(description), ParallelConfig(), choose_dtype(state.precision, cpu), recompute=False
        )
        load_checkpoint_weights(model, checkpoint)
        export_model(gather_weights(model), find_files(state.config["model"]), description, target.absolute())
