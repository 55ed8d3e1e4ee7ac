"""GRPO training for language models: `train(load_config("config.yaml"))`."""

import traceback
from pathlib import Path

from megatron_rl.config import Config, load_config
from rl_base.runtime.errors import InputError, Interrupted, RunFailed

__all__ = ["Config", "InputError", "Interrupted", "RunFailed", "load_config", "train"]


def train(config: Config | str | Path) -> Path:
    """Trains or resumes, and returns the run's folder. Raises InputError for bad input, and otherwise RunFailed."""
    from megatron_rl.launch import run as launch

    config = config if isinstance(config, Config) else load_config(config)
    try:
        launch.train(config)
    except (InputError, RunFailed):
        raise
    except Exception as error:  # a library's own ValueError is no bad input
        raise RunFailed(traceback.format_exc()) from error
    return config.output_dir
