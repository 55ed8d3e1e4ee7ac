"""Estimates a run's peak memory from its config and the model's shape."""

from dataclasses import dataclass

from inference_server.hardware import choose_device, choose_dtype, free_memory
from inference_server.model.architecture import Architecture
from megatron_rl.config import Config
from megatron_rl.micro_batches import KEPT_LOGIT_BYTES
from megatron_rl.run.hosts import engines_per_host, host_count, ranks_per_host

_GIB = 2**30
_ASSUMED_PROMPT_TOKENS = 128
_PLANNED_GPU_GIB = 78.0  # for `device: cuda` on a machine without a GPU: what one of 80 GB offers
# Python and its libraries, measured on CPU. On a GPU an allowance for CUDA's contexts and NCCL's buffers.
_OVERHEAD_GIB = {"trainer": 0.45, "engine": 0.2, "others": 0.45, "cuda": 4.0}


@dataclass(frozen=True)
class MemoryEstimate:
    parts: dict[str, float]  # in GiB, for the fullest rank and one engine process
    peak: float
    place: str
    capacity: float

    def lines(self) -> list[str]:
        rows = self.parts | {f"peak on {self.place}": self.peak}
        return ["Estimated memory in GiB", *(f"  {name:<28}{size:8.2f}" for name, size in rows.items())]

    @property
    def warning(self) -> str | None:
        if self.peak <= self.capacity:
            return None
        return (
            f"this run needs about {self.peak:.1f} GiB on {self.place}, which has {self.capacity:.1f}: spread it with "
            "`parallel`, lower trainer.micro_batch_tokens, or set trainer.recompute"
        )


def estimate_memory(config: Config, shape: Architecture) -> MemoryEstimate:
    here = choose_device("cpu" if config.device == "cpu" else "auto")
    on_gpu = config.device == "cuda" or here.type == "cuda"
    planned = on_gpu and here.type != "cuda"
    itemsize = 2 if planned and config.precision == "auto" else choose_dtype(config.precision, here).itemsize
    rollout, inference = config.rollout, config.inference
    reply = min(rollout.max_tokens, inference.max_context or shape.max_context)
    step_tokens = rollout.prompts_per_step * (_ASSUMED_PROMPT_TOKENS + rollout.group_size * reply)
    budget = config.trainer.token_budget("cuda" if on_gpu else "cpu")

    parts = _trainer_state(config, shape, itemsize)
    batch_tokens = min(max(budget, _ASSUMED_PROMPT_TOKENS + reply), step_tokens)
    parts["activations per rank"] = _activations(config, shape, batch_tokens, itemsize)
    embeddings = shape.vocab_size * shape.hidden_size * (1 if shape.tied_output else 2)
    parts["engine weights"] = ((shape.parameters - embeddings) / inference.tensor + embeddings) * itemsize
    parts = {name: size / _GIB for name, size in parts.items()}

    capacity = _PLANNED_GPU_GIB if planned else free_memory(here) / _GIB
    engines = engines_per_host(config, on_gpu)
    token_gib = shape.kv_values_per_token * itemsize / inference.tensor / _GIB
    needed = step_tokens * (1 + rollout.lag) / (engines * host_count(config)) * token_gib
    if inference.num_blocks:
        allowed = inference.num_blocks * inference.block_size * token_gib
    else:
        allowed = (inference.memory_share or 0.25) * max(capacity - parts["engine weights"] * on_gpu, 0)
    parts["KV cache"] = allowed if on_gpu else min(needed, allowed)  # a CPU's pages are mapped as they are used

    weights, gradients, optimizer, activations, engine, cache = parts.values()
    # At lag 0 the cache is given back for the update. A CPU's trainer keeps the pages of its activations.
    passing = activations + cache if rollout.lag else max(activations, cache)
    if on_gpu:
        beside = not inference.devices
        peak = weights + gradients + optimizer + _OVERHEAD_GIB["cuda"] + (engine + passing if beside else activations)
        return MemoryEstimate(parts, max(peak, engine + cache), "each GPU", capacity)
    trainers = ranks_per_host(config) * (weights + gradients + optimizer + activations + _OVERHEAD_GIB["trainer"])
    servers = engines * inference.tensor * (engine + cache + _OVERHEAD_GIB["engine"]) + _OVERHEAD_GIB["others"]
    return MemoryEstimate(parts, trainers + servers, "this machine", capacity)


def _trainer_state(config: Config, shape: Architecture, itemsize: int) -> dict[str, float]:
    parallel, embedding = config.parallel, shape.vocab_size * shape.hidden_size
    embeddings = embedding * (1 if shape.tied_output else 2)
    experts = 3 * shape.layers * shape.experts * shape.ffn_size * shape.hidden_size
    stage = -(-shape.layers // parallel.pipeline) / shape.layers
    shared = (shape.parameters - embeddings - experts) * stage + (embedding if parallel.pipeline > 1 else embeddings)
    held = (shared + experts * stage / parallel.expert) / parallel.tensor
    optimized = (shared + experts * stage) / parallel.tensor / parallel.data
    return {
        "weights per rank": held * itemsize * (2 if config.grpo.kl_beta else 1),
        "gradients per rank": held * 4,
        "optimizer per rank": optimized * (12 if itemsize == 2 else 8),  # two moments, and under bf16 a master copy
    }


def _activations(config: Config, shape: Architecture, tokens: int, itemsize: int) -> float:
    """The first pipeline stage holds as many micro-batches as there are stages, so stages save nothing here."""
    tensor, hidden = config.parallel.tensor, shape.hidden_size
    heads = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    mlp = shape.active_experts * (4 * shape.ffn_size + 2 * hidden) if shape.experts else 2 * shape.ffn_size
    residuals = 2 * hidden / (tensor if config.parallel.sequence or shape.experts else 1)
    layer = residuals + (heads + mlp) / tensor
    layers = shape.layers * residuals / 2 + layer if config.trainer.recompute else shape.layers * layer
    logits = min(tokens * shape.vocab_size / tensor * itemsize, 2 * KEPT_LOGIT_BYTES)
    return (tokens * layers + shape.vocab_size * hidden / tensor) * itemsize + logits
