"""Megatron RL's model_config.yaml and command line, translated into our config."""
