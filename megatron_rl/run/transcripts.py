"""Trajectories as JSON Lines: the files under rollouts/ and eval/."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rollout.trajectory import Group, Trajectory

_TRAJECTORY = TypeAdapter(Trajectory)


def rollouts_path(run: Path, step: int) -> Path:
    return run / "rollouts" / f"step_{step:06d}.jsonl"


def format_groups(groups: list[Group], advantages: list[list[float]] | None = None) -> str:
    lines = []
    for number, group in enumerate(groups):
        for member, trajectory in enumerate(group.trajectories):
            record: dict[str, Any] = {
                "env": group.env,
                "task_id": group.task_id,
                "group": group.index,
                "reward": trajectory.reward,
            }
            if advantages is not None:
                record["advantage"] = advantages[number][member]
            record |= {"task": group.task, **_TRAJECTORY.dump_python(trajectory, mode="json")}
            lines.append(json.dumps(record) + "\n")
    return "".join(lines)


def read_groups(path: Path) -> list[Group]:
    groups: dict[int, Group] = {}
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        try:
            record = json.loads(line)
            first = Group(record["group"], record["env"], record["task_id"], [], record.get("task", {}))
            groups.setdefault(first.index, first).trajectories.append(_TRAJECTORY.validate_python(record))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path}, line {number}: not a trajectory: {error}") from error
    return list(groups.values())
