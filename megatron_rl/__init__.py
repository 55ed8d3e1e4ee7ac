"""GRPO training for language models: `train(load_config("config.yaml"))`."""

from pathlib import Path

from megatron_rl.config import Config, load_config
from rl_base.runtime.errors import Interrupted, RunFailed

__all__ = ["Config", "Interrupted", "RunFailed", "load_config", "train"]


def train(config: Config | str | Path) -> Path:
    """Trains or resumes, and returns the run's folder. Raises ValueError for bad input, and otherwise RunFailed."""
    from megatron_rl.launch import run as launch
    from rl_base.runtime.processes import ChildFailed

    config = config if isinstance(config, Config) else load_config(config)
    try:
        launch.train(config)
    except ChildFailed as failure:
        raise RunFailed(str(failure)) from failure
    return config.output_dir
