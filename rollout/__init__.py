"""Scored groups of episodes from an OpenAI-style endpoint. `rollout.collector` is the way in."""

import importlib
from typing import TYPE_CHECKING, Any

from rollout.environment import Environment, Step
from rollout.rows import Message, Row

if TYPE_CHECKING:
    from rollout.trajectory import Group, Trajectory, Turn

__all__ = ["Environment", "Group", "Message", "Row", "Step", "Trajectory", "Turn"]


def __getattr__(name: str) -> Any:
    """These need NumPy, which reading a config and starting a grader do without."""
    if name not in ("Group", "Trajectory", "Turn"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("rollout.trajectory"), name)
