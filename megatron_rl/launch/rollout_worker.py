"""The process in which environments and graders run, and what it says to the trainer. It imports no torch."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import zmq.asyncio

from inference_server.transport.auth import api_key_from_environment
from megatron_rl.algorithm.advantages import has_spread
from megatron_rl.config import Config
from megatron_rl.monitors.statistics import sampling_metrics
from rl_base.runtime.codec import Codec
from rl_base.runtime.processes import ChildFailed
from rl_base.runtime.supervised import WATCHDOG
from rl_base.runtime.terminal import log_to_terminal
from rollout.collector import Collector
from rollout.compact import CompactGroup
from rollout.concurrency import all_or_cancel
from rollout.endpoint import EndpointError
from rollout.health import TooManyUnscored
from rollout.trajectory import Group

# Refills take their tasks from far along the same endless order, so no step's tasks depend on another's rewards.
_FIRST_REFILL = 2**40
_STALL_SECONDS = 300


@dataclass(frozen=True)
class WorkerLaunch:
    config: Config
    address: str
    resumed: dict[str, str] | None = None  # the fingerprints in the checkpoint that the run goes on from


@dataclass(frozen=True)
class Loaded:
    fingerprints: dict[str, str]


@dataclass(frozen=True)
class Refused:
    """A data file or the user's code could not be loaded."""

    reason: str


@dataclass(frozen=True)
class Connect:
    url: str


@dataclass(frozen=True)
class Collect:
    step: int | None  # None: the held-out tasks


@dataclass(frozen=True)
class Batch:
    step: int | None
    groups: list[CompactGroup]
    metrics: dict[str, int | float] = field(default_factory=dict)


CODEC: Codec[Any] = Codec(Loaded | Refused | Connect | Collect | Batch)


def main(launch: WorkerLaunch) -> None:
    log_to_terminal("warning")
    try:
        asyncio.run(_work(launch))
    except ExceptionGroup as errors:
        if isinstance(first := errors.exceptions[0], EndpointError | TooManyUnscored):
            raise ChildFailed(str(first)) from first
        raise


async def _work(launch: WorkerLaunch) -> None:
    config = launch.config
    trainer = zmq.asyncio.Context.instance().socket(zmq.PAIR)
    trainer.connect(launch.address)
    try:
        collector = Collector(
            config.environments, config.rollout, config.eval, config.seed, config.steps, launch.resumed
        )
    except ValueError as error:
        await trainer.send(CODEC.encode(Refused(str(error))))
        await trainer.recv()  # never comes: the trainer ends this process
        raise
    await trainer.send(CODEC.encode(Loaded(collector.fingerprints())))
    url = CODEC.decode(await trainer.recv()).url

    async def answer(request: Collect) -> None:
        if request.step is None:
            batch = Batch(None, await collector.evaluate())
        else:
            batch = await _collect(collector, config, request.step)
        await trainer.send(CODEC.encode(batch))

    async with collector.connect(url, api_key_from_environment()), asyncio.TaskGroup() as tasks:
        while True:
            WATCHDOG.expect_progress(_STALL_SECONDS)
            if await trainer.poll(1000):
                tasks.create_task(answer(CODEC.decode(await trainer.recv())))


async def _collect(collector: Collector, config: Config, step: int) -> Batch:
    size, rounds = config.rollout.prompts_per_step, config.grpo.refills
    replaced: list[Group] = []

    async def fill(index: int) -> Group:
        group = await collector.group(index)
        for attempt in range(rounds):
            if has_spread([t.reward for t in group.trajectories if t.reward is not None]):
                break
            replaced.append(group)
            group = await collector.group(_FIRST_REFILL + index * rounds + attempt, step)
        return group

    groups = await all_or_cancel(fill(index) for index in range((step - 1) * size, step * size))
    metrics = collector.take_metrics() | {"rollout/refilled_groups": len(replaced)}
    if replaced:  # the trainer never sees them, so these take the place of its own figures
        sampled = sampling_metrics(sorted(groups + replaced, key=lambda group: group.index))
        metrics |= {name: value for name, value in sampled.items() if value is not None}
    return Batch(step, groups, metrics)
