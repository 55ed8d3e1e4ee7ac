"""Rank 0 runs the loop. Whatever needs all ranks, it first tells the others to do as well."""

import datetime
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from inference_server.config import Precision
from inference_server.hardware import choose_device, choose_dtype, keep_freed_memory
from inference_server.processes import Supervisor
from inference_server.transport.codec import Codec
from megatron_rl.backend.world import megatron_world
from megatron_rl.config import Config
from megatron_rl.learner import Learner
from megatron_rl.run.statistics import Metrics
from rollout.trajectory import Group


@dataclass(frozen=True)
class Update:
    step: int
    groups: list[Group]
    advantages: list[list[float]]


@dataclass(frozen=True)
class Gather:
    pass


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


_CODEC: Codec[Any] = Codec(Update | Gather | Save | Load | Finish)


class Ranks:
    def __init__(self, launch: RankLaunch, cleanup: ExitStack) -> None:
        config = launch.config
        self.device = choose_device(config.device)
        self.dtype = choose_dtype(config.precision, self.device)
        self.precision: Precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        self._alone = config.parallel.world_size == 1
        keep_freed_memory()
        if launch.rendezvous and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // config.parallel.world_size, 1))
        rendezvous = launch.rendezvous.as_uri() if launch.rendezvous else None if self._alone else "env://"
        cleanup.enter_context(megatron_world(config.parallel, self.device, launch.rank, rendezvous))
        # The other ranks wait here through whole rollouts. A rank that dies closes its sockets, which ends the wait.
        self._orders = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=7))
        self._learner = Learner(config, launch.model_folder, self.device, self.dtype)

    def update(self, order: Update, check: Callable[[], None], before_change: Callable[[], None]) -> Metrics:
        self._share(order)
        return self._learner.update(order.step, order.groups, order.advantages, check, before_change)

    @contextmanager
    def weights(self) -> Iterator[Iterator[tuple[str, torch.Tensor]]]:
        self._share(Gather())
        weights = self._learner.weights()
        try:
            yield weights
        finally:
            for _ in weights:  # the other ranks gather to the end, even where the receiver has died
                pass

    def save(self, folder: Path) -> None:
        self._share(Save(str(folder)))
        self._learner.policy.save(folder)

    def load(self, folder: Path) -> None:
        self._share(Load(str(folder)))
        self._learner.policy.load(folder)

    def finish(self) -> None:
        self._share(Finish())

    def obey(self) -> None:
        while not isinstance(order := self._share(None), Finish):
            if isinstance(order, Update):
                self._learner.update(order.step, order.groups, order.advantages)
            elif isinstance(order, Gather):
                for _ in self._learner.weights():
                    pass
            elif isinstance(order, Save):
                self._learner.policy.save(Path(order.folder))
            else:
                self._learner.policy.load(Path(order.folder))

    def _share(self, order: object) -> Any:
        if self._alone:
            return order
        frame = bytearray(_CODEC.encode(order) if order else b"")
        size = torch.tensor(len(frame))
        dist.broadcast(size, 0, self._orders)
        frame = frame or bytearray(int(size))
        dist.broadcast(torch.frombuffer(frame, dtype=torch.uint8), 0, self._orders)
        return order or _CODEC.decode(bytes(frame))


def start_ranks(config: Config, model_folder: Path, supervisor: Supervisor, cleanup: ExitStack) -> Ranks:
    """Rank 0, joined to torchrun's world, or else to local ranks that it starts."""
    if "RANK" in os.environ or config.parallel.world_size == 1:
        return Ranks(RankLaunch(config, model_folder, 0, None), cleanup)
    rendezvous, others = supervisor.folder / "rendezvous", range(1, config.parallel.world_size)
    for rank in others:
        supervisor.spawn("trainer", f"{__name__}:follow", RankLaunch(config, model_folder, rank, rendezvous))
    # The rendezvous itself would not notice a rank that fails to start.
    while not all(rendezvous.with_suffix(f".{rank}").exists() for rank in others):
        supervisor.check()
        time.sleep(0.05)
    return Ranks(RankLaunch(config, model_folder, 0, rendezvous), cleanup)


def follow(launch: RankLaunch) -> None:
    if launch.rendezvous:
        os.environ["LOCAL_RANK"] = str(launch.rank)
        launch.rendezvous.with_suffix(f".{launch.rank}").touch()
    with ExitStack() as cleanup:
        Ranks(launch, cleanup).obey()
