"""What a rollout produces. Token ids are the record; text is for people and graders."""

from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]  # one task: a row of a data file, by column
Message = dict[str, Any]  # one chat message in OpenAI's format

_TOKEN_LIMITS = ("max_tokens", "token_limit", "context_limit")  # end reasons


@dataclass(frozen=True)
class Turn:
    """One reply of the model, with the exact context it was sampled in."""

    prompt_token_ids: list[int]
    generation_token_ids: list[int]
    generation_log_probs: list[float]
    finish_reason: str
    temperature: float = 1.0
    # (index of the first generated token, weight version) for each run of tokens from one version.
    weight_versions: list[tuple[int, int]] = field(default_factory=list)
    # Under top-k or top-p, the ids that each token was drawn from.
    generation_kept_ids: list[list[int]] | None = None
    # In a mixture of experts, where each token but the last went: base64 of uint8 [tokens, layers, active experts].
    expert_routing: str | None = None


@dataclass(frozen=True)
class Trajectory:
    """One episode. Its turns need not extend each other: templates and agents rewrite history."""

    turns: list[Turn]
    messages: list[dict[str, Any]]
    reward: float | None  # None: could not be scored, so it has no gradient and no part in the baseline
    end_reason: str = "done"
    reward_parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None  # why the user's code gave no reward
    # What the rewards logged, as "reward/key": numbers, which are averaged, and text, which is for people.
    reward_metrics: dict[str, float] = field(default_factory=dict)
    reward_extras: dict[str, str] = field(default_factory=dict)

    @property
    def sampled_length(self) -> int:
        return sum(len(turn.generation_token_ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        """A limit on tokens ended it, within its last reply or between two."""
        return self.end_reason in _TOKEN_LIMITS or (bool(self.turns) and self.turns[-1].finish_reason == "length")


@dataclass(frozen=True)
class Group:
    """The episodes of one task, which share a baseline."""

    index: int
    env: str
    task_id: str
    trajectories: list[Trajectory]
    task: dict[str, str] = field(default_factory=dict)  # its columns in short, for whoever reads the rollouts
