"""Writes weights as a folder that transformers opens."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from inference_server.config import InferenceConfig
from megatron_rl.config.schema import ParallelConfig
from megatron_rl.store.checkpoints import RunState, find_checkpoint, read_state
from megatron_rl.store.initial_model import describe_model
from megatron_rl.store.model_files import Files, copied_files, files_as_trained, to_json
from megatron_rl.store.records import writing
from megatron_rl.trainer.backend.checkpointing import load_checkpoint_weights
from megatron_rl.trainer.backend.model import TreeGPT
from megatron_rl.trainer.backend.weights import gather_weights
from megatron_rl.trainer.backend.world import megatron_world
from rl_base.devices.hardware import choose_dtype
from rl_base.models.architecture import Architecture
from rl_base.models.files import find_files
from rl_base.runtime.errors import InputError

_SHARD_BYTES = 2**31
_ORIGIN = "megatron_rl.json"

Weights = Iterable[tuple[str, torch.Tensor]]


def export_model(weights: Weights, source: Path, description: dict[str, Any], target: Path) -> None:
    """`source` supplies the tokenizer, and `description` becomes config.json."""
    _write_model(weights, copied_files(source, description), target)


def export_step(weights: Weights, files: Files, run_id: str, step: int, target: Path) -> None:
    _write_model(weights, files | {_ORIGIN: to_json({"format": 1, "run_id": run_id, "step": step})}, target)


def exported_step(folder: Path) -> int | None:
    """None where the folder does not say."""
    try:
        return json.loads((folder / _ORIGIN).read_bytes())["step"]
    except (OSError, ValueError, KeyError):
        return None


def export_checkpoint(path: Path, target: Path) -> None:
    """On the CPU and in one process, whatever layout wrote the checkpoint."""
    if not (checkpoint := find_checkpoint(path)):
        raise InputError(f"{path} is neither a checkpoint nor a run's folder with one")
    state, cpu = read_state(checkpoint), torch.device("cpu")
    files = _files_of(state)
    shape = Architecture.from_config(json.loads(files["config.json"]))
    with megatron_world(ParallelConfig(), cpu):
        model = TreeGPT(shape, ParallelConfig(), choose_dtype(state.precision, cpu), recompute=False)
        load_checkpoint_weights(model, checkpoint)
        export_step(gather_weights(model), files, state.run_id, state.step, target.absolute())


def _files_of(state: RunState) -> Files:
    model, architecture, revision = state.config["model"], state.config["architecture"], state.config.get("revision")
    source, settings = find_files(model, revision=revision), state.config["inference"]
    inference = {key: settings[key] for key in ("tokenizer", "trust_remote_code", "chat_template")}
    with tempfile.TemporaryDirectory() as scratch:
        description = describe_model(model, architecture, revision)
        if architecture is not None:  # as the run's initial_model/ was
            _write_files(copied_files(source, description), source := Path(scratch) / "model")
        if state.chat_template is not None:
            inference["chat_template"] = Path(scratch) / "template.jinja"
            inference["chat_template"].write_text(state.chat_template, encoding="utf-8")
        return files_as_trained(source, InferenceConfig(**inference))


def _write_model(weights: Weights, files: Files, target: Path) -> None:
    """What `target` held stays until the new model is whole."""
    draft, replaced = (target.with_name(f".{target.name}.{suffix}") for suffix in ("draft", "replaced"))
    for leftover in (draft, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        with writing(target):
            draft.mkdir(parents=True)
            dtype, config = _write_weights(weights, draft), json.loads(files["config.json"])
            names = {"dtype", "torch_dtype"} & config.keys() | {"dtype"}
            config |= dict.fromkeys(sorted(names), str(dtype).removeprefix("torch."))
            _write_files(files | {"config.json": to_json(config)}, draft)
            if target.exists():
                target.rename(replaced)
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def _write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _write_weights(weights: Weights, draft: Path) -> torch.dtype:
    """Holds one shard at a time."""
    shard_of: dict[str, int] = {}
    shard: dict[str, torch.Tensor] = {}
    number, total_size, dtype = 1, 0, torch.float32
    for name, weight in weights:
        if shard and sum(tensor.nbytes for tensor in shard.values()) + weight.nbytes > _SHARD_BYTES:
            _write_shard(shard, draft / str(number))
            shard, number = {}, number + 1
        shard[name], shard_of[name] = weight.to("cpu", copy=True), number
        total_size, dtype = total_size + weight.nbytes, weight.dtype
    _write_shard(shard, draft / str(number))
    names = {
        n: f"model-{n:05d}-of-{number:05d}.safetensors" if number > 1 else "model.safetensors"
        for n in shard_of.values()
    }
    for n, name in names.items():
        (draft / str(n)).rename(draft / name)
    if number > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": {name: names[n] for name, n in shard_of.items()}}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return dtype


def _write_shard(shard: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(shard, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
