import argparse

import datasets
import pytest
import torch
import yaml

from megatron_rl.cli import main
from megatron_rl.config import load_config
from megatron_rl.config.upstream.flags import FLAGS
from rollout.builtin import megatron_rewards
from tests.support.upstream import CASE, write_test_files


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FILES", str(write_test_files(tmp_path)))
    return tmp_path


@pytest.fixture
def check(files, capsys):
    def run(*words, status=0):
        assert main(["train", *map(str, words), "--check"]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


def resolved(output):
    return yaml.safe_load(output.out)


def test_megatrons_defaults_and_formulas_hold(check):
    config = resolved(check(CASE))
    expected = {"clip_low": 0.01, "clip_high": 0.01, "kl_beta": 0.001, "mini_batches": 2, "loss_mean": "sequences"}
    expected |= {"entropy": "sampled_token", "importance": "none"}
    assert {key: config["grpo"][key] for key in expected} == expected
    assert (config["steps"], config["seed"], config["precision"]) == (3, 1234, "fp32")
    assert [config["optimizer"][key] for key in ("schedule", "decay_steps", "weight_decay")] == ["linear", 3, 0.01]
    assert config["rollout"]["group_size"] == 4
    assert [config["architecture"][key] for key in ("model_type", "head_dim")] == ["qwen3", 16]


def test_every_flag_is_accounted_for_and_the_output_is_a_config(check, files):
    output = check(CASE)
    notes = [line.replace(",", " ").replace(":", " ").split() for line in output.out.splitlines() if line[0] == "#"]
    for flag in yaml.safe_load(CASE.read_text())["MODEL_ARGS"]:
        assert sum(flag in note for note in notes) == 1, flag
    (files / "ours.yaml").write_text(output.out)
    assert load_config(files / "ours.yaml") == load_config(CASE)


@pytest.mark.parametrize("name", [name for name, rule in FLAGS.items() if rule.sets and rule.kind is not str])
def test_a_plain_flag_reaches_its_key(check, name):
    rule = FLAGS[name]
    special = {"hidden-size": 96, "max-position-embeddings": 999, "inference-dynamic-batching-block-size": 32}
    special |= {"min-lr": 1e-5, "grpo-prompts-per-step": 6, "num-attention-heads": 8}
    value = special.get(name, {bool: True, int: 2, float: 0.125}[rule.kind])
    needed = ["--num-experts", "4"] if name == "expert-model-parallel-size" else []
    found = resolved(check(CASE, *needed, f"--{name}", *([] if value is True else [value])))
    for key in rule.sets.split("."):
        found = found[key]
    assert found == value


def test_flags_stand_alone_and_overrides_come_last(check, files):
    flags = ["--langrl-env-config", CASE.with_name("env_config.yaml"), "--train-samples=640", "--lr", "3e-6", "--bf16"]
    flags += ["--rl-partial-rollouts", "--rl-max-inflight-requests", "192", "--no-rl-use-sequence-packing"]
    config = resolved(check("model=HuggingFaceTB/SmolLM2-135M-Instruct", *flags, "grpo.kl_beta=0"))
    assert (config["steps"], config["architecture"], config["grpo"]["kl_beta"]) == (5, None, 0)
    assert (config["rollout"]["lag"], config["rollout"]["partial"], config["optimizer"]["lr"]) == (2, True, 3e-6)
    assert resolved(check(CASE, "MODEL_ARGS.--num-layers=3"))["architecture"]["num_hidden_layers"] == 3


def test_overrides_reach_what_is_derived_from_the_flags(check, files, monkeypatch):
    monkeypatch.chdir(files)
    (files / "here.jsonl").write_text((files / "countdown.jsonl").read_text())
    overrides = [
        "output_dir=x",
        "eval.every=1",
        "grpo.algorithm=dapo",
        "optimizer.lr=0.5",
        "environments.0.train=here.jsonl",
    ]
    output = check(CASE, "--save-interval", "2", *overrides)
    config = resolved(output)
    assert (config["checkpoint"]["every"], config["grpo"]["refills"], config["grpo"]["clip_high"]) == (1, 4, 0.28)
    assert [config["environments"][0][key] for key in ("holdout", "train")] == [32, str(files / "here.jsonl")]
    assert "No effect here: --lr: an override replaces it" in output.out
    assert "the weights are random" in output.err


def test_the_ranks_that_are_left_become_data_parallel(check, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert resolved(check(CASE, "--tensor-model-parallel-size", "2", "parallel.pipeline=2"))["parallel"]["data"] == 2
    layout = resolved(check(CASE, "--context-parallel-size", "2"))["parallel"]
    assert (layout["context"], layout["data"]) == (2, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--grpo-group-sise 2", "did you mean --grpo-group-size?"),
        ("--hidden-dropout 0.1", "--hidden-dropout: 0.1 is not implemented"),
        ("--fp16", "use --bf16"),
        ("--swiglu false", "--swiglu: is required"),
        ("--lr fast", "--lr: expected a number"),
        ("--lr -1", "--lr: optimizer.lr: Input should be greater"),
        ("--seed", "--seed needs a value"),
        ("--rl-generation-lag 0.5", "whole steps"),
        ("--rl-use-sequence-packing", "add --calculate-per-token-loss"),
        ("--global-batch-size 3", "must hold whole groups"),
        ("--load elsewhere", "add --finetune"),
        ("--no-perform-rl-step", "cannot be turned off"),
        ("--kv-channels 15", "head_dim must be even"),
        ("--num-query-groups 0", "num_key_value_heads must be a whole number above 0"),
        ("--num-experts 4 --moe-router-topk 9", "num_experts_per_tok must be"),
        ("architecture.hidden_size=null", "hidden_size must be a whole number"),
        ("architecture.num_layers=4", "did you mean num_hidden_layers?"),
        ("--load . --finetune", "is no torch_dist checkpoint"),
        ("--add-qkv-bias", "no implemented architecture"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_the_reason(check, words, message):
    assert message in check(CASE, *words.split(), status=2).err


def test_missing_files_are_warnings_in_a_check_and_errors_in_a_run(check, monkeypatch, capsys):
    monkeypatch.delenv("TEST_FILES")
    warnings = check(CASE).err
    assert "${TEST_FILES} is not set" in warnings
    assert warnings.count("is missing on this machine") == 2
    assert main(["train", str(CASE)]) == 2
    assert "--tokenizer-model: model: there is no folder" in capsys.readouterr().err


def test_the_checkpoints_own_arguments_win(check, files):
    folder = files / "saved" / "iter_0000007"
    folder.mkdir(parents=True)
    (folder.parent / "latest_checkpointed_iteration.txt").write_text("7")
    (folder / ".metadata").touch()
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "common_backend": "torch"}')
    stored = argparse.Namespace(num_layers=5, rotary_base=500, qk_layernorm=False, add_bias_linear=False, lr=1.0)
    torch.save({"args": stored}, folder / "common.pt")
    config = resolved(check(CASE, "--load", folder.parent, "--finetune", "--use-checkpoint-args"))
    assert [config["architecture"][key] for key in ("num_hidden_layers", "rope_theta", "model_type")] == [
        5,
        500,
        "llama",
    ]
    assert config["optimizer"]["lr"] == 1e-3

    # Megatron-LM's own progress in the folder to save to is never ignored.
    resuming = (CASE, "--load", folder.parent, "--save", folder.parent, "--use-checkpoint-args")
    assert "add --finetune" in check(*resuming, status=2).err
    torch.save({"args": argparse.Namespace(rotary_interleaved=True)}, folder / "common.pt")
    assert "--rotary-interleaved: it is not implemented" in check(*resuming, "--finetune", status=2).err
    (folder / "common.pt").write_text("cut off")
    assert "is damaged" in check(*resuming, "--finetune", status=2).err


def test_agents_are_translated_or_refused(check, files):
    rows = datasets.Dataset.from_dict({"question": ["1 + 1?"], "answer": ["#### 2"]})
    rows.save_to_disk(files / "saved")
    (files / "cache").mkdir()
    next((files / "saved").glob("*.arrow")).rename(files / "cache" / "gsm8k-train.arrow")
    (files / "cache" / "dataset_info.json").write_text("{}")
    agent = {"agent_type": "GSM8KAgent", "agent_args": {"dataset_file": str(files / "cache"), "format_reward": 0.5}}

    def with_agent(entry, status):
        (files / "agents.yaml").write_text(yaml.safe_dump([entry]))
        return check(CASE, "--langrl-env-config", files / "agents.yaml", status=status)

    [environment] = resolved(with_agent(agent, 0))["environments"]
    assert [(it["function"][-7:], it["weight"]) for it in environment["rewards"]] == [("correct", 1), ("s:wrong", 0.5)]
    assert "line 1: agent_type AIMEAgent is not translated" in with_agent({"agent_type": "AIMEAgent"}, 2).err
    assert "agent_args.shots of GSM8KAgent is unknown" in with_agent(agent | {"agent_args": {"shots": 2}}, 2).err


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("So:\n<answer>(7 - 2) * 3</answer>", 1),
        ("<answer>1</answer> or <answer> 3 * (7 - 2) </answer>", 1),
        ("<answer>(7 - 2) * 3</answer>\n", 0),
        ("<answer>5 * 3</answer>", 0.1),
        ("<answer>(7 - 2) * 3 = 15</answer>", 0.1),
        ("<answer>7 + 2 + 3</answer>", 0.1),
        ("<answer>7 ** 2 ** 3</answer>", 0.1),
    ],
)
def test_megatrons_countdown_reward(reply, reward):
    assert megatron_rewards.countdown(reply, {"nums": [2, 3, 7], "target": 15}) == reward


@pytest.mark.parametrize(
    ("reply", "finish_reason", "outcome"),
    [
        ("\\boxed{18} ", "stop", "correct"),
        ("\\boxed{3} <answer>18</answer>", "stop", "correct"),
        ("$\\boxed{18}$.", "stop", "correct_with_trailing_text"),
        ("\\boxed{18}", "length", "wrong"),
        ("\\boxed{17}", "stop", "wrong"),
        ("18", "stop", "unanswered"),
    ],
)
def test_megatrons_gsm8k_outcomes(reply, finish_reason, outcome):
    for name in ("correct", "correct_with_trailing_text", "wrong", "unanswered"):
        assert getattr(megatron_rewards, name)([reply], ["#### 18"], [finish_reason]) == [name == outcome]
