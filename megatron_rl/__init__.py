"""GRPO training for language models: `train(load_config("config.yaml"))`."""

from pathlib import Path

from megatron_rl.config import Config, load_config
from rl_base.runtime.errors import InputError, Interrupted, RunFailed

__all__ = ["Config", "InputError", "Interrupted", "RunFailed", "load_config", "train"]


def train(config: Config | str | Path) -> Path:
    """Trains or resumes, and returns the run's folder. Raises InputError for bad input, and otherwise RunFailed."""
    from megatron_rl.launch import run as launch

    config = config if isinstance(config, Config) else load_config(config)
    launch.train(config)
    return config.output_dir
