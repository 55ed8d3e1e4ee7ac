#!/usr/bin/env bash
# sbatch --nodes=8 examples/scaling/slurm.sh examples/scaling/qwen3_30b_moe.yaml [key.sub=value ...]
# Submit from the checkout, on a file system that all hosts share. Submitting again resumes.
#SBATCH --job-name=megatron-rl
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

first_host="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export MASTER_ADDR="$first_host"

# Each task reads its own SLURM_NODEID, so that rank 0 is on the first host.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 bash -c 'exec .venv/bin/torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" --nproc-per-node="${SLURM_GPUS_ON_NODE:-8}" \
  --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" --shutdown-timeout=240 \
  train_rl.py "$@"' torchrun "$@"
