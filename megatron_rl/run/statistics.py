"""Metrics of a step's groups, under Megatron RL's names where it has one."""

from collections.abc import Sequence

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
    metrics = _describe(groups, advantages, step)
    metrics["tokens/generated"] = sum(t.sampled_length for group in groups for t in group.trajectories)
    for env in sorted({group.env for group in groups}):
        chosen = [index for index, group in enumerate(groups) if group.env == env]
        own = _describe([groups[index] for index in chosen], [advantages[index] for index in chosen], step)
        metrics |= {f"{env}_{name}": value for name, value in own.items()}
    return metrics


def evaluation_metrics(groups: list[Group]) -> Metrics:
    metrics: Metrics = {}
    for env in sorted({group.env for group in groups}):
        episodes = [trajectory for group in groups if group.env == env for trajectory in group.trajectories]
        metrics[f"eval/{env}/reward"] = _mean([t.reward for t in episodes if t.reward is not None])
        metrics[f"eval/{env}/scored"] = sum(t.reward is not None for t in episodes)
        metrics[f"eval/{env}/length"] = _mean([t.sampled_length for t in episodes])
    return metrics


def _describe(groups: list[Group], advantages: list[list[float]], step: int) -> Metrics:
    episodes = [trajectory for group in groups for trajectory in group.trajectories]
    turns = [turn for episode in episodes for turn in episode.turns]
    flat_advantages = [advantage for group in advantages for advantage in group]
    unscored = [episode.reward is None for episode in episodes]
    metrics: Metrics = {
        "mean_reward": _mean([episode.reward for episode in episodes if episode.reward is not None]),
        "mean_advantage": _mean(flat_advantages),
        "nonzero_groups_ratio": _mean([advantage != 0 for advantage in flat_advantages]),
        "truncated_ratio": _mean([episode.truncated for episode in episodes]),
        "rollout/count": len(episodes),
        "failed_rollouts/count": sum(unscored),
        "failed_rollouts/ratio": _mean(unscored),
    }
    series = {
        "turn_length": [len(turn.generation_token_ids) for turn in turns],
        "traj_length": [episode.sampled_length for episode in episodes],
        "num_turns": [len(episode.turns) for episode in episodes],
        # How many updates older than the trainer's weights those were that sampled a turn's first token.
        "policy_staleness": [step - 1 - turn.weight_versions[0][1] for turn in turns if turn.weight_versions],
    }
    for name, values in series.items():
        metrics[f"mean_{name}"] = _mean(values)
        metrics |= {f"max_{name}": max(values, default=None), f"min_{name}": min(values, default=None)}
    for part in sorted({part for episode in episodes for part in episode.reward_parts}):
        metrics[f"reward/{part}"] = _mean([t.reward_parts[part] for t in episodes if part in t.reward_parts])
    return metrics


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
