"""`megatron-rl export`."""

import argparse
from pathlib import Path

from rl_base.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its newest")
    parser.add_argument("output", type=Path, help="the Hugging Face folder to create")


def run(args: argparse.Namespace) -> int:
    from megatron_rl.store.checkpoint_export import export_checkpoint

    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        raise InputError(f"{args.output} exists and is not an empty folder")
    export_checkpoint(args.checkpoint, args.output)
    print(f"Wrote {args.output}")
    return 0
