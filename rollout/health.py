"""Counts what goes wrong in one environment, says so once, and stops a run that cannot be scored."""

import logging
from collections import Counter
from collections.abc import Sequence

from rollout.config import EnvironmentConfig, RolloutConfig
from rollout.trajectory import Trajectory
from rollout.user_code import UserCodeFailed, UserCodeTimedOut

logger = logging.getLogger("rollout")

_MIN_SAMPLES_TO_JUDGE = 16
_MIN_GROUPS_TO_JUDGE = 4
_MAX_TOO_LONG_IN_A_ROW = 100


class TooManyUnscored(RuntimeError):
    """The graders, the agent or the prompts are broken, so training would be a waste."""


class Health:
    def __init__(self, name: str, config: RolloutConfig) -> None:
        self._name, self._config = name, config
        self.counts: Counter[str] = Counter(unscored=0, grader_errors=0, prompts_too_long=0)
        self._said: set[str] = set()
        self._first_failure = ""
        self._window = max(config.prompts_per_step * config.group_size, _MIN_SAMPLES_TO_JUDGE)
        self._samples = self._failures = self._too_long_in_a_row = self._flat_groups = 0
        self._rewards_varied = False

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning("%s: %s", self._name, message)

    def explain_failure(self, counter: str, culprit: str, cause: str) -> None:
        self.counts[counter] += 1
        self._first_failure = self._first_failure or f"{culprit} {cause}"
        kind = f"{culprit} {cause.split()[0]}"
        self.warn_once(kind, f"a sample is left unscored (later ones are only counted), because {culprit} {cause}")

    def reward_for(
        self, failure: UserCodeFailed, counter: str, culprit: str, environment: EnvironmentConfig
    ) -> float | None:
        """Counts a failure of the user's code, and gives the reward that the config sets for its kind, if any."""
        self.explain_failure(counter, culprit, str(failure))
        return environment.timeout_reward if isinstance(failure, UserCodeTimedOut) else environment.error_reward

    def record_sample(self, failed: bool) -> None:
        """Judges a step's worth of samples at a time, and stops as soon as the verdict is certain."""
        if self._samples == self._window:
            self._samples = self._failures = 0
        self._samples += 1
        self._failures += failed
        if self._failures > self._config.max_unscored_share * self._window:
            raise TooManyUnscored(
                f"{self._name}: {self._failures} of the last {self._samples} samples could not be scored, more than "
                f"rollout.max_unscored_share ({self._config.max_unscored_share}) allows. At first {self._first_failure}"
            )

    def record_too_long(self, task_id: str, cause: str) -> None:
        self.counts["prompts_too_long"] += 1
        self._too_long_in_a_row += 1
        self.warn_once("too long", f"task {task_id} is skipped (later ones are only counted): {cause}")
        if self._too_long_in_a_row >= _MAX_TOO_LONG_IN_A_ROW:
            raise TooManyUnscored(f"{self._name}: {self._too_long_in_a_row} prompts in a row are too long: {cause}")

    def record_group(self, trajectories: Sequence[Trajectory], training: bool) -> None:
        self._too_long_in_a_row = 0
        self.counts["unscored"] += sum(trajectory.reward is None for trajectory in trajectories)
        if not training or self._rewards_varied:
            return
        self._rewards_varied = len({trajectory.reward for trajectory in trajectories} - {None}) > 1
        self._flat_groups += not self._rewards_varied
        if self._flat_groups >= max(self._config.prompts_per_step, _MIN_GROUPS_TO_JUDGE):
            self.warn_once(
                "flat",
                f"rewards did not vary within any of the first {self._flat_groups} groups, so the model is learning "
                "nothing from it. `megatron-rl eval` shows the replies and their rewards.",
            )
