"""The model that a run starts from: a Hugging Face one as it is, or one built from `architecture` and `load`."""

import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inference_server.model.architecture import Architecture
from inference_server.model.files import find_files, resolve_model
from megatron_rl.config import Config

if TYPE_CHECKING:
    import torch


def describe_model(model: str, architecture: dict[str, Any] | None = None) -> dict[str, Any]:
    """What its config.json holds, or will hold."""
    if architecture is None:
        return json.loads((resolve_model(model, weights=False) / "config.json").read_text(encoding="utf-8-sig"))
    if "vocab_size" in architecture:
        return architecture
    return architecture | {"vocab_size": _token_count(model)}


def model_shape(config: Config) -> Architecture:
    if config.architecture is None:
        return Architecture.read(resolve_model(config.model, weights=False))
    try:
        return Architecture.from_config(describe_model(config.model, config.architecture))
    except ValueError as error:
        raise ValueError(f"architecture: {error}") from error


def initial_model(config: Config) -> Path:
    """A Hugging Face folder. One that has to be built is kept with the run, by whichever rank comes first."""
    if config.architecture is None and config.load is None:
        return resolve_model(config.model)
    from megatron_rl.backend.torch_dist import read_weights
    from megatron_rl.run.export import export_model

    folder = config.output_dir.expanduser().absolute() / "initial_model"
    origin, wanted = folder / "origin.json", config.model_dump_json(include={"model", "architecture", "load", "seed"})
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(".initial_model.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not origin.exists() or origin.read_text() != wanted:
            needed = _token_count(config.model)
            stated = describe_model(config.model) if config.architecture is None else config.architecture
            shape = Architecture.from_config(description := {"vocab_size": needed} | stated)
            if needed > shape.vocab_size:
                raise ValueError(f"architecture: vocab_size is {shape.vocab_size}, and the tokenizer has {needed} ids")
            spread = description.get("initializer_range", 0.02)
            weights = read_weights(config.load, shape) if config.load else _random_weights(shape, spread, config.seed)
            export_model(weights, find_files(config.model), description, folder)
            origin.write_text(wanted)
    return folder


def _token_count(model: str) -> int:
    from inference_server.chat.tokenizer import load_tokenizer

    try:
        return len(load_tokenizer(find_files(model)))
    except (OSError, ValueError) as error:
        raise ValueError(f"model: {model} has no tokenizer that loads: {error}") from error


def _random_weights(shape: Architecture, spread: float, seed: int) -> Iterator[tuple[str, "torch.Tensor"]]:
    """As Megatron initialises them: what feeds the residual stream shrinks with depth."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, size in shape.weight_shapes().items():
        if len(size) == 1:
            yield name, torch.zeros(size) if name.endswith("bias") else torch.ones(size)
        else:
            depth = 2 * shape.layers if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
            yield name, torch.randn(size, generator=generator) * spread / depth**0.5
