"""Runs as each of two ranks: one update under each of several layouts, whose gradients it saves."""

import sys
from pathlib import Path

import torch

from megatron_rl.config import Config
from megatron_rl.trainer.backend.world import data_parallel_rank, megatron_world
from megatron_rl.trainer.learner import Learner
from megatron_rl.trainer.shares import Share
from tests.support.updates import weights_in

BUDGET = 24
# With this eps and rate, Adam's first step is g / (|g| + 1), from which the gradient can be read back.
OPTIMIZER = {"lr": 1.0, "eps": 1.0, "clip_grad": 0, "weight_decay": 0}


def gradients_under(model, groups, advantages, rank, rendezvous, parallel, grpo, recompute):
    trainer, cpu = {"micro_batch_tokens": BUDGET, "recompute": recompute}, torch.device("cpu")
    sections = {"parallel": parallel, "grpo": grpo, "trainer": trainer, "optimizer": OPTIMIZER}
    config = Config(model=str(model), environments=[{"type": "arithmetic"}], **sections)
    with megatron_world(config.parallel, cpu, rank, rendezvous.as_uri()):
        learner = Learner(config, model, cpu, torch.float32)
        before, share = weights_in(learner), learner.plan(groups, advantages)[data_parallel_rank()]
        learner.begin_update(1, Share.decode(share.encode()))
        metrics = learner.finish_update()
        steps = {name: before[name] - after for name, after in weights_in(learner).items()}
    return {name: step / (1 - step.abs()) for name, step in steps.items()}, metrics


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    results = {
        name: gradients_under(rank=rank, rendezvous=folder / name, **case)
        for name, case in torch.load(folder / "cases.pt", weights_only=False).items()
    }
    torch.save(results, folder / f"rank{rank}.pt")
