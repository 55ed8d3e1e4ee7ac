"""Times whole training steps, ours and TRL's. Each side's rate is that of its fastest step."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import yaml

from benchmarks import workloads
from benchmarks.processes import TRAIN, run_watched
from benchmarks.workloads import GROUP_SIZE, Workload
from megatron_rl.store.folder import read_metrics

# The allocator settings that we make for ourselves. They save TRL up to a third of its time.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_TOP_PAD_": str(2**28)}
_KEEP_FREED_MEMORY["THP_MEM_ALLOC_ENABLE"] = "1"


@dataclass(frozen=True)
class StepTiming:
    step: dict[str, float]  # under our metric names
    peak_gib: float
    trainer_peak_gib: float
    estimated_gib: float | None = None  # by `--check`

    @property
    def rate(self) -> float:
        return _rate(self.step)

    def __str__(self) -> str:
        phases = ", ".join(f"{name} {self.step[f'time/{name}']:.1f} s" for name in ("rollout", "update", "step"))
        estimate = f" (estimated: {self.estimated_gib:.2f})" if self.estimated_gib else ""
        return f"{self.rate:.1f} tokens/s ({phases}), peak PSS {self.peak_gib:.2f} GiB{estimate}"


def time_ours(workload: Workload, steps: int, *overrides: str) -> StepTiming:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "prompts.jsonl").write_text("".join(json.dumps({"question": p}) + "\n" for p in workload.prompts))
        reward = f"{workloads.__file__}:checksum_reward"
        rollout = {"prompts_per_step": workload.prompts_per_step, "max_tokens": workload.max_tokens}
        config = {
            "model": workload.model,
            "precision": workload.precision,
            "output_dir": str(folder / "run"),
            "steps": steps,
            "environments": [{"train": "prompts.jsonl", "reward": reward, "shuffle": False}],
            "rollout": rollout | {"group_size": GROUP_SIZE},
            "optimizer": {"lr": 1e-6},
            "checkpoint": {"every": 0},
            "wandb": {"mode": "offline"},
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        command = [*TRAIN, str(folder / "config.yaml"), *overrides]
        estimate = None
        if not torch.cuda.is_available():  # there it is of the GPU's memory, and the peak is the host's
            estimate = float(subprocess.check_output([*command, "--check"], text=True).split()[-1])
        finished, steps_taken = run_watched(command), read_metrics(folder / "run")[1:]
        if any(step["tokens/trained"] != step["tokens/generated"] for step in steps_taken):
            raise RuntimeError("some samples were left out of an update, so its rate would flatter us")
        return StepTiming(max(steps_taken, key=_rate), finished.peak_gib, finished.own_peak_gib, estimate)


def time_trl(workload: Workload, steps: int, micro_batch: int) -> StepTiming:
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch) / "job.json"
        job.write_text(json.dumps({"workload": asdict(workload), "steps": steps, "micro_batch": micro_batch}))
        finished = run_watched([sys.executable, "-m", "benchmarks.trl_peer", str(job)], os.environ | _KEEP_FREED_MEMORY)
        return StepTiming(max(read_metrics(job.parent), key=_rate), finished.peak_gib, finished.own_peak_gib)


def _rate(step: dict[str, float]) -> float:
    return step["tokens/generated"] / step["time/step"]
