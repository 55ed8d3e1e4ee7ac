"""Mode, host, login, project and name are those of W&B's own settings. No run here is opened online."""

import os
from unittest import mock

import pytest
import wandb
from click.testing import CliRunner
from wandb.cli.cli import cli
from wandb.sdk.lib.wbauth import write_netrc_auth

from megatron_rl import Config
from megatron_rl.monitors.dashboards import Dashboards
from megatron_rl.monitors.display import Display
from megatron_rl.store.folder import RunFolder
from tests.support.wandb_files import read_offline_history, read_records

KEY = "k" * 40
OWN_HOST = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def fresh_user(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.chdir(tmp_path)
    wandb.teardown()
    yield
    wandb.teardown()


def dashboards(**settings):
    config = Config(model=".", output_dir="mine", environments=[{"type": "arithmetic"}], wandb=settings)
    config.output_dir.mkdir(exist_ok=True)
    return Dashboards(config, RunFolder(config), Display(1).warn)


def opened_with(**settings):
    """What `wandb.init` is given, or None."""
    with mock.patch.object(wandb, "init") as init, dashboards(**settings):
        pass
    return init.call_args and init.call_args.kwargs


def log_in(host=None):
    """Stores the key where `wandb login` does."""
    write_netrc_auth(host=host or wandb.Settings().base_url, api_key=KEY)


def test_a_fresh_login_goes_online_and_none_stays_offline():
    assert opened_with()["mode"] == "offline"
    with pytest.raises(ValueError, match="there is no login"):
        opened_with(mode="online")
    log_in()
    assert opened_with()["mode"] == opened_with(mode="online")["mode"] == "online"


def test_the_login_must_be_for_the_host_in_the_settings_file(tmp_path):
    (tmp_path / "settings").write_text(f"[default]\nbase_url = {OWN_HOST}\n")
    log_in("https://api.wandb.ai")
    assert opened_with()["mode"] == "offline"
    log_in(OWN_HOST)
    assert opened_with()["mode"] == "online"


@pytest.mark.parametrize(("command", "mode"), [("offline", "offline"), ("disabled", None)])
def test_wandbs_commands_keep_a_user_with_a_login_from_uploading(monkeypatch, command, mode):
    assert CliRunner().invoke(cli, [command]).exit_code == 0
    wandb.teardown()
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert (opened_with() or {}).get("mode") == mode


def test_dryrun_is_offline(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", "dryrun")
    assert opened_with()["mode"] == "offline"


def test_the_config_names_a_run_and_otherwise_wandbs_variables_do(monkeypatch):
    def names(**settings):
        given = opened_with(**settings)
        return given["project"], given["name"]

    assert names() == ("megatron-rl", "mine")
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    monkeypatch.setenv("WANDB_NAME", "their run")
    assert names() == ("theirs", "their run")
    assert names(project="ours", name="our run") == ("ours", "our run")


def test_the_steps_that_a_resume_redoes_reach_wandb(tmp_path, monkeypatch):
    def resumed_after_step_4(init=wandb.init, **settings):
        run = init(**settings)
        run.log({"step": 4, "mean_reward": 0.0}, step=4, commit=True)
        return run

    monkeypatch.setattr(wandb, "init", resumed_after_step_4)
    with dashboards(mode="offline") as boards:
        for step in (3, 4, 5):
            boards.log({"step": step, "mean_reward": step / 10}, [], [])
    history = read_offline_history(tmp_path / "mine")
    assert [(row["step"], row["mean_reward"]) for row in history[1:]] == [(3, 0.3), (4, 0.4), (5, 0.5)]
    defined = [record.metric for record in read_records(tmp_path / "mine") if record.HasField("metric")]
    assert ("*", "step") in [(metric.glob_name, metric.step_metric) for metric in defined]
