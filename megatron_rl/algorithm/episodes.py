"""Which episodes a step trains on, in which optimizer step, and with what weight."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_rl.algorithm.loss import episode_weights
from megatron_rl.config.schema import GrpoConfig
from rollout.trajectory import Group, Trajectory, Turn

Advantage = float | np.ndarray  # for all of an episode's sampled tokens, or one for each
Advantages = Sequence[Sequence[Advantage]]  # by group and episode


@dataclass(frozen=True)
class Episode:
    turns: list[Turn]  # each with at least one sampled token
    length: int  # sampled tokens
    advantage: Advantage
    weight: float  # of each token's loss


def mini_batches(
    groups: list[Group], advantages: Advantages, config: GrpoConfig, max_tokens: int
) -> list[list[Episode]]:
    """The episodes of each optimizer step."""
    # Such an episode has no gradient and needs no forward pass, but it still counts in the mean.
    skips_zero_advantage = not (config.kl_beta or config.entropy_weight or config.custom_loss)
    bounds = [len(groups) * part // config.mini_batches for part in range(config.mini_batches + 1)]
    batches: list[list[Episode]] = []
    for start, end in itertools.pairwise(bounds):
        counted = [
            (trajectory, advantage)
            for group, group_advantages in zip(groups[start:end], advantages[start:end], strict=True)
            for trajectory, advantage in zip(group.trajectories, group_advantages, strict=True)
            if _counts(trajectory, config)
        ]
        lengths = [trajectory.sampled_length for trajectory, _ in counted]
        weights = episode_weights(lengths, config, max_tokens)
        episodes = [
            Episode([turn for turn in trajectory.turns if turn.sampled_length], length, advantage, weight)
            for (trajectory, advantage), length, weight in zip(counted, lengths, weights, strict=True)
            if not skips_zero_advantage or np.any(advantage)
        ]
        batches.append(episodes)
    return batches


def _counts(trajectory: Trajectory, config: GrpoConfig) -> bool:
    masked = config.mask_truncated and trajectory.truncated
    return trajectory.reward is not None and trajectory.sampled_length > 0 and not masked
