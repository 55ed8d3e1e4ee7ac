"""One step's update: from scored groups to new weights. Every rank makes the same calls."""

import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_rl.algorithm.episodes import Episode, mini_batches
from megatron_rl.algorithm.loss import METRICS, SampledTokens, token_losses
from megatron_rl.config import Config
from megatron_rl.memory.plan import plan_for
from megatron_rl.monitors.statistics import Metrics
from megatron_rl.trainer.backend.model import TreeGPT
from megatron_rl.trainer.backend.policy import Policy, run_batches
from megatron_rl.trainer.backend.weights import gather_weights, load_weights
from megatron_rl.trainer.backend.world import data_parallel_rank, reports_results
from megatron_rl.trainer.micro_batches import plan_ranks
from megatron_rl.trainer.packing import PackedBatch, pack
from rl_base.models.architecture import Architecture
from rl_base.models.weight_files import WeightFiles
from rl_base.runtime.errors import RunFailed
from rollout.trajectory import Group


class Learner:
    def __init__(self, config: Config, model_folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._config = config
        self._skipped_in_a_row = 0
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

    def update(
        self,
        step: int,
        groups: list[Group],
        advantages: list[list[float]],
        check: Callable[[], None] = lambda: None,
        before_change: Callable[[], None] = lambda: None,
    ) -> Metrics:
        """`check` is called between micro-batches, and `before_change` before each change to the weights."""
        grpo = self._config.grpo
        episodes = mini_batches(groups, advantages, grpo, self._config.rollout.max_tokens)
        terms = _Terms([episode for part in episodes for episode in part], self._config, self.device)
        packed = [self._pack(part) for part in episodes]
        everything = [batch for part in packed for batch in part]
        for model in filter(None, (self.policy.model, self._reference)):
            model.vocabulary.most_rows = max((len(batch.nodes) for batch in everything), default=0)
        learning_rate = self.policy.learning_rate(step - 1)

        if self._reference:
            run_batches(self._reference, everything, terms.record_reference, check, forward_only=True)
            self._reference.vocabulary.release()
        # The first mini-batch meets the old weights in its own training pass. Only later ones need a pass now.
        later = everything[len(packed[0]) :]
        run_batches(self.policy.model, later, terms.record_old, check, forward_only=True)
        norms: list[float] = []
        for batches in packed * grpo.iterations:
            self.policy.compute_gradients(batches, terms.loss if norms else terms.first_loss, check)
            before_change()
            norms.append(self._apply_gradients(step, learning_rate))
        self.policy.model.vocabulary.release()  # the engine needs room for its KV cache again

        forwarded = everything * (grpo.iterations + bool(self._reference)) + later
        applied = [norm for norm in norms if math.isfinite(norm)]
        return terms.metrics(sum(len(batch.token_ids) for batch in forwarded), len(norms)) | {
            "learning-rate": learning_rate,
            "grad-norm": statistics.fmean(applied) if applied else None,
            "skipped_updates": len(norms) - len(applied),
        }

    def _apply_gradients(self, step: int, learning_rate: float) -> float:
        norm = self.policy.apply_gradients(learning_rate)
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= self._config.optimizer.max_skipped_steps:
            raise RunFailed(f"step {step}: {self._skipped_in_a_row} gradients in a row were not finite")
        return norm

    def _pack(self, episodes: list[Episode]) -> list[PackedBatch]:
        """This rank's micro-batches."""
        grpo, parallel = self._config.grpo, self._config.parallel
        if grpo.ratio == "sequence" or grpo.custom_loss:  # these look at whole episodes
            units = [episode.turns for episode in episodes]
        else:
            units = [[turn] for episode in episodes for turn in episode.turns]
        if not units:
            return []
        multiple_of = parallel.tensor if self.policy.model.config.sequence_parallel else 1
        plans = plan_ranks(units, self._budget, parallel.data)
        own = [batch for stretch in plans[data_parallel_rank()] for batch in stretch.pack(multiple_of)]
        # A rank with nothing to train still has to join the gradient reduction, and to lend its experts to each pass.
        passes = max(sum(len(stretch.batches) for stretch in plan) for plan in plans) if parallel.expert > 1 else 1
        return [batch.to(self.device) for batch in own + [pack([], multiple_of)] * (passes - len(own))]


class _Terms:
    """What is known about each of a step's loss terms, and the running sums for its metrics."""

    def __init__(self, episodes: list[Episode], config: Config, device: torch.device) -> None:
        lengths = torch.tensor([episode.length for episode in episodes], dtype=torch.int64, device=device)
        sampled = [p for episode in episodes for turn in episode.turns for p in turn.turn.generation_log_probs]
        self._grpo = config.grpo
        self._episodes = torch.repeat_interleave(lengths)
        self._advantages = torch.tensor([episode.advantage for episode in episodes], device=device)[self._episodes]
        self._weights = torch.tensor([episode.weight for episode in episodes], device=device)[self._episodes]
        self._engine = torch.tensor(sampled, device=device)
        self._old = torch.zeros_like(self._engine)
        self._reference = torch.zeros_like(self._engine)
        self._sums = torch.zeros(len(METRICS), dtype=torch.float64, device=device)

    def record_reference(self, batch: PackedBatch, log_probs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        self._reference[batch.terms] = log_probs
        return log_probs.sum()

    def record_old(self, batch: PackedBatch, log_probs: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        self._old[batch.terms] = log_probs.detach()
        return log_probs.sum()

    def first_loss(self, batch: PackedBatch, log_probs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
        self.record_old(batch, log_probs, entropy)
        return self.loss(batch, log_probs, entropy)

    def loss(self, batch: PackedBatch, log_probs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
        terms = batch.terms
        tokens = SampledTokens(
            log_probs=log_probs,
            entropy=entropy,
            old_log_probs=self._old[terms],
            engine_log_probs=self._engine[terms],
            reference_log_probs=self._reference[terms] if self._grpo.kl_beta else None,
            advantages=self._advantages[terms],
            episodes=self._episodes[terms],
        )
        values = token_losses(tokens, self._grpo)
        values["lm loss"] = values["lm loss"] * self._weights[terms]
        self._sums += torch.stack([value.detach().sum(dtype=torch.float64) for value in values.values()])
        return values["lm loss"].sum()

    def metrics(self, forwarded_tokens: int, updates: int) -> Metrics:
        """Over all ranks. A mean over trained tokens is None in a step that had none."""
        sums = torch.cat([self._sums, self._sums.new_tensor([forwarded_tokens]), self._old.double()])
        sums *= reports_results()
        dist.all_reduce(sums)
        totals, old = sums[: len(METRICS) + 1].tolist(), sums[len(METRICS) + 1 :]
        count = len(old) * self._grpo.iterations
        metrics: Metrics = {
            name: total / count if count else None for name, total in zip(METRICS, totals, strict=False)
        }
        metrics |= {"lm loss": totals[0] / updates, "tokens/forward": int(totals[-1]), "tokens/trained": len(old)}
        if not self._grpo.kl_beta:
            metrics["rl/kl_term"] = 0.0
        mismatch = {
            "inf_train_prob_abs_diff": (old.exp() - self._engine.exp()).abs(),
            "inf_train_logprob_abs_diff": (old - self._engine).abs(),
            "piold_to_inf_prob": (old - self._engine).exp(),
            "inf_prob": self._engine.exp(),
        }
        for name, values in mismatch.items():
            for statistic in ("min", "max", "mean"):
                metrics[f"{statistic}_{name}"] = float(getattr(values, statistic)()) if count else None
        return metrics
