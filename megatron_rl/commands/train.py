"""`megatron-rl train`, which is also `python train_rl.py`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value", help="settings that replace the file's")
    parser.add_argument("--check", action="store_true", help="validate, print the resolved config, load no weights")


def run(args: argparse.Namespace) -> int:
    from megatron_rl.config import dump_config, load_config

    config = load_config(args.config, args.overrides)
    if args.check:
        from megatron_rl.run.preflight import check_config

        check_config(config)
        print(dump_config(config), end="")
    else:
        from megatron_rl.run.launch import train

        train(config)
    return 0
