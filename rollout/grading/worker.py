"""The process that runs blocking reward functions, on its main thread so that their signal handlers work."""

import asyncio
import ctypes
import functools
import inspect
import os
import pickle
import signal
import struct
import sys
import threading
import time

from rollout.grading.calls import Call
from rollout.plugins import load_object
from rollout.user_code import describe

FRAME_LENGTH = struct.Struct("!Q")
_PR_SET_PDEATHSIG = 1


def frame(value: object) -> bytes:
    """Pickle is safe here: the pipes join a process to its own child."""
    payload = pickle.dumps(value)
    return FRAME_LENGTH.pack(len(payload)) + payload


def main(parent: int) -> None:
    _die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The pipes move aside, so that a grader that prints or reads cannot corrupt them.
    calls, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    load = functools.cache(load_object)

    def send(value: object) -> None:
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
            send(call.failed(describe(error)))


def _die_with(parent: int) -> None:
    if sys.platform == "linux":  # works even while a grader holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
