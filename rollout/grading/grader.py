"""One reward function: how it wants to be called, and where it is safe to run."""

import asyncio
import copy
import inspect
from collections.abc import Sequence
from typing import Any

from rollout.concurrency import all_or_cancel
from rollout.config import RewardConfig
from rollout.endpoint import Reply
from rollout.grading import answers
from rollout.grading.calls import Call, Score
from rollout.grading.pool import WorkerPool
from rollout.plugins import load_object, require_extra
from rollout.trajectory import Message, Row
from rollout.user_code import UserCodeFailed, UserLoop

_BUILT_IN = {
    "last_number": "rollout.grading.answers:last_number",
    "exact_match": "rollout.grading.answers:exact_match",
    "math": "rollout.grading.answers:math",
    "countdown": "rollout.builtin.countdown:reward",
}
_ANSWER_CHECKS = {
    "last_number": answers.reference_number,
    "exact_match": answers.reference_text,
    "math": answers.reference_text,
}
_ALWAYS_QUICK = {"last_number", "exact_match", "countdown"}
_TRL_KEYWORDS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
_BATCH_KEYWORDS = _TRL_KEYWORDS | {"row", "finish_reasons"}


class Grader:
    def __init__(self, config: RewardConfig, answer_field: str, seconds: float) -> None:
        self.name, self.weight = config.label, config.weight
        self._config, self._answer_field, self._seconds = config, answer_field, seconds
        if config.function == "math":
            require_extra("math_verify", "math", "the `math` reward")
        self._reference = _BUILT_IN.get(config.function, config.function)
        self._function = load_object(self._reference)
        self._check_answer = _ANSWER_CHECKS.get(config.function)
        try:
            signature = inspect.signature(self._function)
            self._parameters = signature.parameters
            self._takes_batch = "completions" in self._parameters
            if not self._takes_batch:
                signature.bind("", {})
        except (TypeError, ValueError) as error:
            forms = "reward(completion, row) or reward(completions, **kwargs)"
            raise ValueError(f"{self._reference} must be a function of the form {forms}: {error}") from error

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that it is known to read."""
        if self._config.function == "countdown":
            return ("numbers", "target")
        if not self._takes_batch:
            return (self._answer_field,) if self._check_answer else ()
        return tuple(
            name
            for name, it in self._parameters.items()
            if name not in _BATCH_KEYWORDS
            and it.default is it.empty
            and it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)
        )

    def check_row(self, row: Row) -> None:
        if self._check_answer:
            self._check_answer(row[self._answer_field])

    async def score(
        self, row: Row, prompt: str | list[Message], replies: Sequence[Reply], pool: WorkerPool, user_loop: UserLoop
    ) -> list[Score]:
        if self._takes_batch:
            calls = [Call(self._reference, (), self._batch_arguments(row, prompt, replies), len(replies))]
        else:
            against = row[self._answer_field] if self._check_answer else row
            calls = [Call(self._reference, (reply.message["content"], against), {}) for reply in replies]
        if self._config.function in _ALWAYS_QUICK:
            return [self._function(*call.args) for call in calls]
        is_async = inspect.iscoroutinefunction(self._function) or inspect.iscoroutinefunction(self._function.__call__)
        results = await all_or_cancel(
            self._await(call, user_loop) if is_async else pool.run(call, self._seconds) for call in calls
        )
        return [score for scores in results for score in scores]

    async def _await(self, call: Call, user_loop: UserLoop) -> list[Score]:
        async def invoke() -> list[Score]:
            return call.scores(await self._function(*copy.deepcopy(call.args), **copy.deepcopy(call.kwargs)))

        try:
            return await asyncio.wait_for(user_loop.run(invoke()), self._seconds)
        except TimeoutError:
            return call.failed(f"ran past rollout.grader_seconds ({self._seconds:g} s)")
        except UserCodeFailed as failure:
            return call.failed(str(failure))

    def _batch_arguments(self, row: Row, prompt: str | list[Message], replies: Sequence[Reply]) -> dict[str, Any]:
        """TRL's keywords: one list per column, and messages in place of text if the prompt is messages."""
        conversational = self._config.conversational
        if conversational is None:
            conversational = not isinstance(prompt, str)
        elif conversational and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        arguments: dict[str, Any] = {column: [value] * len(replies) for column, value in row.items()}
        arguments |= {
            "prompts": [prompt] * len(replies),
            "completions": [[reply.message] if conversational else reply.message["content"] for reply in replies],
            "completion_ids": [reply.turn.generation_token_ids for reply in replies],
            "trainer_state": None,
            "log_metric": _discard,
            "log_extra": _discard,
        }
        if "row" in self._parameters:
            arguments["row"] = row
        if "finish_reasons" in self._parameters:
            arguments["finish_reasons"] = [reply.turn.finish_reason for reply in replies]
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in self._parameters}


def _discard(*_: object, **__: object) -> None:
    """Stands in for TRL's logging callbacks."""
