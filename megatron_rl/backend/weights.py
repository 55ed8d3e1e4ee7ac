"""The one mapping between Hugging Face's weights and Megatron's. It serves load, hand-off and export."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from inference_server.model.architecture import EMBEDDING, FINAL_NORM, OUTPUT
from inference_server.model.weight_files import WeightFiles
from megatron_rl.backend.model import TreeGPT, stage_sizes


@dataclass(frozen=True)
class _Parameter:
    """Megatron's whole parameter is its sources, each cut into `groups` runs of rows, interleaved."""

    name: str  # on the stage that holds it
    stage: int
    sources: list[str]
    split: int | None = None  # the dimension that the tensor ranks divide
    groups: int = 1


@torch.no_grad()
def load_weights(model: TreeGPT, files: WeightFiles) -> None:
    ranks, rank = model.config.tensor_model_parallel_size, parallel_state.get_tensor_model_parallel_rank()
    local = dict(model.named_parameters())
    for parameter in _parameters(model, tied_copy=True):
        if parameter.stage == parallel_state.get_pipeline_model_parallel_rank():
            parts = [files[source].unflatten(0, (parameter.groups, -1)) for source in parameter.sources]
            whole, target = torch.cat(parts, dim=1).flatten(0, 1), local.pop(parameter.name)
            shard = whole if parameter.split is None else whole.chunk(ranks, parameter.split)[rank]
            target[: len(shard)] = shard
            target[len(shard) :] = 0  # the vocabulary's padding
    if local:
        raise RuntimeError(f"no Hugging Face weight maps to {sorted(local)}")


@torch.no_grad()
def gather_weights(model: TreeGPT) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole weights, one at a time, valid until the next update. Every rank must run this to its end."""
    shapes, local = model.shape.weight_shapes(), dict(model.named_parameters())
    stages = parallel_state.get_pipeline_model_parallel_group()
    for parameter in _parameters(model, tied_copy=False):
        rows = [shapes[source][0] for source in parameter.sources]
        if parameter.stage == stages.rank():
            whole = _join_shards(local[parameter.name].detach(), parameter.split)[: sum(rows)]
        else:
            whole = next(iter(local.values())).new_empty(sum(rows), *shapes[parameter.sources[0]][1:])
        if stages.size() > 1:
            dist.broadcast(whole, group=stages, group_src=parameter.stage)
        parts = whole.unflatten(0, (parameter.groups, -1)).split([count // parameter.groups for count in rows], dim=1)
        yield from zip(parameter.sources, (part.flatten(0, 1) for part in parts), strict=True)


def _join_shards(shard: torch.Tensor, split: int | None) -> torch.Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    if split is None or group.size() == 1:
        return shard
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard, group)
    return torch.cat(shards, split)


def _parameters(model: TreeGPT, tied_copy: bool) -> Iterator[_Parameter]:
    shape, ranks = model.shape, model.config.tensor_model_parallel_size
    last = model.config.pipeline_model_parallel_size - 1
    yield _Parameter("embedding.word_embeddings.weight", 0, [EMBEDDING], split=0)
    yield _Parameter("decoder.final_layernorm.weight", last, [FINAL_NORM])
    if not shape.tied_output or (last and tied_copy):
        yield _Parameter("output_layer.weight", last, [EMBEDDING if shape.tied_output else OUTPUT], split=0)

    layer: dict[str, tuple[list[str], int | None, int]] = {
        "input_layernorm.weight": (["input_layernorm.weight"], None, 1),
        "self_attention.linear_proj.weight": (["self_attn.o_proj.weight"], 1, 1),
        "pre_mlp_layernorm.weight": (["post_attention_layernorm.weight"], None, 1),
        "mlp.linear_fc1.weight": (["mlp.gate_proj.weight", "mlp.up_proj.weight"], 0, ranks),
        "mlp.linear_fc2.weight": (["mlp.down_proj.weight"], 1, 1),
    }
    for kind in ["weight", "bias"] if shape.qkv_bias else ["weight"]:
        layer[f"self_attention.linear_qkv.{kind}"] = ([f"self_attn.{x}_proj.{kind}" for x in "qkv"], 0, shape.kv_heads)
    for x in "qk" if shape.qk_norm else "":
        layer[f"self_attention.{x}_layernorm.weight"] = ([f"self_attn.{x}_norm.weight"], None, 1)
    places = [(stage, index) for stage, size in enumerate(stage_sizes(shape.layers, last + 1)) for index in range(size)]
    for number, (stage, index) in enumerate(places):
        for name, (sources, split, groups) in layer.items():
            full_sources = [f"model.layers.{number}.{source}" for source in sources]
            yield _Parameter(f"decoder.layers.{index}.{name}", stage, full_sources, split, groups)
