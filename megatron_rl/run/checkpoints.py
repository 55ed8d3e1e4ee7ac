"""Checkpoints: Megatron's files, and beside them all else that a resume needs.

A checkpoint is written under a draft name and renamed when whole, and older ones go only after that.
"""

import datetime
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from inference_server.config import Precision
from megatron_rl.config import Config
from megatron_rl.errors import RunFailed
from megatron_rl.run.rollout_worker import Batch

FORMAT = 1
_STATE, _MANIFEST = "state.json", "manifest.json"

# These may differ on resume: they say how far, how fast or where the run goes, not what it computes.
_FREE_KEYS = (
    *("steps", "output_dir", "device", "eval", "checkpoint", "faults", "wandb", "tensorboard", "parallel", "trainer"),
    *("optimizer.max_skipped_steps", "rollout.grader_seconds", "rollout.grader_workers", "rollout.max_unscored_share"),
    *("inference.host", "inference.port", "inference.zmq_port", "inference.served_name", "inference.tensor"),
    *("inference.block_size", "inference.num_blocks", "inference.memory_share", "inference.batch_tokens"),
    *("inference.max_requests", "inference.max_body_bytes", "inference.drain_seconds", "inference.cuda_graphs"),
    *("replay", "inference.replicas", "inference.devices"),
)


@dataclass(frozen=True)
class RunState:
    """Tasks and seeds follow from the step, so the step is also the data cursor."""

    step: int
    run_id: str
    template_date: datetime.date
    config: dict[str, Any]
    precision: Precision  # what `auto` came to
    fingerprints: dict[str, str]
    owed: list[Batch]  # later steps' groups, which earlier weights generated


class Checkpoints:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config = folder, config

    def path(self, step: int) -> Path:
        return self._folder / f"step_{step:06d}"

    def newest_state(self) -> RunState | None:
        """Raises ValueError where the newest checkpoint is damaged, or the config cannot continue it."""
        if not (found := list_checkpoints(self._folder)):
            return None
        state = read_state(found[-1])
        before, now = dict(_flatten(state.config)), dict(_flatten(self._config.model_dump(mode="json")))
        # A key that only one side has is a setting of another version, or comes with a change that is listed.
        changes = [
            f"  {key} was {before[key]!r} and is {now[key]!r}"
            for key in before
            if key in now and before[key] != now[key] and not f"{key}.".startswith(tuple(f"{k}." for k in _FREE_KEYS))
        ]
        if self._config.steps < state.step:
            changes.append(f"  steps is {self._config.steps}, but {state.step} are done")
        if changes:
            raise ValueError(
                "\n".join([f"cannot resume {found[-1]}; undo this or choose another output_dir:", *changes])
            )
        return state

    def save(self, state: RunState, save_tensors: Callable[[Path], None]) -> None:
        draft, final = self._folder / "draft", self.path(state.step)
        if final.exists():
            return
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            save_tensors(draft)
            (draft / _STATE).write_bytes(TypeAdapter(RunState).dump_json(state))
            checksums = {path.name: _checksum(path) for path in sorted(draft.iterdir())}
            (draft / _MANIFEST).write_text(json.dumps({"format": FORMAT, "crc32": checksums}))
            for path in [*draft.iterdir(), draft]:
                _flush(path)
            draft.rename(final)
            _flush(self._folder)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise RunFailed(f"{final} could not be written, and earlier checkpoints are intact: {error}") from error
        for old in list_checkpoints(self._folder)[: -self._config.checkpoint.keep]:
            shutil.rmtree(old.rename(draft))  # renamed first, so that a crash leaves no half of one


def list_checkpoints(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("step_*") if path.name.removeprefix("step_").isdecimal()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))


def find_checkpoint(path: Path) -> Path | None:
    """`path` itself, or the newest checkpoint of the run in it."""
    if (path / _MANIFEST).exists() and (path / _STATE).exists():
        return path
    return next(reversed(list_checkpoints(path / "checkpoints") or list_checkpoints(path)), None)


def read_state(checkpoint: Path) -> RunState:
    try:
        manifest = json.loads((checkpoint / _MANIFEST).read_text())
        if manifest["format"] <= FORMAT:
            for name, checksum in manifest["crc32"].items():
                if _checksum(checkpoint / name) != checksum:
                    raise ValueError(f"{name} is not as it was written")
            return TypeAdapter(RunState).validate_json((checkpoint / _STATE).read_bytes())
    except (OSError, ValueError, KeyError, TypeError) as error:
        earlier = [path.name for path in list_checkpoints(checkpoint.parent) if path.name < checkpoint.name]
        advice = f"; move it away to resume from {earlier[-1]}" if earlier else ""
        raise ValueError(f"the checkpoint {checkpoint} is damaged ({error}){advice}") from error
    raise ValueError(f"{checkpoint} has format {manifest['format']}, which needs a newer megatron-rl")


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Settings by dotted key. What lies within one setting of a section stays whole."""
    if key == "environments":
        yield "the number of environments", len(value)
        value = dict(enumerate(value))
    depth = 2 if key.startswith("environments") else 0 if key == "architecture" else 1
    if isinstance(value, dict) and key.count(".") < depth:
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}" if key else name)
    else:
        yield key, value


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
