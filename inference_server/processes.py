"""Child processes that report how they ended and never outlive their parent."""

import faulthandler
import importlib
import json
import os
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

STOP_SECONDS = 5.0
_UNIX_SOCKET_PATH_LIMIT = 100


class ChildFailed(RuntimeError):
    """A child process ended or stalled without being told to."""


@dataclass
class Child:
    role: str
    process: subprocess.Popen[bytes]
    expected_to_exit: bool = False

    @property
    def pid(self) -> int:
        return self.process.pid


class Supervisor:
    """Owns children and their private socket folder. Every wait of the parent polls `check`."""

    def __init__(self) -> None:
        short_enough = len(tempfile.gettempdir()) < _UNIX_SOCKET_PATH_LIMIT - 40
        self.folder = Path(tempfile.mkdtemp(prefix="megatron-rl-", dir=None if short_enough else "/tmp"))
        self.children: list[Child] = []
        self._failures: list[tuple[Child, str]] = []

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
        # A session of its own keeps Ctrl-C from the child: the parent decides the order of stopping.
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_PROGRAM, entry, str(self.folder), json.dumps(sys.path)],
            stdin=subprocess.PIPE,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        child = Child(role, process)
        self.children.append(child)
        threading.Thread(target=self._watch, args=(child, on_failure), daemon=True).start()
        assert process.stdin is not None
        process.stdin.write(TypeAdapter(type(launch)).dump_json(launch) + b"\n")
        process.stdin.flush()
        return child

    def check(self) -> None:
        if self._failures:
            raise ChildFailed(self._failures[0][1])

    def stop(self, child: Child, seconds: float = STOP_SECONDS) -> None:
        """SIGTERM, and SIGKILL after `seconds`."""
        child.expected_to_exit = True
        child.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(seconds)
        _kill_group(child.pid)
        child.process.wait()
        assert child.process.stdin is not None
        with suppress(BrokenPipeError):
            child.process.stdin.close()
        self.children.remove(child)

    def _watch(self, child: Child, on_failure: Callable[[Child, str], None] | None) -> None:
        status = child.process.wait()
        if child.expected_to_exit:
            return
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        cause = f"the {child.role} process (pid {child.pid}) {how}"
        report = _report_path(self.folder, child.pid)
        if report.exists():
            cause += f":\n{report.read_text().rstrip()}"
        if on_failure:
            on_failure(child, cause)
        self._failures.append((child, cause))


_CHILD_PROGRAM = f"import json, sys; sys.path[:] = json.loads(sys.argv[3]); import {__name__} as m; m._run_child()"


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _report_path(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.traceback"


def _run_child() -> None:
    entry, folder = sys.argv[1], Path(sys.argv[2])
    faulthandler.enable()
    # The pipe moves off stdin, so that user code and its subprocesses cannot read from it.
    parent = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    launch = parent.readline()
    threading.Thread(target=_die_with_parent, args=(os.dup(parent.fileno()), folder), daemon=True).start()
    try:
        module, name = entry.split(":")
        function: Callable[[Any], None] = getattr(importlib.import_module(module), name)
        function(TypeAdapter(next(iter(get_type_hints(function).values()))).validate_json(launch))
    except BaseException:
        _report_path(folder, os.getpid()).write_text(traceback.format_exc())
        sys.stdout.flush()
        os._exit(1)  # a stuck thread must not keep a failed child alive


def _die_with_parent(pipe: int, folder: Path) -> None:
    os.read(pipe, 1)  # returns once the parent's end closes, however the parent ended
    shutil.rmtree(folder, ignore_errors=True)
    _kill_group(os.getpid())
