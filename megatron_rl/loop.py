"""The training loop: collect, update, publish, log, save. Synchronous training is lag 0."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from megatron_rl.algorithm.advantages import group_advantages
from megatron_rl.config import Config
from megatron_rl.launch.rollouts import Replay, Rollouts
from megatron_rl.launch.stopping import StopRequest
from megatron_rl.monitors.advice import Advisor
from megatron_rl.monitors.dashboards import Dashboards
from megatron_rl.monitors.statistics import Metrics, evaluation_metrics, rollout_metrics
from megatron_rl.store.checkpoints import RunState
from megatron_rl.store.export import export_step, exported_step
from megatron_rl.store.folder import RunFolder
from megatron_rl.store.model_files import files_as_trained
from megatron_rl.store.unscored import unscored_environments
from megatron_rl.trainer.ranks import Ranks, Update
from rl_base.runtime.errors import Interrupted, RunFailed


@dataclass
class Run:
    config: Config
    model_folder: Path
    checksums: dict[str, int]
    folder: RunFolder
    ranks: Ranks
    rollouts: Rollouts | Replay
    dashboards: Dashboards
    stop: StopRequest
    _advisor: Advisor = field(default_factory=Advisor)
    _seconds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Read at the start, as the server reads them: by the end they may have been edited.
        self._model_files = files_as_trained(self.model_folder, self.config.inference)

    def to_the_end(self) -> None:
        try:
            self._train_remaining_steps()
            failures = unscored_environments(self.config, self.folder.path)
            if len(failures) < len(self.config.environments):  # the others' training is worth keeping
                self._export()
            if failures:
                raise RunFailed("\n".join(failures))
        except BaseException:
            self._warn_of_stale_export()
            raise
        self.folder.show_outcome()

    def _train_remaining_steps(self) -> None:
        done, steps, every = self.folder.start_step, self.config.steps, self.config.checkpoint.every
        self.stop.at_once = not every
        try:
            self._finish_record(self.folder.last_metrics or {"step": done})
            for step in range(done + 1, steps + 1):
                metrics = self._train(step)
                done = step
                self._finish_record(metrics)
                if every and (step % every == 0 or step == steps):
                    self._save(step)
        except Interrupted:
            if self.stop.orderly and done:
                self._save(done)
                self.folder.display.say(f"Saved step {done}; the same command resumes from there")
            raise

    def _export(self) -> None:
        with self._phase("export"), self.ranks.weights() as weights:
            export_step(weights, self._model_files, self.folder.run_id, self.config.steps, self.folder.path / "hf")

    def _warn_of_stale_export(self) -> None:
        exported, reached = self.folder.path / "hf", self.folder.last_metrics.get("step")
        step = exported_step(exported)
        if exported.exists() and reached != (self.folder.start_step if step is None else step):
            self.folder.display.warn(
                f"{exported} is stale: it holds {'an earlier end of this run' if step is None else f'step {step}'}, "
                f"and the run has reached step {reached}. `megatron-rl export` makes a model of the newest checkpoint"
            )

    def _train(self, step: int) -> Metrics:
        config, rollouts, started = self.config, self.rollouts, time.perf_counter()
        self._seconds.clear()
        engine_was_busy = rollouts.engine_busy_seconds

        with self._phase("rollout"):
            batch = rollouts.take(step)
        with self._phase("update"):
            advantages = [group_advantages(group, config.grpo, config.rollout.max_tokens) for group in batch.groups]
            # Other ranks cannot be called back from the middle of an update.
            self.stop.deferred = config.parallel.world_size > 1
            trained = self.ranks.update(Update(step, batch.groups, advantages), self._check, self._before_change)
        with self._phase("rollout"):
            rollouts.settle()
        with self._phase("refit"):
            rollouts.publish(step)
        del rollouts.finished[step]
        self.folder.write_rollouts(step, batch.groups, advantages)
        self.dashboards.note_rollouts(step, batch.groups, advantages)
        self.stop.deferred = False

        metrics = {"step": step, **rollout_metrics(step, batch.groups, advantages), **batch.metrics, **trained}
        return metrics | self._pace(metrics, started, rollouts.engine_busy_seconds - engine_was_busy)

    def _pace(self, metrics: Metrics, started: float, engine_seconds: float) -> Metrics:
        elapsed, generated = time.perf_counter() - started, metrics["tokens/generated"] or 0
        return {
            **{f"time/{phase}": seconds for phase, seconds in self._seconds.items()},
            "time/step": elapsed,
            "time/trainer_idle": self._seconds["rollout"],
            "time/engine_idle": min(max(elapsed - engine_seconds, 0), elapsed),
            "engine/tokens_per_busy_second": generated / engine_seconds if engine_seconds > 0 else None,
            "rollout/queue_depth": len(self.rollouts.finished),
        }

    def _check(self) -> None:
        self.stop.check()  # first, since what stopped this process may have ended its children
        self.rollouts.check()

    def _before_change(self) -> None:
        self.stop.deferred = True
        with self._phase("rollout"):
            self.rollouts.before_weights_change()

    def _finish_record(self, metrics: Metrics) -> None:
        """Adds the evaluation where one is due. If that is interrupted, the resumed run makes up for it."""
        step, every = int(metrics["step"] or 0), self.config.eval.every
        due = step in (0, self.config.steps) or (every and step % every == 0)
        try:
            if due and not any(name.startswith("eval/") for name in metrics):
                with self._phase("evaluation"):
                    groups = self.rollouts.evaluate()
                self.folder.write_evaluation(step, groups)
                metrics = metrics | evaluation_metrics(groups)
        finally:
            if metrics != self.folder.last_metrics:
                self.folder.write_metrics(metrics)
                self.dashboards.log(metrics)
                self.folder.display.show_step(metrics)
        for warning in self._advisor.warnings(metrics):
            self.folder.display.warn(warning)

    def _save(self, step: int) -> None:
        state = RunState(
            step=step,
            run_id=self.folder.run_id,
            template_date=self.folder.template_date,
            config=self.config.model_dump(mode="json"),
            precision=self.ranks.precision,
            fingerprints=self.rollouts.fingerprints,
            owed=[batch for batch in self.rollouts.finished.values() if batch.step],
            checksums=self.checksums,
            chat_template=self._model_files["chat_template.jinja"].decode()
            if self.config.inference.chat_template
            else None,
        )
        with self._phase("checkpoint"):
            self.folder.save(state, self.ranks.save)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        """Times a phase, less the phases within it."""
        outer, started, within = self.folder.phase, time.perf_counter(), sum(self._seconds.values())
        self.folder.show_phase(name)
        yield
        elapsed = time.perf_counter() - started - (sum(self._seconds.values()) - within)
        self._seconds[name] = self._seconds.get(name, 0.0) + elapsed
        self.folder.show_phase(outer)
