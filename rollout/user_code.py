"""Runs the user's coroutines on a loop of their own, so that a blocking call in one cannot stall the rollouts."""

import asyncio
import math
import threading
import traceback
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Self, TypeVar

from rollout.shortening import both_ends

T = TypeVar("T")
_CLEANUP_SECONDS = 5.0


def in_brief(cause: str) -> str:
    """For the record of an episode."""
    return both_ends(cause, 1000, head_share=0.2).encode(errors="replace").decode()


class UserCodeFailed(Exception):
    """Its text completes the sentence "the grader ..."."""


class UserCodeTimedOut(UserCodeFailed):
    """It ran past its time limit."""


class Unscorable(UserCodeFailed):
    """It gave no number, or met an outage. That says nothing of the reply, so no key turns it into a reward."""


def describe(error: BaseException) -> str:
    """The traceback, from the first frame that is the user's."""
    frames, package = error.__traceback__, str(Path(__file__).parent)
    while frames and frames.tb_frame.f_code.co_filename.startswith(package):
        frames = frames.tb_next
    return "raised:\n" + "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def as_reward(value: object) -> float:
    """Takes anything that is one finite number: a bool, a Decimal, a NumPy scalar, a tensor."""
    try:
        if not isinstance(value, str | bytes) and math.isfinite(reward := float(value)):  # type: ignore[arg-type]
            return reward
    except (TypeError, ValueError, OverflowError):
        pass
    raise Unscorable(f"returned {value!r:.200}, not a finite number")


class UserLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="user code", daemon=True)

    async def __aenter__(self) -> Self:
        self._thread.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        await asyncio.to_thread(self._thread.join, _CLEANUP_SECONDS)

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Whatever the coroutine raises comes back as UserCodeFailed. Cancelling this cancels it."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_guarded(coroutine), self._loop))

    def _serve(self) -> None:
        self._loop.run_forever()
        if cleaning_up := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(cleaning_up, timeout=_CLEANUP_SECONDS))
        self._loop.close()


async def _guarded(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        return await coroutine
    except UserCodeFailed:
        raise
    except BaseException as error:  # SystemExit too, which would otherwise end the loop
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError | GeneratorExit) and (task is None or task.cancelling()):
            raise
        raise UserCodeFailed(describe(error)) from error
