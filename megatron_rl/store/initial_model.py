"""The model that a run starts from: a Hugging Face one as it is, or one built from `architecture` and `load`."""

import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_rl.config import Config
from megatron_rl.store.records import write_whole
from rl_base.models.architecture import Architecture
from rl_base.models.files import find_files, resolve_model
from rl_base.runtime.errors import InputError

if TYPE_CHECKING:
    import torch


def describe_model(
    model: str, architecture: dict[str, Any] | None = None, revision: str | None = None
) -> dict[str, Any]:
    """What its config.json holds, or will hold."""
    if architecture is None:
        return json.loads((resolve_model(model, weights=False, revision=revision) / "config.json").read_bytes())
    if "vocab_size" in architecture:
        return architecture
    return architecture | {"vocab_size": len(_tokenizer(model, revision))}


def model_shape(config: Config) -> Architecture:
    if config.architecture is None:
        return Architecture.read(resolve_model(config.model, weights=False, revision=config.revision))
    try:
        shape = Architecture.from_config(describe_model(config.model, config.architecture, config.revision))
    except ValueError as error:
        raise InputError(f"architecture: {error}") from error
    # transformers has defaults for these too, but they are those of some model with billions of weights.
    sizes = ["hidden_size", "num_hidden_layers", "num_attention_heads"]
    sizes += ["moe_intermediate_size" if shape.experts else "intermediate_size"]
    sizes += ["num_experts"] if shape.experts and not config.architecture.get("num_local_experts") else []
    if missing := [name for name in sizes if config.architecture.get(name) is None]:
        raise InputError(f"architecture: {missing[0]!r} is missing")
    return shape


def initial_model(config: Config) -> Path:
    """A Hugging Face folder. One that has to be built is kept with the run, by whichever rank comes first."""
    if config.architecture is None and config.load is None:
        return resolve_model(config.model, revision=config.revision)
    from megatron_rl.store.export import export_model
    from megatron_rl.trainer.backend.torch_dist import read_weights

    folder = config.output_dir.expanduser().absolute() / "initial_model"
    origin = folder / "origin.json"
    wanted = config.model_dump(mode="json", include={"model", "revision", "architecture", "load", "seed"})
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(".initial_model.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_built_from(origin, wanted):
            needed = len(_tokenizer(config.model, config.revision))
            stated = (
                describe_model(config.model, None, config.revision)
                if config.architecture is None
                else config.architecture
            )
            shape = Architecture.from_config(description := {"vocab_size": needed} | stated)
            if needed > shape.vocab_size:
                raise InputError(f"architecture: vocab_size is {shape.vocab_size}, and the tokenizer has {needed} ids")
            spread = description.get("initializer_range", 0.02)
            weights = read_weights(config.load, shape) if config.load else _random_weights(shape, spread, config.seed)
            export_model(weights, find_files(config.model, revision=config.revision), description, folder)
            write_whole(origin, json.dumps(wanted))
    return folder


def _is_built_from(origin: Path, wanted: dict[str, Any]) -> bool:
    """Another version may have recorded fewer keys."""
    try:
        return all(wanted.get(key) == value for key, value in json.loads(origin.read_text()).items())
    except (OSError, ValueError):
        return False


def _tokenizer(model: str, revision: str | None) -> Any:
    from inference_server.chat.tokenizer import load_tokenizer

    try:
        return load_tokenizer(find_files(model, revision=revision))
    except (OSError, ValueError) as error:
        raise InputError(f"model: {model} has no tokenizer that loads: {error}") from error


def _random_weights(shape: Architecture, spread: float, seed: int) -> Iterator[tuple[str, "torch.Tensor"]]:
    """As Megatron initialises them: what feeds the residual stream shrinks with depth."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    # A seed's weights depend on the order of the draws, in which queries, keys and values end each layer.
    ordered = sorted(shape.weights, key=lambda it: (-1 if it.layer is None else it.layer, it.fused_into == "qkv"))
    shapes = shape.weight_shapes()
    for weight in ordered:
        if weight.first_row:  # its tensor was drawn whole
            continue
        size = shapes[weight.name]
        if weight.kind in ("norm", "bias"):
            yield weight.name, torch.ones(size) if weight.kind == "norm" else torch.zeros(size)
        else:
            depth = 2 * shape.layers if weight.split == 1 else 1  # the ranks' products are summed into the stream
            yield weight.name, torch.randn(size, generator=generator) * spread / depth**0.5
