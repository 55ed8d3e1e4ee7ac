"""Metrics of a step's groups, under Megatron RL's names where it has one."""

from collections.abc import Sequence

from rollout.summary import mean_by_name
from rollout.trajectory import Group

Metrics = dict[str, float | None]  # None: there was nothing to measure

# How W&B, TensorBoard and the report group the main metrics. A name that starts with a section's is in it too.
SECTIONS = {
    "reward": ("mean_reward", "nonzero_groups_ratio", "failed_rollouts/ratio"),
    "eval": (),
    "lengths": ("mean_traj_length", "max_traj_length", "mean_num_turns", "truncated_ratio"),
    "entropy": ("rl/entropy_term",),
    "kl": ("rl/kl_term",),
    "clipping": ("rl/pi_over_pi_old", "rl/truncated_from_above", "rl/truncated_from_below", "rl/importance_capped"),
    "optimizer": ("lm loss", "grad-norm", "learning-rate"),
    "mismatch": ("mean_inf_train_prob_abs_diff", "max_inf_train_prob_abs_diff", "mean_piold_to_inf_prob"),
    "staleness": ("mean_policy_staleness", "max_policy_staleness"),
    "engine": ("rollout/queue_depth", "tokens/generated", "tokens/forward"),
    "time": (),
}


def rollout_metrics(step: int, groups: list[Group], advantages: list[list[float]]) -> Metrics:
    """Over all groups, and again for each environment, prefixed `<env>_`."""
    metrics = sampling_metrics(groups) | _describe_training(groups, advantages, step)
    for env in sorted({group.env for group in groups}):
        chosen = [index for index, group in enumerate(groups) if group.env == env]
        own = _describe_training([groups[index] for index in chosen], [advantages[index] for index in chosen], step)
        metrics |= {f"{env}_{name}": value for name, value in own.items()}
    return metrics


def sampling_metrics(groups: list[Group]) -> Metrics:
    """Those that describe the policy and not the update, so that groups which were replaced count too."""
    metrics = _describe_sampling(groups)
    metrics["tokens/generated"] = sum(t.sampled_length for group in groups for t in group.trajectories)
    for env in sorted({group.env for group in groups}):
        own = _describe_sampling([group for group in groups if group.env == env])
        metrics |= {f"{env}_{name}": value for name, value in own.items()}
    return metrics


def evaluation_metrics(groups: list[Group]) -> Metrics:
    metrics: Metrics = {}
    for env in sorted({group.env for group in groups}):
        episodes = [trajectory for group in groups if group.env == env for trajectory in group.trajectories]
        metrics[f"eval/{env}/reward"] = _mean([t.reward for t in episodes if t.reward is not None])
        metrics[f"eval/{env}/scored"] = sum(t.reward is not None for t in episodes)
        metrics[f"eval/{env}/length"] = _mean([t.sampled_length for t in episodes])
        logged = mean_by_name(t.reward_metrics for t in episodes)
        metrics |= {f"eval/{env}/{name}/mean": mean for name, mean in logged.items()}
    return metrics


def _describe_sampling(groups: list[Group]) -> Metrics:
    episodes = [trajectory for group in groups for trajectory in group.trajectories]
    unscored = [episode.reward is None for episode in episodes]
    parts = mean_by_name(episode.reward_parts | episode.reward_metrics for episode in episodes)
    return {
        "mean_reward": _mean([episode.reward for episode in episodes if episode.reward is not None]),
        "truncated_ratio": _mean([episode.truncated for episode in episodes]),
        "failed_rollouts/count": sum(unscored),
        "failed_rollouts/ratio": _mean(unscored),
        **_range("turn_length", [turn.sampled_length for episode in episodes for turn in episode.turns]),
        **_range("traj_length", [episode.sampled_length for episode in episodes]),
        **_range("num_turns", [len(episode.turns) for episode in episodes]),
        **{f"reward/{part}": parts[part] for part in sorted(parts)},
    }


def _describe_training(groups: list[Group], advantages: list[list[float]], step: int) -> Metrics:
    episodes = [trajectory for group in groups for trajectory in group.trajectories]
    turns = [turn for episode in episodes for turn in episode.turns]
    flat_advantages = [advantage for group in advantages for advantage in group]
    # How many updates older than the trainer's weights those were that sampled a turn's first token.
    staleness = [step - 1 - turn.weight_versions[0][1] for turn in turns if turn.weight_versions]
    return {
        "mean_advantage": _mean(flat_advantages),
        "nonzero_groups_ratio": _mean([advantage != 0 for advantage in flat_advantages]),
        "rollout/count": len(episodes),
        **_range("policy_staleness", staleness),
    }


def _range(name: str, values: Sequence[float]) -> Metrics:
    return {
        f"mean_{name}": _mean(values),
        f"max_{name}": max(values, default=None),
        f"min_{name}": min(values, default=None),
    }


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
