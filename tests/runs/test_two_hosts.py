"""Two hosts, as two torchrun agents on loopback. Each has a rank and an engine of its own."""

import json
import socket
import urllib.request
from contextlib import ExitStack

import psutil
import pytest

from megatron_rl.store.records import read_metrics
from tests.support.training import hold, start_training, train_here, write_config

pytestmark = pytest.mark.all_layouts


@pytest.fixture
def start_hosts():
    def start(config):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = ("-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}")
        for rank in range(2):
            launcher = (*torchrun, "--local-addr=127.0.0.1", f"--node-rank={rank}")
            hosts.append(stack.enter_context(start_training(config, launcher=launcher)))
        return hosts

    hosts = []
    with ExitStack() as stack:
        yield start
        for host in hosts:  # killing an agent would leave its rank running
            for rank in psutil.Process(host.process.pid).children() if host.process.poll() is None else ():
                rank.kill()


@pytest.mark.parametrize("lag", [0, 2])
def test_both_hosts_generate_and_train_as_one_rank_does(babbler, tmp_path, start_hosts, lag):
    settings = {"parallel": {"data": 2}, "rollout": {"lag": lag}, "trainer": {"verify_handoff": True}}
    config = write_config(tmp_path, babbler, checkpoint={"every": 2}, **settings)
    hold(config, 12)
    first, second = hosts = start_hosts(config)
    for host in hosts:
        host.wait_for_step(2)

    def versions():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(health) as reply:
            return [engine["weight_version"] for engine in json.load(reply)["engines"]]

    health = f"{first.addresses['url']}/health"
    first.wait_for(lambda: versions() == [2 if lag else 3] * 2)
    hold(config)
    assert (first.exit_status(), second.exit_status()) == (0, 0), first.output + second.output
    assert first.leftovers() == second.leftovers() == []

    rows = read_metrics(first.run)[1:]
    assert max(row["max_inf_train_logprob_abs_diff"] for row in rows if not row["max_policy_staleness"]) < 1e-4
    alone = train_here(config, "parallel={}", f"replay={first.run}", f"output_dir={tmp_path / 'alone'}")
    for ours, theirs in zip(rows, read_metrics(alone)[1:], strict=True):
        assert ours["grad-norm"] == pytest.approx(theirs["grad-norm"], rel=1e-3)


def test_a_host_that_falls_silent_ends_the_other(babbler, tmp_path, start_hosts):
    config = write_config(tmp_path, babbler, parallel={"data": 2}, faults={"silent_seconds": 10})
    hold(config, 4)
    first, second = start_hosts(config)
    first.wait_for_step(1)
    [rank] = psutil.Process(second.process.pid).children()
    rank.suspend()
    assert first.exit_status(60) != 0
    assert "has not heard from rank 1 for 10 s" in first.output
    assert first.leftovers() == []
