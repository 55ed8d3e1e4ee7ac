"""Rank 0 runs the loop. Whatever needs all ranks, it first tells the others to do as well."""

import datetime
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from inference_server.engine.bucket import allocate_on_gpu
from inference_server.engine.commands import Commit
from inference_server.launch import Launch, RemoteCoordinator
from inference_server.replicas import Replicas, anonymous_memory
from inference_server.weight_sink import WeightSink
from megatron_rl.config import Config
from megatron_rl.config.hosts import engine_settings
from megatron_rl.memory.advice import trainer_advice
from megatron_rl.memory.plan import plan_for
from megatron_rl.monitors.statistics import Metrics
from megatron_rl.trainer.backend.world import data_parallel_rank, megatron_world
from megatron_rl.trainer.learner import Learner
from megatron_rl.trainer.rank_watch import RankWatch
from rl_base.devices.collectives import broadcast_frame
from rl_base.devices.hardware import choose_device, choose_dtype, share_cores
from rl_base.devices.memory import OutOfMemory, explaining_out_of_memory, keep_freed_memory
from rl_base.devices.names import Precision
from rl_base.models.architecture import Architecture
from rl_base.runtime.codec import Codec
from rl_base.runtime.errors import RunFailed
from rl_base.runtime.processes import ChildFailed, Supervisor
from rollout.trajectory import Group


@dataclass(frozen=True)
class StartEngines:
    coordinator: RemoteCoordinator


@dataclass(frozen=True)
class Update:
    step: int
    groups: list[Group]
    advantages: list[list[float]]


@dataclass(frozen=True)
class Gather:
    commit: Commit | None = None  # with one, each host's first rank hands the weights to that host's engines
    compare: bool = False


@dataclass(frozen=True)
class Save:
    folder: str


@dataclass(frozen=True)
class Load:
    folder: str


@dataclass(frozen=True)
class Finish:
    pass


@dataclass(frozen=True)
class RankLaunch:
    config: Config
    model_folder: Path
    rank: int
    rendezvous: Path | None  # a file that local ranks share; None under torchrun, and for one rank alone


_CODEC: Codec[Any] = Codec(StartEngines | Update | Gather | Save | Load | Finish)


class Ranks:
    def __init__(self, launch: RankLaunch, cleanup: ExitStack) -> None:
        config, world_size = launch.config, launch.config.parallel.world_size
        self._launch, self._cleanup, self._alone = launch, cleanup, world_size == 1
        self._local_rank = int(os.environ.get("LOCAL_RANK", launch.rank))
        self.device = choose_device(config.device, self._local_rank)
        self.dtype = choose_dtype(config.precision, self.device)
        self.precision: Precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        self.sender: WeightSink | None = None
        self._plan = plan_for(config, Architecture.read(launch.model_folder), self.device, self.dtype)
        keep_freed_memory(self.device)
        with self._phase("start"):
            self._gpu_buffer = self._claim_gpu() if self.device.type == "cuda" else None
        share_cores(world_size // config.parallel.pipeline if launch.rendezvous else 1)  # stages mostly take turns
        rendezvous = launch.rendezvous.as_uri() if launch.rendezvous else None if self._alone else "env://"
        cleanup.enter_context(megatron_world(config.parallel, self.device, launch.rank, rendezvous))
        self.watch = RankWatch(launch.rank, world_size, config.faults.silent_seconds, rendezvous == "env://")
        cleanup.enter_context(self.watch)
        # The other ranks wait here through whole rollouts. The watch ends that wait if a rank fails.
        self._orders = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=7))
        with self._phase("start"):
            self._learner = Learner(config, launch.model_folder, self.device, self.dtype)
        dist.barrier(self._orders)  # the engines size their caches once all ranks have loaded

    def attach_engines(self, replicas: Replicas) -> None:
        self.sender = WeightSink(replicas, self.dtype, self.device, self._plan.cache_budget, self._gpu_buffer)
        self._cleanup.callback(self.sender.close)
        if replicas.launch.coordinator and not self._launch.rank:
            self._share(StartEngines(replicas.launch.coordinator))
        self.sender.wait_for_engines()

    def update(self, order: Update, check: Callable[[], None], before_change: Callable[[], None]) -> Metrics:
        self._share(order)
        if release := self._plan.release:
            if self.sender:
                with suppress(ChildFailed):  # the next wait reports it, or restarts the engine
                    self.sender.release(release)
            dist.barrier(self._orders)  # no rank takes memory that an engine still holds
        with self._phase("update"):
            share = self._learner.plan(order.groups, order.advantages)[data_parallel_rank()]
            self._learner.begin_update(order.step, share, check)
            before_change()
            metrics = self._learner.finish_update(check)
            if release:
                self._learner.policy.release_gradients()
        if release:
            dist.barrier(self._orders)  # nor the other way round
        return metrics

    def publish(self, commit: Commit) -> None:
        """Returns once every host's engines serve the trainer's weights."""
        for compare in [False, True] if self._launch.config.trainer.verify_handoff else [False]:
            self._hand_off(Gather(commit, compare))

    @contextmanager
    def weights(self, order: Gather | None = None) -> Iterator[Iterator[tuple[str, torch.Tensor]]]:
        self._share(order or Gather())
        weights = self._learner.weights()
        with self._phase("refit"):
            try:
                yield weights
            finally:
                deque(weights, 0)  # the other ranks gather to the end, even where the receiver has died
                torch.cuda.empty_cache()  # before the barrier, after which the rollouts start
                dist.barrier(self._orders)

    def save(self, folder: Path) -> None:
        self._share(Save(str(folder)))
        with self._phase("checkpoint"):
            self._learner.policy.save(folder)

    def load(self, folder: Path) -> None:
        self._share(Load(str(folder)))
        with self._phase("start"):
            self._learner.policy.load(folder)

    def finish(self) -> None:
        self._share(Finish())
        self.watch.stop()

    def obey(self) -> None:
        while not isinstance(order := _CODEC.decode(broadcast_frame(group=self._orders)), Finish):
            if isinstance(order, StartEngines):
                self._start_engines(order.coordinator)
            elif isinstance(order, Update):
                self.update(order, check=lambda: None, before_change=lambda: None)
            elif isinstance(order, Gather):
                self._hand_off(order)
            else:
                (self.save if isinstance(order, Save) else self.load)(Path(order.folder))
        self.watch.stop()

    def _claim_gpu(self) -> torch.Tensor | None:
        """Gives the hand-off's buffer on each host's first rank."""
        plan = self._plan
        if plan.shares_device and not plan.takes_turns and plan.fits:
            # Its allocator would otherwise keep growing into what the engine needs later.
            torch.cuda.set_per_process_memory_fraction(plan.trainer_limit / plan.capacity, self.device)
        return None if self._local_rank or self._launch.config.replay else allocate_on_gpu(self.dtype, self.device)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        """Afterwards the GPU's freed memory is the engine's again."""
        advice = trainer_advice(self._launch.config, name, self._plan.micro_batch_tokens)
        try:
            with explaining_out_of_memory("the trainer", name, advice):
                yield
        except OutOfMemory as error:
            raise RunFailed(str(error)) from error
        torch.cuda.empty_cache()

    def _hand_off(self, order: Gather) -> None:
        with self.weights(order) as weights:
            if self.sender and order.commit:
                self.sender.send(weights, order.commit.version, order.commit.recompute, order.compare)

    def _start_engines(self, coordinator: RemoteCoordinator) -> None:
        if self._local_rank:
            return
        config, supervisor = self._launch.config, self._cleanup.enter_context(Supervisor())
        model = (config.model, self._launch.model_folder, config.device, config.precision)
        launch = Launch(*model, engine_settings(config), supervisor.folder, None, anonymous_memory(), coordinator)
        self.watch.child_failure = lambda: next((child.failure for child in supervisor.failed), None)
        self.attach_engines(Replicas(supervisor, launch))

    def _share(self, order: object) -> None:
        if not self._alone and not self._launch.rank:
            broadcast_frame(_CODEC.encode(order), self._orders)


def start_ranks(config: Config, model_folder: Path, supervisor: Supervisor, cleanup: ExitStack) -> Ranks:
    """Rank 0, joined to torchrun's world, or else to local ranks that it starts."""
    if "RANK" in os.environ or config.parallel.world_size == 1:
        return Ranks(RankLaunch(config, model_folder, 0, None), cleanup)
    rendezvous, others = supervisor.folder / "rendezvous", range(1, config.parallel.world_size)
    children = [
        supervisor.spawn("trainer", f"{__name__}:follow", RankLaunch(config, model_folder, rank, rendezvous))
        for rank in others
    ]
    # The rendezvous itself would not notice a rank that fails to start.
    while not all(rendezvous.with_suffix(f".{rank}").exists() for rank in others):
        supervisor.check()
        time.sleep(0.05)
    ranks = Ranks(RankLaunch(config, model_folder, 0, rendezvous), cleanup)
    ranks.watch.child_failure = lambda: next((child.failure for child in supervisor.failed if child in children), None)
    return ranks


def follow(launch: RankLaunch) -> None:
    if launch.rendezvous:
        choose_device(launch.config.device, launch.rank)
        launch.rendezvous.with_suffix(f".{launch.rank}").touch()
    with ExitStack() as cleanup:
        ranks = Ranks(launch, cleanup)
        if not launch.rendezvous:  # torchrun signals all ranks, but rank 0 needs the others to save
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: None)
        ranks.obey()
