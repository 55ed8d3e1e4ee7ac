"""Worker processes for blocking reward functions. Unlike a thread, one that hangs can be ended."""

import asyncio
import json
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any, Self

from rollout.grading.calls import Call, Score
from rollout.grading.worker import FRAME_LENGTH, frame
from rollout.user_code import UserCodeTimedOut

_LOAD_SECONDS = 300.0
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from rollout.grading.worker import main; main(int(sys.argv[2]))"
)


class WorkerPool:
    def __init__(self, size: int) -> None:
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Process] = []
        self._all: set[Process] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for worker in list(self._all):
            await self._end(worker)

    async def run(self, call: Call, seconds: float) -> list[Score]:
        async with self._slots:
            worker = await self._take_worker()
            assert worker.stdin is not None
            scores: list[Score] | None = None
            try:
                worker.stdin.write(frame(call))
                await asyncio.wait_for(_receive(worker), _LOAD_SECONDS)
                scores = await asyncio.wait_for(_receive(worker), seconds)
                assert scores is not None
                return scores
            except TimeoutError:
                return [UserCodeTimedOut(f"ran past rollout.grader_seconds ({seconds:g} s)")] * (call.batch or 1)
            except asyncio.IncompleteReadError:
                with suppress(TimeoutError):
                    await asyncio.wait_for(worker.wait(), 1)
                return call.failed(f"ended its process with status {worker.returncode}")
            finally:
                if scores is None:
                    await self._end(worker)
                else:
                    self._idle.append(worker)

    async def _take_worker(self) -> Process:
        while self._idle:
            if (worker := self._idle.pop()).returncode is None:
                return worker
            await self._end(worker)
        # A fixed hash seed, so that a grader that iterates over a set scores alike in every worker and run.
        environment = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", **os.environ}
        arguments = ("-P", "-c", _PROGRAM, json.dumps(sys.path), str(os.getpid()))
        worker = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, stdin=PIPE, stdout=PIPE, env=environment
        )
        self._all.add(worker)
        return worker

    async def _end(self, worker: Process) -> None:
        self._all.discard(worker)
        if worker.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)
        with suppress(TimeoutError):  # a process that the grader forked may hold the pipes open
            await asyncio.wait_for(worker.wait(), 1)


async def _receive(worker: Process) -> Any:
    assert worker.stdout is not None
    (length,) = FRAME_LENGTH.unpack(await worker.stdout.readexactly(FRAME_LENGTH.size))
    return pickle.loads(await worker.stdout.readexactly(length))
