"""One step's update: from scored groups to new weights. Rank 0 plans it, and every rank trains its share."""

import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from megatron_rl.algorithm.episodes import Advantages
from megatron_rl.config import Config
from megatron_rl.memory.plan import plan_for
from megatron_rl.trainer.backend.model import TreeGPT
from megatron_rl.trainer.backend.policy import LossFunction, Policy, run_batches
from megatron_rl.trainer.backend.weights import gather_weights, load_weights
from megatron_rl.trainer.backend.world import data_parallel_rank
from megatron_rl.trainer.shares import MiniBatch, Share, plan_shares
from megatron_rl.trainer.step_loss import StepLoss
from rl_base.models.architecture import Architecture
from rl_base.models.weight_files import WeightFiles
from rl_base.runtime.errors import RunFailed
from rollout.metrics import Metrics
from rollout.trajectory import Group


class Learner:
    def __init__(self, config: Config, model_folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._config = config
        self._skipped_in_a_row = 0
        self._begun: tuple[int, Share, StepLoss] | None = None
        architecture = Architecture.read(model_folder)
        self._budget = plan_for(config, architecture, device, dtype).micro_batch_tokens
        files = WeightFiles(model_folder, architecture)

        def load_model() -> TreeGPT:
            model = TreeGPT(architecture, config.parallel, dtype, config.trainer.recompute).to(device)
            load_weights(model, files)
            return model

        self.policy = Policy(load_model(), config)
        # Always from the model's own files, so that a resume cannot move it.
        self._reference = load_model().eval() if config.grpo.kl_beta else None
        if self._reference:
            self._reference.replays_routing = False

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return gather_weights(self.policy.model)

    def update(self, step: int, groups: list[Group], advantages: Advantages) -> Metrics:
        """A whole update in one call, for a rank that has the groups itself."""
        self.begin_update(step, self.plan(groups, advantages)[data_parallel_rank()])
        return self.finish_update()

    def plan(self, groups: list[Group], advantages: Advantages) -> list[Share]:
        """A share for each data-parallel rank. It needs no other rank."""
        parallel = self._config.parallel
        multiple_of = parallel.context * (parallel.tensor if self.policy.model.config.sequence_parallel else 1)
        return plan_shares(groups, advantages, self._config, self._budget, multiple_of)

    def begin_update(self, step: int, share: Share, check: Callable[[], None] = lambda: None) -> None:
        """All that comes before the first change of weights. `check` is called before each micro-batch."""
        loss = StepLoss(share.streams, self._config.grpo, self.device)
        first = share.mini_batches[0]
        batches = [batch for part in share.mini_batches for batch in part.training]
        most_rows = max(
            (len(it.nodes) for part in share.mini_batches for it in part.scoring + part.training), default=0
        )
        for model in filter(None, (self.policy.model, self._reference)):
            model.vocabulary.most_rows = min(most_rows, -(-self._budget // self._config.parallel.context))

        if self._reference:
            run_batches(self._reference, batches, loss.record_reference, check, forward_only=True)
            self._reference.vocabulary.release()
        # The first mini-batch meets the old weights in its own training pass. Only later ones need a pass now.
        run_batches(self.policy.model, batches[len(first.training) :], loss.record_old, check, forward_only=True)
        self._compute_gradients(first, loss.first_loss, check)
        self._begun = (step, share, loss)

    def finish_update(self, check: Callable[[], None] = lambda: None) -> Metrics:
        """Applies the gradients of `begin_update`, and takes the remaining optimizer steps."""
        assert self._begun, "no update has begun"
        (step, share, loss), self._begun = self._begun, None
        learning_rate = self.policy.learning_rate(step - 1)
        norms = [self._apply_gradients(step, learning_rate)]
        for part in (share.mini_batches * self._config.grpo.iterations)[1:]:
            loss.start_optimizer_step()
            self._compute_gradients(part, loss.loss, check)
            norms.append(self._apply_gradients(step, learning_rate))
        self.policy.model.vocabulary.release()  # the engine needs room for its KV cache again

        applied = [norm for norm in norms if math.isfinite(norm)]
        return loss.metrics(self._forwarded_tokens(share), len(norms)) | {
            "learning-rate": learning_rate,
            "grad-norm": statistics.fmean(applied) if applied else None,
            "skipped_updates": len(norms) - len(applied),
        }

    def _compute_gradients(self, part: MiniBatch, loss: LossFunction, check: Callable[[], None]) -> None:
        run_batches(self.policy.model, part.scoring, loss, check, forward_only=True)
        self.policy.compute_gradients(part.training, loss, check)

    def _apply_gradients(self, step: int, learning_rate: float) -> float:
        norm = self.policy.apply_gradients(learning_rate)
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= self._config.optimizer.max_skipped_steps:
            raise RunFailed(f"step {step}: {self._skipped_in_a_row} gradients in a row were not finite")
        return norm

    def _forwarded_tokens(self, share: Share) -> int:
        training = [sum(len(batch.token_ids) for batch in part.training) for part in share.mini_batches]
        scoring = sum(len(batch.token_ids) for part in share.mini_batches for batch in part.scoring)
        reference, old = sum(training) * bool(self._reference), sum(training[1:])
        return reference + old + (scoring + sum(training)) * self._config.grpo.iterations
