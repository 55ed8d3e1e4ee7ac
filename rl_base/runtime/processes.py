"""Child processes that report how they ended and never outlive their parent."""

import faulthandler
import importlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_type_hints

from pydantic import TypeAdapter

from rl_base.runtime.errors import InputError, RunFailed

STOP_SECONDS = 5.0
# Children sit out SIGTERM, which a scheduler may send to a whole job while their parent still needs them to save.
STOP_SIGNAL = signal.SIGUSR2
# A child that sends no beat for this long is frozen. Waits count ticks, not time, so a suspended machine is not.
SILENT_SECONDS = 60
_UNIX_SOCKET_PATH_LIMIT = 100


class ChildFailed(RunFailed):
    """A child ended or stalled without being told to."""


@dataclass
class Child:
    role: str
    process: subprocess.Popen[bytes]
    expected_to_exit: bool = False
    frozen: bool = False
    failure: str | None = None

    @property
    def pid(self) -> int:
        return self.process.pid


def tune_torch(cores_are_shared: bool = False) -> None:
    """Call before torch is imported."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors
    # OpenMP's threads otherwise spin for milliseconds before they sleep, which makes a step many times slower
    # whenever another process wants a core. With too few spins they sleep between kernels, which costs 5%.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000" if cores_are_shared else "20000")


class Supervisor:
    """Owns children and their private socket folder. Every wait of the parent polls `check`."""

    def __init__(self) -> None:
        short_enough = len(tempfile.gettempdir()) < _UNIX_SOCKET_PATH_LIMIT - 40
        self.folder = Path(tempfile.mkdtemp(prefix="megatron-rl-", dir=None if short_enough else "/tmp"))
        self.children: list[Child] = []
        self.failed: list[Child] = []  # in the order of their deaths
        self._verdict = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for child in reversed(self.children):
                self.stop(child)
        finally:
            for child in self.children:
                _kill_group(child.pid)
            shutil.rmtree(self.folder, ignore_errors=True)

    def spawn(
        self,
        role: str,
        entry: str,
        launch: object,
        pass_fds: Sequence[int] = (),
        on_failure: Callable[[Child, str], None] | None = None,
    ) -> Child:
        """Runs `entry`, a "module:function" whose one argument is annotated with the type of `launch`."""
        beats, childs_beats = os.pipe()
        arguments = [entry, str(self.folder), json.dumps(sys.path), str(childs_beats)]
        # A session of its own keeps Ctrl-C from the child: the parent decides the order of stopping.
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_PROGRAM, *arguments],
            stdin=subprocess.PIPE,
            pass_fds=[*pass_fds, childs_beats],
            start_new_session=True,
        )
        os.close(childs_beats)
        child = Child(role, process)
        self.children.append(child)
        threading.Thread(target=self._watch, args=(child, on_failure), daemon=True).start()
        threading.Thread(target=_kill_if_frozen, args=(child, beats), daemon=True).start()
        assert process.stdin is not None
        with suppress(BrokenPipeError):  # it has died already, which `check` reports
            process.stdin.write(TypeAdapter(type(launch)).dump_json(launch) + b"\n")
            process.stdin.flush()
        return child

    def check(self) -> None:
        if self.failed:
            raise ChildFailed(self.failed[0].failure)

    def stop(self, child: Child, seconds: float = STOP_SECONDS) -> None:
        """STOP_SIGNAL, and SIGKILL after `seconds`."""
        with self._verdict:
            child.expected_to_exit = True
        child.process.send_signal(STOP_SIGNAL)
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(seconds)
        _kill_group(child.pid)
        child.process.wait()
        assert child.process.stdin is not None
        with suppress(BrokenPipeError):
            child.process.stdin.close()
        self.children.remove(child)
        if child in self.failed:
            self.failed.remove(child)

    def _watch(self, child: Child, on_failure: Callable[[Child, str], None] | None) -> None:
        status = child.process.wait()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if child.frozen:
            how = f"gave no sign of life for {SILENT_SECONDS} s"
        cause = f"the {child.role} process (pid {child.pid}) {how}"
        report = _report_path(self.folder, child.pid)
        if report.exists():
            cause += f":\n{report.read_text().rstrip()}"
        with self._verdict:
            if child.expected_to_exit:
                return
            child.failure = cause
            self.failed.append(child)
        if on_failure:
            on_failure(child, cause)


_CHILD_PROGRAM = f"import json, sys; sys.path[:] = json.loads(sys.argv[3]); import {__name__} as m; m._run_child()"


class Watchdog:
    """Lets a child declare how long its main thread may go without progress, since beats show only that it lives."""

    seconds_left: int | None = None

    def expect_progress(self, within_seconds: int | None) -> None:
        self.seconds_left = within_seconds


WATCHDOG = Watchdog()


def _kill_if_frozen(child: Child, beats: int) -> None:
    poller, silent = select.poll(), 0
    poller.register(beats, select.POLLIN)
    while silent < SILENT_SECONDS and child.process.returncode is None:
        if not poller.poll(1000):
            silent += 1
        elif os.read(beats, 4096):
            silent = 0
        else:
            break
    os.close(beats)
    if silent == SILENT_SECONDS:
        child.frozen = True
        child.process.kill()


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _report_path(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.traceback"


def _run_child() -> None:
    entry, folder = sys.argv[1], Path(sys.argv[2])
    _leave_stopping_to_the_parent()
    faulthandler.enable()
    tune_torch()
    # The pipe moves off stdin, so that user code and its subprocesses cannot read from it.
    parent = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    launch = parent.readline()
    threading.Thread(
        target=_keep_in_touch, args=(os.dup(parent.fileno()), int(sys.argv[4]), folder), daemon=True
    ).start()
    try:
        module, name = entry.split(":")
        function: Callable[[Any], None] = getattr(importlib.import_module(module), name)
        function(TypeAdapter(next(iter(get_type_hints(function).values()))).validate_json(launch))
    except (InputError, RunFailed) as explanation:
        _exit_with_report(folder, str(explanation))
    except BaseException:
        _exit_with_report(folder, traceback.format_exc())


def _leave_stopping_to_the_parent() -> None:
    """With a handler and not SIG_IGN, so that the programs and forks of a child can still be terminated."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _exit_with_report(folder: Path, report: str) -> None:
    with suppress(OSError):  # the folder goes when the parent does
        _report_path(folder, os.getpid()).write_text(report)
        sys.stdout.flush()
    os._exit(1)  # a stuck thread must not keep a failed child alive


def _keep_in_touch(parent: int, beats: int, folder: Path) -> None:
    with suppress(BrokenPipeError):
        # The parent never writes again, so its pipe turns readable only when it ends, however that happens.
        while not select.select([parent], [], [], 1)[0]:
            os.write(beats, b".")
            if (seconds_left := WATCHDOG.seconds_left) == 0:
                stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
                _exit_with_report(folder, f"It stalled here:\n{''.join(stack)}")
            elif seconds_left is not None:
                WATCHDOG.seconds_left = seconds_left - 1
    shutil.rmtree(folder, ignore_errors=True)
    _kill_group(os.getpid())
