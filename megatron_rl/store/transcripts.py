"""Trajectories as JSON Lines: the files under rollouts/ and eval/."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from megatron_rl.store.records import DamagedFile, read_metrics, read_records
from rollout.trajectory import Group, Trajectory

_TRAJECTORY = TypeAdapter(Trajectory)


def rollouts_path(run: Path, step: int) -> Path:
    return run / "rollouts" / f"step_{step:06d}.jsonl"


def evaluation_path(run: Path, step: int) -> Path:
    return run / "eval" / f"step_{step:06d}.jsonl"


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
    for number, record in read_records(path):
        try:
            first = Group(record["group"], record["env"], record["task_id"], [], record.get("task", {}))
            groups.setdefault(first.index, first).trajectories.append(_TRAJECTORY.validate_python(record))
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFile(f"{path}, line {number}: not a trajectory: {error}") from error
    return list(groups.values())


def check_rollouts(run: Path, steps: Collection[int]) -> None:
    """Raises DamagedFile where a step's file has lost episodes: cut at the end of a line, it would still parse."""
    for row in read_metrics(run):
        if row["step"] in steps and (path := rollouts_path(run, row["step"])).exists():
            with path.open("rb") as file:
                whole = sum(line.rstrip().endswith(b"}") for line in file)
            if whole < (recorded := row.get("rollout/count") or 0):
                raise DamagedFile(f"{path} is cut short: it has {whole} of the {recorded} episodes in metrics.jsonl")
