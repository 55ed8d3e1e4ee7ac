"""Threads for the user's blocking calls. One that hangs neither uses up a pool nor keeps the process alive."""

import asyncio
import concurrent.futures
import contextvars
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from rollout.programs import exit_if_forked


def in_thread(function: Callable[[], Any]) -> asyncio.Future[Any]:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    pid = os.getpid()

    def run() -> None:
        try:
            result = function()
        except BaseException as error:
            exit_if_forked(pid, error)
            # An asyncio future cannot hold a StopIteration, and would never finish.
            future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)
        else:
            exit_if_forked(pid)
            future.set_result(result)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return asyncio.wrap_future(future)


class LoopWithSpareThreads(asyncio.SelectorEventLoop):
    """Runs as many `asyncio.to_thread` calls at once as asyncio does, but a cancelled one gives up its place."""

    def __init__(self) -> None:
        super().__init__()
        self._thread_slots = asyncio.Semaphore(min(32, (os.cpu_count() or 1) + 4))
        self._has_own_executor = False

    def set_default_executor(self, executor: Any) -> None:
        super().set_default_executor(executor)
        self._has_own_executor = True

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        if executor is not None or self._has_own_executor:
            return super().run_in_executor(executor, func, *args)
        return self.create_task(self._in_slot(functools.partial(func, *args)))

    async def _in_slot(self, function: Callable[[], Any]) -> Any:
        async with self._thread_slots:
            return await in_thread(function)
