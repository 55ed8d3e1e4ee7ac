"""Which episodes a step trains on, in which optimizer step, and with what weight."""

import itertools
from dataclasses import dataclass

from megatron_rl.algorithm.loss import episode_weights
from megatron_rl.config.schema import GrpoConfig
from megatron_rl.trainer.packing import TrainedTurn
from rollout.trajectory import Group, Trajectory


@dataclass(frozen=True)
class Episode:
    turns: list[TrainedTurn]
    length: int  # sampled tokens
    advantage: float
    weight: float  # of each token's loss


def mini_batches(
    groups: list[Group], advantages: list[list[float]], config: GrpoConfig, max_tokens: int
) -> list[list[Episode]]:
    """The episodes of each optimizer step. Their sampled tokens are numbered in this order, as loss terms."""
    # Such an episode has no gradient and needs no forward pass, but it still counts in the mean.
    skips_zero_advantage = not (config.kl_beta or config.entropy_weight or config.custom_loss)
    bounds = [len(groups) * part // config.mini_batches for part in range(config.mini_batches + 1)]
    batches: list[list[Episode]] = []
    terms = 0
    for start, end in itertools.pairwise(bounds):
        counted = [
            (trajectory, advantage)
            for group, group_advantages in zip(groups[start:end], advantages[start:end], strict=True)
            for trajectory, advantage in zip(group.trajectories, group_advantages, strict=True)
            if _counts(trajectory, config)
        ]
        lengths = [trajectory.sampled_length for trajectory, _ in counted]
        weights = episode_weights(lengths, config, max_tokens)
        batches.append([])
        for (trajectory, advantage), length, weight in zip(counted, lengths, weights, strict=True):
            if advantage or not skips_zero_advantage:
                turns = []
                for turn in trajectory.turns:
                    if turn.generation_token_ids:
                        turns.append(TrainedTurn(turn, terms))
                        terms += len(turn.generation_token_ids)
                batches[-1].append(Episode(turns, length, advantage, weight))
    return batches


def _counts(trajectory: Trajectory, config: GrpoConfig) -> bool:
    masked = config.mask_truncated and trajectory.truncated
    return trajectory.reward is not None and trajectory.sampled_length > 0 and not masked
