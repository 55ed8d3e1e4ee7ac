"""A false clock for one module."""

import time
from unittest.mock import Mock


def set_clock(monkeypatch, module, monotonic):
    """Patching `time` itself would also move the clock of shared fixtures' threads, and stop their heartbeats."""
    monkeypatch.setattr(f"{module}.time", Mock(wraps=time, monotonic=monotonic))
