"""One call of a reward function, in a form that can be sent to a worker."""

from dataclasses import dataclass
from typing import Any

from rollout.user_code import UserCodeFailed, as_reward

Score = float | UserCodeFailed


@dataclass(frozen=True)
class Call:
    reference: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch: int | None = None  # how many rewards a function of `completions` owes

    def scores(self, result: Any) -> list[Score]:
        if self.batch is None:
            return [_score(result)]
        try:
            values = list(result)
        except TypeError:
            values = []
        if len(values) != self.batch:
            return self.failed(f"returned {result!r:.200}, not a list of {self.batch} rewards")
        return [_score(value) for value in values]

    def failed(self, cause: str) -> list[Score]:
        return [UserCodeFailed(cause)] * (self.batch or 1)


def _score(value: object) -> Score:
    try:
        return as_reward(value)
    except UserCodeFailed as failure:
        return failure
