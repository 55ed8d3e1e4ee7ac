"""Works out our settings from Megatron RL's flags, and accounts for each flag."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_rl.config.upstream.environments import find_list, translate_agents
from megatron_rl.config.upstream.flags import FLAGS
from megatron_rl.config.upstream.reading import Flags, stored_model_flags

_MOST_REFILLS = 64
_SIZES = ("num-layers", "hidden-size", "ffn-hidden-size", "num-attention-heads", "max-position-embeddings")


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    sources: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # for the environment of the run's processes
    honoured: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def translate(flags: Flags, overridden: set[str], checking: bool) -> Translation:
    """`overridden` are the keys of the overrides. Flags for a section that is replaced whole need not hold."""
    if "model" in overridden:  # it brings its own weights, and its own shape unless that is being adjusted too
        typed = {FLAGS[name].sets for name, source in flags.sources.items() if source.startswith("command line")}
        adjusted = any(key.startswith("architecture.") for key in overridden | typed)
        overridden = overridden | {"load"} | (set() if adjusted else {"architecture"})
    result = Translation(variables=flags.variables)
    load = None if "load" in overridden else _checkpoint(flags)
    if load and flags["use-checkpoint-args"] and Path(load).is_dir():
        for flag, value in stored_model_flags(Path(load)):
            flags.set(flag, value, f"the arguments in {load}")
    if "${" in (flags["tensorboard-dir"] or ""):
        result.warnings.append(f"--tensorboard-dir is left out, as {flags.given.pop('tensorboard-dir')} is not set")

    settings = result.settings
    settings |= {rule.sets: flags[name] for name, rule in FLAGS.items() if rule.sets and flags[name] is not None}
    settings |= _batching(flags) | _sampling(flags) | _loss(flags)
    settings |= _schedule(flags, updates_per_step=flags["grpo-iterations"] * settings["grpo.mini_batches"])
    settings |= {"precision": "bf16" if flags["bf16"] else "fp32", "load": load}
    settings.setdefault("inference.tensor", flags["tensor-model-parallel-size"])
    if flags["recompute-granularity"]:
        settings["trainer.recompute"] = True
    if "architecture" in overridden:
        result.settings = settings = {key: it for key, it in settings.items() if not key.startswith("architecture")}
    else:
        settings |= _architecture(flags)
    if "model" not in overridden:
        if not flags["tokenizer-model"]:
            raise flags.refusal("tokenizer-model", "is required, unless model=NAME names a Hugging Face model")
        settings["model"] = flags.path(flags["tokenizer-model"])

    if "environments" not in overridden:
        if not flags["langrl-env-config"]:
            raise flags.refusal("langrl-env-config", "is required")
        held_out = flags["rl-prompts-per-eval"] if 0 < settings["eval.every"] <= settings["steps"] else None
        if (agents := find_list(flags)).exists() or not checking:
            settings["environments"] = translate_agents(agents, flags, held_out)
        else:
            result.warnings.append(f"there is no file {agents}; generated Countdown tasks stand in for this check")
            settings["environments"] = [{"type": "countdown"}]
    if checking:
        result.warnings += [f"${{{name}}} is not set" for name in sorted(flags.unset_variables)]
    _account(flags, result, overridden)
    return result


def _account(flags: Flags, result: Translation, overridden: set[str]) -> None:
    idle = {"it is for Megatron-LM's test harness": flags.harness_keys} if flags.harness_keys else {}
    for name, value in flags.given.items():
        rule = FLAGS[name]
        keys = rule.sets or rule.feeds
        top_key = keys.replace(",", ".").partition(".")[0]
        if top_key in overridden:
            idle.setdefault("an override replaces it", []).append(f"--{name}")
        elif rule.idle:
            idle.setdefault(rule.idle, []).append(f"--{name}")
        else:
            result.honoured.append(f"--{name}{'' if value is True else f' {value}'} -> {keys or 'as always here'}")
            result.sources |= dict.fromkeys(keys.split(", "), flags.sources[name])
    result.without_effect = [f"{', '.join(names)}: {reason}" for reason, names in idle.items()]


def _checkpoint(flags: Flags) -> str | None:
    """`--load` of the folder that `--save` names is a resume, which a run here does by itself."""
    if not flags["load"] or flags["load"] == flags["save"]:
        return flags["pretrained-checkpoint"] and flags.path(flags["pretrained-checkpoint"])
    if not flags["finetune"] and not flags["no-load-optim"]:
        raise flags.refusal("load", "only weights are read from Megatron-LM's checkpoints: add --finetune")
    return flags.path(flags["load"])


def _architecture(flags: Flags) -> dict[str, Any]:
    rope = "use-rotary-position-embeddings" if flags["use-rotary-position-embeddings"] else "position-embedding-type"
    for name in (*_SIZES, "swiglu", "disable-bias-linear", "normalization", rope):
        if not flags[name]:
            raise flags.refusal(name, "is required, since only Llama-style and Qwen-style models are implemented")
    kinds = {(): "llama", ("add-qkv-bias",): "qwen2", ("qk-layernorm",): "qwen3"}
    kinds["qk-layernorm", "num-experts"] = "qwen3_moe"
    traits = tuple(name for name in ("add-qkv-bias", "qk-layernorm", "num-experts") if flags[name])
    if traits not in kinds:
        raise flags.refusal(traits[-1], f"no implemented architecture has exactly {' and '.join(traits)}")
    heads = flags["num-attention-heads"]
    shape = {
        "model_type": kinds[traits],
        "num_key_value_heads": flags["num-query-groups"] if flags["group-query-attention"] else heads,
        "head_dim": flags["kv-channels"] or flags["hidden-size"] // heads,
        "tie_word_embeddings": not flags["untie-embeddings-and-output-weights"],
    }
    if flags["num-experts"]:
        shape["moe_intermediate_size"] = flags["moe-ffn-hidden-size"] or flags["ffn-hidden-size"]
        shape |= {
            "num_experts_per_tok": flags["moe-router-topk"],
            "norm_topk_prob": not flags["moe-router-pre-softmax"],
        }
    if flags["use-rope-scaling"]:
        fixed = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        shape["rope_scaling"] = {"rope_type": "llama3", "factor": flags["rope-scaling-factor"], **fixed}
    return {f"architecture.{key}": value for key, value in shape.items()}


def _batching(flags: Flags) -> dict[str, Any]:
    for name in ("grpo-prompts-per-step", "grpo-group-size", "grpo-iterations"):
        if flags[name] < 1:
            raise flags.refusal(name, "must be 1 or more")
    samples = flags["grpo-prompts-per-step"] * flags["grpo-group-size"]
    batch = flags["global-batch-size"] or samples
    if samples % batch or batch % flags["grpo-group-size"]:
        raise flags.refusal("global-batch-size", f"must hold whole groups, and divide a step's {samples} samples")
    lag, name = flags["rl-generation-lag"], "rl-generation-lag"
    if flags["rl-max-inflight-requests"] and lag is None:
        lag, name = flags["rl-max-inflight-requests"] / samples - 1, "rl-max-inflight-requests"
    elif flags["rl-max-inflight-requests"]:
        raise flags.refusal(name, "and --rl-max-inflight-requests exclude each other")
    if lag is None and flags["rl-partial-rollouts"]:
        raise flags.refusal(
            name, "is required with --rl-partial-rollouts: Megatron's default follows its engine's size"
        )
    if (lag or 0) % 1 or (lag or 0) < 0:
        raise flags.refusal(name, f"comes to a lag of {lag:g}, and generation runs ahead by whole steps here")
    return {
        "grpo.mini_batches": samples // batch,
        "rollout.lag": int(lag or 0),
        "rollout.partial": bool(lag and flags["rl-partial-rollouts"]),
        "rollout.partial_kv": "recompute" if flags["rl-kv-cache-management-mode"] == "recompute" else "keep",
    }


def _sampling(flags: Flags) -> dict[str, Any]:
    settings = {"rollout.top_k": max(flags["rl-default-top-k"], 0), "rollout.top_p": flags["rl-default-top-p"] or 1.0}
    if lengths := [length for name in ("seq-length", "inference-max-seq-length") if (length := flags[name])]:
        settings |= dict.fromkeys(("rollout.max_tokens", "inference.max_context"), min(lengths))
    return settings


def _loss(flags: Flags) -> dict[str, Any]:
    per_token = flags["calculate-per-token-loss"]
    if not per_token and (flags["rl-use-sequence-packing"] or flags["micro-batch-size"] != 1):
        name = "rl-use-sequence-packing" if flags["rl-use-sequence-packing"] else "micro-batch-size"
        raise flags.refusal(name, "would make the loss depend on the micro-batches: add --calculate-per-token-loss")
    return {
        "grpo.loss_mean": "tokens" if per_token else "sequences",
        "grpo.entropy": "sampled_token",
        "grpo.importance": "truncate" if flags["rl-inference-logprobs-is-correction"] else "none",
        "grpo.importance_cap": flags["rl-importance-sampling-truncation-coef"],
        "grpo.refills": _MOST_REFILLS if flags["grpo-filter-groups-with-same-reward"] else 0,
    }


def _schedule(flags: Flags, updates_per_step: int) -> dict[str, Any]:
    """Megatron counts optimizer steps or samples, and we count collections."""
    batch = flags["global-batch-size"] or flags["grpo-prompts-per-step"] * flags["grpo-group-size"]

    def steps(updates: int | None, samples: int | None = None) -> int:
        return math.ceil((updates or (samples or 0) // batch) / updates_per_step)

    if not (total := steps(flags["train-iters"], flags["train-samples"])):
        raise flags.refusal("train-iters", "or --train-samples is required")
    return {
        "steps": min(total, steps(flags["exit-interval"]) or total),
        "optimizer.warmup_steps": steps(flags["lr-warmup-iters"], flags["lr-warmup-samples"]),
        "optimizer.decay_steps": steps(flags["lr-decay-iters"], flags["lr-decay-samples"]) or total,
        "checkpoint.every": steps(flags["save-interval"]) if flags["save"] else 0,
        "eval.every": steps(flags["eval-interval"]),
    }
