"""The process that runs blocking reward functions, on its main thread so that their signal handlers work."""

import asyncio
import functools
import inspect
import os
import pickle
import struct
import sys

from rl_base.runtime.plugins import load_object
from rollout.grading.calls import Call
from rollout.grading.keeper import fork_worker
from rollout.programs import exit_if_forked
from rollout.user_code import describe

FRAME_LENGTH = struct.Struct("!Q")


def frame(value: object) -> bytes:
    """Pickle is safe here: the pipes join a process to its own child."""
    payload = pickle.dumps(value)
    return FRAME_LENGTH.pack(len(payload)) + payload


def main(parent: int) -> None:
    fork_worker(parent)
    # The pipes move aside, so that a grader that prints or reads cannot corrupt them.
    calls, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    load, pid = functools.cache(load_object), os.getpid()

    def send(value: object) -> None:
        exit_if_forked(pid)
        sys.stdout.flush()
        results.write(frame(value))
        results.flush()

    while header := calls.read(FRAME_LENGTH.size):
        call: Call = pickle.loads(calls.read(FRAME_LENGTH.unpack(header)[0]))
        function = load(call.reference)
        send("loaded")  # slow imports are not the call's time
        try:
            result = function(*call.args, **call.kwargs)
            send(call.scores(asyncio.run(result) if inspect.iscoroutine(result) else result))
        except BaseException as error:
            exit_if_forked(pid, error)
            send(call.failed(describe(error)))
