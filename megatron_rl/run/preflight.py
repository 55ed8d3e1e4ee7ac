"""What can be checked without loading a weight."""

import os

from inference_server.model.architecture import Architecture
from inference_server.model.files import resolve_model
from inference_server.service import check_server_config
from megatron_rl.config import Config
from rollout.plugins import load_object


def check_config(config: Config) -> None:
    """All of `--check`. A run makes the same checks, but has its rollout worker load the tasks."""
    from rollout.collector import Collector

    Collector(config.environments, config.rollout, config.eval, config.seed)
    check_model(config)


def check_model(config: Config) -> None:
    check_server_config(config.inference)
    shape, parallel = Architecture.read(resolve_model(config.model, weights=False)), config.parallel
    if (config.inference.max_context or 0) > shape.max_context:
        raise ValueError(f"inference.max_context is above the model's {shape.max_context}")
    world = int(os.environ.get("WORLD_SIZE", parallel.world_size))
    tensor_sizes = [n for n in range(1, shape.kv_heads + 1) if shape.kv_heads % n == shape.ffn_size % n == 0]
    if parallel.tensor not in tensor_sizes or parallel.pipeline > shape.layers or parallel.world_size != world:
        layouts = [
            f"{tensor} x {pipeline} x {world // (tensor * pipeline)}"
            for tensor in tensor_sizes
            for pipeline in range(1, shape.layers + 1)
            if world % (tensor * pipeline) == 0
        ]
        raise ValueError(
            f"parallel: tensor x pipeline x data = {parallel.tensor} x {parallel.pipeline} x {parallel.data} does not "
            f"fit {world} ranks and a model with {shape.kv_heads} key-value heads and {shape.layers} layers; "
            f"these do: {', '.join(layouts)}"
        )
    for reference in (config.grpo.custom_advantage, config.grpo.custom_loss):
        if reference and not callable(load_object(reference)):
            raise ValueError(f"{reference} is not a function")
