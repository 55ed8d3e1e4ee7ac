#!/usr/bin/env bash
# Installs HEAD as a wheel, a source package and a git URL. Each trains the demo and reports, from an empty folder.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT

git clone --quiet "$checkout" "$scratch/clone"
"$checkout/.venv/bin/python" -m build --outdir "$scratch/dist" "$scratch/clone" > /dev/null
"$checkout/.venv/bin/python" -m venv "$scratch/venv"
export PATH="$scratch/venv/bin:$PATH"

for source in "$scratch"/dist/*.whl "$scratch"/dist/*.tar.gz "git+file://$scratch/clone"; do
  echo "== $source"
  pip install --quiet --constraint "$checkout/constraints.txt" "$source"
  cd "$(mktemp -d "$scratch/empty.XXXX")"
  # A cache of its own, so that the kernels are built from what was installed.
  HF_HOME="${HF_HOME:-$HOME/.cache/huggingface}" XDG_CACHE_HOME="$PWD/cache" \
    megatron-rl train "$checkout/examples/demo.yaml" "$@"
  test -s runs/demo/report.html
  ls cache/megatron-rl/{engine,trainer}-*.so
  pip uninstall --quiet --yes megatron-rl
done
