"""Stands between the pool and a worker, so that all that a reward function starts ends when its worker does."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

STOP_SIGNAL = signal.SIGUSR2
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def fork_worker(pool_pid: int) -> None:
    """Returns only in the worker. The keeper runs none of the user's code, so it can always stop the worker."""
    signal.signal(signal.SIGTERM, _sit_out)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to the keeper, whatever their session
    signal.pthread_sigmask(signal.SIG_BLOCK, [STOP_SIGNAL])
    if (worker := os.fork()) == 0:
        os.setpgid(0, 0)
        os.register_at_fork(after_in_child=_heed_sigterm_again)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [STOP_SIGNAL])
        return
    for pipe in (0, 1):
        os.dup2(2, pipe)
    _prctl(_PR_SET_PDEATHSIG, STOP_SIGNAL)
    threading.Thread(target=_kill_when_told, args=(worker,), daemon=True).start()
    threading.Thread(target=_stop_when_orphaned, args=(pool_pid,), daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)  # all that can be done without a subreaper
    _kill_descendants()
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)  # as a shell reports a signal


def _sit_out(*_: object) -> None:
    """A scheduler may send SIGTERM to a whole job, which then still saves the calls in flight."""


def _heed_sigterm_again() -> None:
    if signal.getsignal(signal.SIGTERM) is _sit_out:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _kill_when_told(worker: int) -> None:
    signal.sigwait([STOP_SIGNAL])
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _stop_when_orphaned(pool_pid: int) -> None:
    while os.getppid() == pool_pid:
        time.sleep(1)
    os.kill(os.getpid(), STOP_SIGNAL)


def _kill_descendants() -> None:
    """A generation at a time: the children of the killed become the keeper's own."""
    while killed := [child.pid for child in psutil.Process().children() if _kill(child.pid)]:
        for pid in killed:
            os.waitpid(pid, 0)


def _kill(pid: int) -> bool:
    with suppress(PermissionError):  # it runs as another user
        os.kill(pid, signal.SIGKILL)
        return True
    return False


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)
