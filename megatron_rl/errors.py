"""How a run ends early. A bad config or input is a ValueError."""

import signal


class RunFailed(RuntimeError):
    """The run cannot go on, for the reason in the message."""


class Interrupted(BaseException):
    """SIGINT or SIGTERM arrived. Like KeyboardInterrupt, no `except Exception` may swallow it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Interrupted by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number
