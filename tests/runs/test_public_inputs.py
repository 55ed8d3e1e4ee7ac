"""Runs on files that are not ours: Megatron-LM's own config, and GSM8K."""

import os
from pathlib import Path

import pytest
import yaml

from megatron_rl.cli import main
from megatron_rl.store.folder import read_metrics
from tests.support.training import ROOT, read_rollouts, start_training
from tests.support.upstream import write_test_files

pytestmark = pytest.mark.public_data


@pytest.fixture
def upstream():
    return Path(os.environ["UPSTREAM_CONFIGS"]) / "gpt_grpo_basic_function" / "model_config.yaml"


def test_upstreams_config_passes_the_check_unchanged(upstream, capsys):
    assert main(["train", str(upstream), "--check"]) == 0
    output = capsys.readouterr()
    config = yaml.safe_load(output.out)
    assert (config["steps"], config["parallel"]["tensor"], config["parallel"]["pipeline"]) == (3, 2, 4)
    assert "is missing on this machine" in output.err
    notes = " ".join(line for line in output.out.splitlines() if line[0] == "#").replace(",", " ").replace(":", " ")
    assert all(
        flag in notes.split() + output.err.split() for flag in yaml.safe_load(upstream.read_text())["MODEL_ARGS"]
    )


def test_upstreams_config_runs_when_shrunk(upstream, tmp_path):
    write_test_files(tmp_path)
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 260}
    overrides = [f"architecture.{key}={value}" for key, value in sizes.items()]
    overrides += [f"model={tmp_path / 'tokenizer'}", "parallel.pipeline=2", f"output_dir={tmp_path / 'run'}"]
    overrides += [f"environments.0.train={tmp_path / 'countdown.jsonl'}", "rollout.max_tokens=16"]
    with start_training(upstream, *overrides) as training:
        assert training.exit_status() == 0, training.output
        assert "No effect here: --refit-method" in training.output
    assert [row["step"] for row in read_metrics(training.run)] == [0, 1, 2, 3]
    assert [len(training.addresses["pids"][role]) for role in ("trainer", "engine")] == [4, 1]


def test_the_gsm8k_example_trains(tmp_path):
    data = Path(os.environ["PUBLIC_DATA"]) / "gsm8k_train.jsonl"
    overrides = [f"environments.0.train={data}", f"output_dir={tmp_path}", "steps=1", "eval.prompts=2"]
    overrides += [
        "rollout.prompts_per_step=2",
        "rollout.max_tokens=48",
        "checkpoint.every=0",
        "grpo.entropy_weight=0.01",
    ]
    with start_training(ROOT / "examples" / "gsm8k.yaml", *overrides, env={"OMP_NUM_THREADS": "2"}) as training:
        assert training.exit_status() == 0, training.output
    assert read_metrics(tmp_path)[1]["grad-norm"] > 0
    assert all(
        rollout["reward"] is not None and "####" in rollout["task"]["answer"] for rollout in read_rollouts(tmp_path, 1)
    )
