"""What environment classes and agents share: a recorder per episode, the time limit, and how an episode ends."""

import asyncio
from abc import ABC, abstractmethod

from rollout.concurrency import all_or_cancel
from rollout.config import EnvironmentConfig
from rollout.data.columns import Columns
from rollout.episodes.player import Assignment, Services
from rollout.episodes.recorder import Recorder
from rollout.health import Health
from rollout.trajectory import Row, Trajectory
from rollout.user_code import UserCodeFailed, in_brief


class MultiTurnPlayer(ABC):
    culprit: str  # what messages call the user's code

    def __init__(self, config: EnvironmentConfig, health: Health) -> None:
        self.config, self.health = config, health
        self.columns = Columns(config.columns)

    def check_row(self, row: Row) -> None:  # noqa: B027 - only the user's code knows what a row needs
        pass

    @abstractmethod
    async def play_episode(self, row: Row, recorder: Recorder, services: Services) -> float | None:
        """Returns the reward, or raises UserCodeFailed. None is for an episode that a limit leaves unscored."""

    async def play(self, assignment: Assignment, services: Services) -> list[Trajectory]:
        return await all_or_cancel(self._episode(assignment, it, services) for it in range(assignment.episodes))

    async def _episode(self, assignment: Assignment, member: int, services: Services) -> Trajectory:
        recorder = Recorder(services.endpoint, self.config, assignment.sampling_of(member))
        reward, error, seconds = None, None, self.config.episode_seconds
        try:
            async with asyncio.timeout(seconds):
                reward = await self.play_episode(assignment.row, recorder, services)
            end_reason = recorder.limit or "done"
        except TimeoutError:  # unscored, because time depends on the machine's load as much as on the model
            end_reason = "time_limit"
            self.health.warn_once(end_reason, f"an episode ran past `episode_seconds` ({seconds:g}) and is unscored")
        except UserCodeFailed as failure:
            end_reason, error = "error", in_brief(f"{self.culprit} {failure}")
            self.health.explain_failure("episode_errors", self.culprit, str(failure))
        if recorder.too_long and not recorder.turns:
            raise recorder.too_long
        self.health.record_sample(failed=end_reason == "error")
        if end_reason.endswith("_limit"):
            self.health.counts[end_reason] += 1
        return Trajectory(recorder.turns, recorder.messages, reward if recorder.turns else None, end_reason, {}, error)
