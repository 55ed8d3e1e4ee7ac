"""The one mapping between Hugging Face's weights and Megatron's. It serves load, hand-off and export."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_rl.trainer.backend.model import TreeGPT, stage_sizes
from rl_base.models.architecture import EMBEDDING, FINAL_NORM, OUTPUT, Architecture
from rl_base.models.weight_files import WeightFiles


@dataclass(frozen=True)
class _Parameter:
    """Megatron's whole parameter is its sources, each cut into `groups` runs of rows, interleaved."""

    name: str  # on the stage that holds it
    stage: int
    sources: list[str]
    split: int | None = None  # the dimension that the tensor ranks divide
    groups: int = 1
    expert_rank: int | None = None  # that holds it, where only one does

    @property
    def is_here(self) -> bool:
        here = (None, parallel_state.get_expert_model_parallel_rank())
        return self.stage == parallel_state.get_pipeline_model_parallel_rank() and self.expert_rank in here

    def separate(self, whole: torch.Tensor, rows: list[int]) -> Iterator[tuple[str, torch.Tensor]]:
        parts = whole.unflatten(0, (self.groups, -1)).split([count // self.groups for count in rows], dim=1)
        return zip(self.sources, (part.flatten(0, 1) for part in parts), strict=True)


@torch.no_grad()
def load_weights(model: TreeGPT, files: WeightFiles) -> None:
    ranks, rank = model.config.tensor_model_parallel_size, parallel_state.get_tensor_model_parallel_rank()
    local = dict(model.named_parameters())
    for parameter in _parameters(model, tied_copy=True):
        if parameter.is_here:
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
    experts = parallel_state.get_expert_model_parallel_group()
    for parameter in _parameters(model, tied_copy=False):
        rows = [shapes[source][0] for source in parameter.sources]
        if parameter.is_here:
            whole = _join_shards(local[parameter.name].detach(), parameter.split)[: sum(rows)]
        else:
            whole = next(iter(local.values())).new_empty(sum(rows), *shapes[parameter.sources[0]][1:])
        if experts.size() > 1 and parameter.expert_rank is not None and parameter.stage == stages.rank():
            dist.broadcast(whole, group=experts, group_src=parameter.expert_rank)
        if stages.size() > 1:
            dist.broadcast(whole, group=stages, group_src=parameter.stage)
        yield from parameter.separate(whole, rows)


def _join_shards(shard: torch.Tensor, split: int | None) -> torch.Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    if split is None or group.size() == 1:
        return shard
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard, group)
    return torch.cat(shards, split)


def _parameters(model: TreeGPT, tied_copy: bool) -> Iterator[_Parameter]:
    config = model.config
    layout = (config.tensor_model_parallel_size, config.pipeline_model_parallel_size, config.expert_model_parallel_size)
    return parameter_table(model.shape, *layout, tied_copy)


def parameter_table(
    shape: Architecture, ranks: int = 1, stages: int = 1, expert_ranks: int = 1, tied_copy: bool = False
) -> Iterator[_Parameter]:
    last = stages - 1
    yield _Parameter("embedding.word_embeddings.weight", 0, [EMBEDDING], split=0)
    yield _Parameter("decoder.final_layernorm.weight", last, [FINAL_NORM])
    if not shape.tied_output or (last and tied_copy):
        yield _Parameter("output_layer.weight", last, [EMBEDDING if shape.tied_output else OUTPUT], split=0)

    layer = [
        _Parameter("input_layernorm.weight", 0, ["input_layernorm.weight"]),
        _Parameter("self_attention.linear_proj.weight", 0, ["self_attn.o_proj.weight"], split=1),
        _Parameter("pre_mlp_layernorm.weight", 0, ["post_attention_layernorm.weight"]),
    ]
    for kind in ["weight", "bias"] if shape.qkv_bias else ["weight"]:
        sources = [f"self_attn.{x}_proj.{kind}" for x in "qkv"]
        layer.append(_Parameter(f"self_attention.linear_qkv.{kind}", 0, sources, split=0, groups=shape.kv_heads))
    for x in "qk" if shape.qk_norm else "":
        layer.append(_Parameter(f"self_attention.{x}_layernorm.weight", 0, [f"self_attn.{x}_norm.weight"]))
    mlps: list[tuple[str, str, int | None]] = [] if shape.experts else [("mlp", "mlp", None)]
    for expert in range(shape.experts):
        holder, local = divmod(expert, shape.experts // expert_ranks)
        mlps.append((f"mlp.experts.local_experts.{local}", f"mlp.experts.{expert}", holder))
    for ours, theirs, owner in mlps:
        sources = [f"{theirs}.gate_proj.weight", f"{theirs}.up_proj.weight"]
        layer.append(_Parameter(f"{ours}.linear_fc1.weight", 0, sources, 0, ranks, owner))
        layer.append(_Parameter(f"{ours}.linear_fc2.weight", 0, [f"{theirs}.down_proj.weight"], 1, 1, owner))
    if shape.experts:
        layer.append(_Parameter("mlp.router.weight", 0, ["mlp.gate.weight"]))

    places = [(stage, index) for stage, size in enumerate(stage_sizes(shape.layers, stages)) for index in range(size)]
    for number, (stage, index) in enumerate(places):
        for parameter in layer:
            sources = [f"model.layers.{number}.{source}" for source in parameter.sources]
            yield replace(parameter, name=f"decoder.layers.{index}.{parameter.name}", stage=stage, sources=sources)
