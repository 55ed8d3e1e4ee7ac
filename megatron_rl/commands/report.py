"""`megatron-rl report`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="a run's folder, which gets report.html")
    parser.add_argument("others", type=Path, nargs="*", metavar="OTHER_RUN", help="runs whose curves are overlaid")


def run(args: argparse.Namespace) -> int:
    from megatron_rl.report.page import write_report

    try:
        print(f"Wrote {write_report(args.run, args.others)}")
    except OSError as error:
        raise ValueError(f"{error.filename}: {error.strerror}") from error
    return 0
