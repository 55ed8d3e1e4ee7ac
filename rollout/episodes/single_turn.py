"""A prompt, a group of replies from one request, and their weighted rewards."""

from typing import Any

from rollout.concurrency import all_or_cancel
from rollout.config import EnvironmentConfig, RolloutConfig
from rollout.data.columns import Columns
from rollout.endpoint import Endpoint, Reply
from rollout.episodes.player import Assignment, Services, request_fields
from rollout.grading.grader import Grader
from rollout.health import Health
from rollout.prompts import Prompter, as_messages, with_system_prompt
from rollout.trajectory import Row, Trajectory
from rollout.user_code import UserCodeFailed, in_brief


class SingleTurnPlayer:
    def __init__(self, config: EnvironmentConfig, rollout: RolloutConfig, health: Health) -> None:
        self._config, self._health = config, health
        self._prompter = Prompter(config)
        self._graders = [Grader(reward, config.answer_field, rollout.grader_seconds) for reward in config.graders]
        required = [*self._prompter.columns, *config.columns, *(name for it in self._graders for name in it.columns)]
        if config.answer_field != EnvironmentConfig.model_fields["answer_field"].default:
            required.append(config.answer_field)
        self.columns = Columns(tuple(required), optional=(config.answer_field,))

    def check_row(self, row: Row) -> None:
        self._prompter.prompt(row)
        for grader in self._graders:
            grader.check_row(row)

    async def play(self, assignment: Assignment, services: Services) -> list[Trajectory]:
        prompt = self._prompter.prompt(assignment.row)
        messages = with_system_prompt(as_messages(prompt), self._config.system_prompt)
        request = request_fields(self._config) | ({"messages": messages} if self._config.chat else {"prompt": prompt})
        replies = await _sample(services.endpoint, request, assignment)
        by_grader = await all_or_cancel(
            grader.score(assignment.row, prompt, replies, services.workers, services.user_loop)
            for grader in self._graders
        )
        trajectories = []
        for reply, scores in zip(replies, zip(*by_grader, strict=True), strict=True):
            parts: dict[str, float] = {}
            error = None
            for grader, score in zip(self._graders, scores, strict=True):
                if isinstance(score, UserCodeFailed):
                    self._health.explain_failure("grader_errors", f"the reward {grader.name}", str(score))
                    error = in_brief(f"the reward {grader.name} {score}")
                else:
                    parts[grader.name] = score
            scored = len(parts) == len(self._graders)
            self._health.record_sample(failed=not scored)
            reward = sum(grader.weight * parts[grader.name] for grader in self._graders) if scored else None
            end_reason = "max_tokens" if reply.turn.finish_reason == "length" else "done"
            trajectories.append(Trajectory([reply.turn], [*messages, reply.message], reward, end_reason, parts, error))
        return trajectories


async def _sample(endpoint: Endpoint, request: dict[str, Any], assignment: Assignment) -> list[Reply]:
    if endpoint.exact_tokens:
        return (await endpoint.complete(request | {"n": assignment.episodes}, assignment.sampling)).replies
    # Many other servers ignore `n`.
    members = range(assignment.episodes)
    completions = await all_or_cancel(endpoint.complete(request, assignment.sampling_of(it)) for it in members)
    return [completion.replies[0] for completion in completions]
