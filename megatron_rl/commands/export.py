"""`megatron-rl export`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its newest")
    parser.add_argument("output", type=Path, help="the Hugging Face folder to create")


def run(args: argparse.Namespace) -> int:
    from megatron_rl.run.export import export_checkpoint

    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        raise ValueError(f"{args.output} exists and is not an empty folder")
    export_checkpoint(args.checkpoint, args.output)
    print(f"Wrote {args.output}")
    return 0
