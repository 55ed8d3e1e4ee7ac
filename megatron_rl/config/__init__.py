"""A run's one config: its schema, and reading it from YAML."""

from megatron_rl.config.loading import dump_config, load_config
from megatron_rl.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
