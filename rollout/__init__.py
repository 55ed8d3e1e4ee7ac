"""Scored groups of episodes from an OpenAI-style endpoint. `rollout.collector` is the way in."""

from rollout.environment import Environment, Step
from rollout.trajectory import Group, Message, Row, Trajectory, Turn

__all__ = ["Environment", "Group", "Message", "Row", "Step", "Trajectory", "Turn"]
