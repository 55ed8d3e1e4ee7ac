"""Where a step's time went, and which of trainer and engine waited for the other."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rollout.metrics import Metrics


class StepTimer:
    def __init__(self) -> None:
        self._engine_seconds = 0.0
        self._since_hand_off: list[tuple[float, float]] = []  # each step's seconds and generated tokens
        self.begin_step()

    def begin_step(self) -> None:
        self._started = time.perf_counter()
        self._seconds = {"rollout": 0.0, "update": 0.0, "refit": 0.0}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - started

    def end_step(self, metrics: Metrics, engine_seconds: float | None) -> Metrics:
        """`engine_seconds` is the engine's busy time so far, which it tells only in a step with a hand-off."""
        elapsed = time.perf_counter() - self._started
        self._since_hand_off.append((elapsed, metrics["tokens/generated"] or 0))
        idle = rate = None
        if engine_seconds is not None:
            busy, steps = engine_seconds - self._engine_seconds, len(self._since_hand_off)
            seconds, tokens = map(sum, zip(*self._since_hand_off, strict=True))
            idle, rate = min(max(seconds - busy, 0), seconds) / steps, tokens / busy if busy > 0 else None
            self._engine_seconds, self._since_hand_off = engine_seconds, []
        return {
            **{f"time/{phase}": seconds for phase, seconds in self._seconds.items()},
            "time/step": elapsed,
            "time/trainer_idle": self._seconds["rollout"],
            "time/engine_idle": idle,
            "engine/tokens_per_busy_second": rate,
        }
