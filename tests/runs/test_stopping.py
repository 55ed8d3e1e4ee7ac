"""Only a second Ctrl-C stops a run without saving."""

import signal
import time

import pytest

from megatron_rl.errors import Interrupted
from megatron_rl.run.stopping import StopRequest


@pytest.fixture
def stop():
    request = StopRequest()
    request.at_once = False
    with request.listening():
        yield request


def forces(number):
    try:
        signal.raise_signal(number)
    except Interrupted:
        return True
    return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_a_launcher_also_forwards_stops_in_order(stop, monkeypatch, number):
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    assert [forces(number), forces(number)] == [False, False]
    with pytest.raises(Interrupted):
        stop.check()
    assert stop.orderly


def test_only_a_repeated_ctrl_c_forces(stop, monkeypatch):
    forced = []
    for second, number in enumerate([signal.SIGTERM, signal.SIGTERM, signal.SIGINT, signal.SIGTERM, signal.SIGINT]):
        monkeypatch.setattr(time, "monotonic", lambda: 100.0 + second)  # noqa: B023
        forced.append(forces(number))
    assert forced == [False, False, False, False, True]
    assert not stop.orderly
