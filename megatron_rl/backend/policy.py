"""The model under training: Megatron's data parallelism, optimizer, schedule and checkpoints around it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch.distributed.checkpoint import CheckpointException

from megatron_rl.backend.model import TreeGPT
from megatron_rl.backend.workarounds import optimizer_tensors, prepare_adam, step_unless_non_finite
from megatron_rl.config import Config
from megatron_rl.packing import PackedBatch

# From a micro-batch and its terms' log-probabilities and entropies to its share of the step's loss.
LossFunction = Callable[[PackedBatch, torch.Tensor, torch.Tensor], torch.Tensor]


class Policy:
    def __init__(self, model: TreeGPT, config: Config) -> None:
        settings, sharded = config.optimizer, config.parallel.data > 1
        self.model = model
        self._replicated = DistributedDataParallel(
            model.config,
            DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=sharded),
            model,
        )
        model.config.finalize_model_grads_func = finalize_model_grads
        model.config.no_sync_func = self._replicated.no_sync
        optimizer_config = OptimizerConfig(
            lr=settings.lr,
            min_lr=settings.min_lr,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            adam_eps=settings.eps,
            weight_decay=settings.weight_decay,
            clip_grad=settings.clip_grad,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=sharded,
        )
        self._optimizer = get_megatron_optimizer(optimizer_config, [self._replicated])
        self._updates = 0
        prepare_adam(self._optimizer, self._updates)
        self._schedule = OptimizerParamScheduler(
            self._optimizer,
            init_lr=0.0,
            max_lr=settings.lr,
            min_lr=settings.min_lr,
            lr_warmup_steps=settings.warmup_steps,
            lr_decay_steps=max(config.decay_steps, settings.warmup_steps + 1),
            lr_decay_style=settings.schedule,
            start_wd=settings.weight_decay,
            end_wd=settings.weight_decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
        )

    def set_schedule(self, steps_done: int) -> float:
        """Returns the learning rate, which depends on the step alone and not on how it is batched."""
        self._schedule.step(steps_done - self._schedule.num_steps)
        return float(self._schedule.get_lr({}))

    def compute_gradients(self, batches: list[PackedBatch], loss: LossFunction, check: Callable[[], None]) -> None:
        self._replicated.zero_grad_buffer()
        self._optimizer.zero_grad()
        run_batches(self._replicated, batches, loss, check, forward_only=False)

    def apply_gradients(self) -> float:
        """Returns the gradient's norm before clipping; NaN where it was not finite, and so not applied."""
        norm = step_unless_non_finite(self._optimizer)
        self._updates += math.isfinite(norm)
        return norm

    def move_moments(self, device: torch.device) -> None:
        for wrapped in self._optimizer.chained_optimizers:
            for state in wrapped.optimizer.state.values():
                state |= {name: state[name].to(device) for name in ("exp_avg", "exp_avg_sq")}

    def save(self, folder: Path) -> None:
        """Raises OSError where the files cannot be written."""
        state = _sharded_model(self.model)
        tensors, _ = optimizer_tensors(self._optimizer, state, _metadata(), is_loading=False)
        try:
            dist_checkpointing.save(
                state | {"optimizer": dict(enumerate(tensors)), "updates": self._updates}, str(folder)
            )
        except (CheckpointException, RuntimeError) as wrapped:
            raise OSError(_root_cause(wrapped)) from wrapped

    def load(self, folder: Path) -> None:
        state = _sharded_model(self.model)
        tensors, adopt = optimizer_tensors(self._optimizer, state, _metadata(), is_loading=True)
        loaded = dist_checkpointing.load(state | {"optimizer": dict(enumerate(map(replace, tensors)))}, str(folder))
        for index, tensor in enumerate(tensors):
            tensor.data.detach().copy_(loaded["optimizer"][index])
        adopt()
        self.model.load_state_dict(loaded["model"])
        self._updates = loaded["updates"]
        prepare_adam(self._optimizer, self._updates)


def load_checkpoint_weights(model: TreeGPT, folder: Path) -> None:
    model.load_state_dict(dist_checkpointing.load(_sharded_model(model), str(folder))["model"])


def run_batches(
    model: torch.nn.Module,
    batches: list[PackedBatch],
    loss: LossFunction,
    check: Callable[[], None],
    forward_only: bool,
) -> None:
    """Runs Megatron's schedule. `loss` is called on the last stage only, and `check` before each micro-batch."""
    losses: list[torch.Tensor] = []

    def forward_step(remaining: Iterator[PackedBatch], stage: torch.nn.Module) -> tuple[Any, Callable[..., Any] | None]:
        check()
        # Megatron still holds the last loss. Its spent graph would split the freed memory into holes.
        while losses:
            losses.pop().detach_()
        batch = next(remaining)
        output = stage(batch)
        if not parallel_state.is_pipeline_last_stage():
            return output, None
        losses.append(loss(batch, *output))
        # The loss is already normalised over the step; a token count of 0 tells Megatron not to divide again.
        return losses[-1], lambda value: (value, batch.terms.new_zeros((), dtype=torch.int), {})

    if batches:
        with torch.set_grad_enabled(not forward_only):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=iter(batches),
                model=model,
                num_microbatches=len(batches),
                seq_length=1,  # unused: stages exchange the shapes of their micro-batches
                micro_batch_size=1,
                forward_only=forward_only,
            )


def _root_cause(error: BaseException) -> BaseException:
    if isinstance(error, CheckpointException):
        return _root_cause(next(iter(error.failures.values()))[0])
    inner = error.__cause__ or error.__context__
    return _root_cause(inner) if inner else error


def _sharded_model(model: TreeGPT) -> dict[str, Any]:
    return {"model": model.sharded_state_dict(metadata=_metadata())}


def _metadata() -> dict[str, Any]:
    return {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
