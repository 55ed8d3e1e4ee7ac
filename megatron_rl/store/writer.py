"""Writes files on a thread, so that training does not wait for them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Writes happen in the order given, and none after one that failed. `check` and `wait` raise that failure."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._last: Future[None] | None = None

    def submit(self, write: Callable[[], None]) -> None:
        earlier = self._last

        def write_unless_failed() -> None:
            if earlier:
                earlier.result()
            write()

        self._last = self._thread.submit(write_unless_failed)

    def check(self) -> None:
        if self._last and self._last.done():
            self._last.result()

    def wait(self) -> None:
        if self._last:
            self._last.result()

    def close(self) -> None:
        """Lets the writes finish. It raises nothing, so that it cannot hide the error that ends a run."""
        self._thread.shutdown()
