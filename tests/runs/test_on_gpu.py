"""Whole runs on a GPU, with CUDA graphs, Triton and the hand-off through CUDA IPC."""

import pytest
import torch

from megatron_rl.store.folder import read_metrics
from tests.support.training import start_training, write_config


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, under make gpu-check")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.15)])
def test_a_run_learns_and_trainer_and_engine_agree(babbler, tmp_path, precision, tolerance):
    settings = {"trainer": {"offload_optimizer": True}, "checkpoint": {"every": 4}}
    with start_training(
        write_config(tmp_path, babbler, device="cuda", precision=precision, steps=8, **settings)
    ) as run:
        assert run.exit_status(800) == 0, run.output
    steps = read_metrics(run.run)[1:]
    assert steps[-1]["mean_reward"] > steps[0]["mean_reward"] + 0.2
    assert max(row["max_inf_train_logprob_abs_diff"] or 0 for row in steps) < tolerance
