"""Worker processes for blocking reward functions. Unlike a thread, one that hangs can be ended."""

import asyncio
import json
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any, Self

from rollout.grading.calls import Call, Score
from rollout.grading.keeper import STOP_SIGNAL
from rollout.grading.worker import FRAME_LENGTH, frame
from rollout.user_code import Unscorable

_LOAD_SECONDS = 300.0
_EXIT_SECONDS = 5.0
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
        for worker in self._idle:
            assert worker.stdin is not None
            worker.stdin.close()  # it ends as a script does, with its `atexit` handlers
        await asyncio.gather(*(_wait(worker, _EXIT_SECONDS) for worker in self._idle))
        await asyncio.gather(*map(self._end, list(self._all)))

    async def run(self, call: Call, seconds: float) -> list[Score]:
        async with self._slots:
            worker = await self._take_worker()
            assert worker.stdin is not None
            scores: list[Score] | None = None
            loaded = False
            try:
                worker.stdin.write(frame(call))
                loaded = await asyncio.wait_for(_receive(worker), _LOAD_SECONDS)
                scores = await asyncio.wait_for(_receive(worker), seconds)
                assert scores is not None
                return scores
            except TimeoutError:
                return call.timed_out(seconds) if loaded else _not_loaded(call, f"took over {_LOAD_SECONDS:g} s")
            except asyncio.IncompleteReadError:
                await _wait(worker, _EXIT_SECONDS)
                ending = f"ended its process with status {worker.returncode}"
                return call.failed(ending) if loaded else _not_loaded(call, ending)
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
        # A session of its own: the keeper must outlive a signal to this process's group, to clean up.
        worker = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, stdin=PIPE, stdout=PIPE, env=environment, start_new_session=True
        )
        self._all.add(worker)
        return worker

    async def _end(self, worker: Process) -> None:
        self._all.discard(worker)
        if worker.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(worker.pid, STOP_SIGNAL)  # its keeper kills it, and all that it started
        await _wait(worker, _EXIT_SECONDS)


def _not_loaded(call: Call, cause: str) -> list[Score]:
    return [Unscorable(f"{cause} while it was imported")] * (call.batch or 1)


async def _wait(worker: Process, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), seconds)


async def _receive(worker: Process) -> Any:
    assert worker.stdout is not None
    (length,) = FRAME_LENGTH.unpack(await worker.stdout.readexactly(FRAME_LENGTH.size))
    return pickle.loads(await worker.stdout.readexactly(length))
