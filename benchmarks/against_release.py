"""`make bench`'s workloads here and in another checkout, in turns, so that a noisy host meets both alike.

python -m benchmarks.against_release --release FOLDER --gsm8k gsm8k_train.jsonl
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

PARTS = ("short", "long", "rollout")
# Each checkout measures itself, with functions that every release has.
_MEASURE = """
import sys
from pathlib import Path
from benchmarks import rollout_rate, whole_step, workloads

part, model, precision, gsm8k = sys.argv[1:]
problems = workloads.gsm8k_problems(Path(gsm8k))
workload = workloads.load_workload("long" if part == "long" else "short", model, precision, problems)
print(rollout_rate.rate_over_http(workload) if part == "rollout" else whole_step.time_ours(workload, 2).rate)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, required=True, help="a checkout of fa0658a")
    parser.add_argument("--gsm8k", type=Path, required=True, help="its training file as JSON Lines")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    checkouts = {"release": args.release.resolve(), "here": Path(__file__).resolve().parent.parent}
    for part in args.parts:
        rates: dict[str, list[float]] = {name: [] for name in checkouts}
        command = [sys.executable, "-c", _MEASURE, part, args.model, args.precision, str(args.gsm8k.resolve())]
        for name, folder in [*checkouts.items()] * args.rounds:
            output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)})
            rates[name].append(float(output.split()[-1]))
        listed = "; ".join(f"{name} {', '.join(f'{rate:.0f}' for rate in its)}" for name, its in rates.items())
        ratio = statistics.fmean(rates["here"]) / statistics.fmean(rates["release"])
        print(f"{part}: {listed} tokens/s; here / release = {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
