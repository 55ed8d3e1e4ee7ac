"""Turns Ctrl-C and SIGTERM into an `Interrupted` at a moment when the run can be saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_rl.errors import Interrupted


class StopRequest:
    def __init__(self) -> None:
        self.at_once = True  # while there is nothing to save
        self.deferred = False  # while the weights are ahead of what a checkpoint could describe
        self.orderly = False  # it stopped at such a moment, and not wherever a signal found it
        self._signal_number: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def check(self) -> None:
        if self._signal_number and not self.deferred:
            self.orderly = True
            raise Interrupted(self._signal_number)

    def _on_signal(self, number: int, _: object) -> None:
        repeated, self._signal_number = self._signal_number is not None, number
        if repeated or self.at_once:
            raise Interrupted(number)
        sys.stderr.write("\nStopping at the next safe point. Interrupt again to stop without saving.\n")
