"""Brings a run's processes up in the order that finds mistakes soonest, and takes them all down again."""

import os
import time
import traceback
from contextlib import ExitStack

from megatron_rl.config import Config
from megatron_rl.launch.preflight import check_model
from megatron_rl.launch.rollouts import Replay, Rollouts
from megatron_rl.launch.stopping import StopRequest
from megatron_rl.monitors.dashboards import Dashboards
from megatron_rl.monitors.display import Display
from megatron_rl.store.checkpoints import Checkpoints
from megatron_rl.store.folder import RunFolder, exclusive
from megatron_rl.store.initial_model import initial_model
from megatron_rl.store.records import DamagedFile
from megatron_rl.store.resuming import edited_files, pinned, trainer_checksums
from megatron_rl.store.transcripts import check_rollouts
from rl_base.runtime.errors import InputError, RunFailed
from rl_base.runtime.processes import Supervisor
from rl_base.runtime.tuning import tune_torch


def train(config: Config) -> None:
    """Trains until `config.steps`, resuming from `config.output_dir` where that has a checkpoint."""
    tune_torch(cores_are_shared=config.rollout.lag > 0 or config.parallel.world_size > 1)
    if config.parallel.tensor > 1:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron overlaps its reductions only then
    if rank := int(os.environ.get("RANK", 0)):
        from megatron_rl.trainer.ranks import RankLaunch, follow

        config = pinned(config, Checkpoints(config).newest_state(verify=False))  # rank 0 verifies it
        check_model(config)
        follow(RankLaunch(config, initial_model(config), rank, None))
        return

    stop = StopRequest()
    with stop.listening(), exclusive(config.output_dir), Display(config.steps) as display, ExitStack() as cleanup:
        folder = RunFolder(config, display)
        config = folder.config
        dashboards = Dashboards(config, folder)
        supervisor = cleanup.enter_context(Supervisor())
        if config.replay:
            check_rollouts(config.replay, range(folder.start_step + 1, config.steps + 1))
            rollouts: Rollouts | Replay = Replay(config, config.replay, supervisor, folder)
        else:
            rollouts = Rollouts(config, supervisor, folder, stop)
        if resumed := folder.resumed:
            _report_edits(
                folder, [name for name, it in rollouts.fingerprints.items() if resumed.fingerprints.get(name) != it]
            )
        shape = check_model(config)
        model_folder = initial_model(config)
        if isinstance(rollouts, Rollouts):
            rollouts.start_engine(model_folder)
        checksums = trainer_checksums(config, model_folder)
        if resumed:
            _report_edits(folder, edited_files(resumed, checksums, model_folder))

        # Imported only now, while the engine and the server load beside us.
        from megatron_rl.loop import Run
        from megatron_rl.memory.plan import plan_memory
        from megatron_rl.memory.summary import shortfall
        from megatron_rl.trainer.ranks import start_ranks

        if problem := shortfall(plan_memory(config, shape)):
            display.warn(problem)
        try:
            ranks = start_ranks(config, model_folder, supervisor, cleanup)
            if folder.resumed:
                ranks.load(folder.checkpoints.path(folder.start_step))
                rollouts.finished = {batch.step: batch for batch in folder.resumed.owed}
                display.say(f"Resuming after step {folder.start_step}")
            folder.rewind()
            cleanup.callback(_write_report, folder)
            cleanup.enter_context(dashboards)
            if isinstance(rollouts, Rollouts):
                rollouts.attach(ranks, folder.start_step, cleanup)
            display.say(f"Training {config.model} on {ranks.device.type} in {ranks.precision}; see {config.output_dir}")
            run = Run(config, model_folder, checksums, folder, ranks, rollouts, dashboards, stop)
            try:
                run.to_the_end()
            except DamagedFile:
                raise
            except ValueError as error:  # past the start it is no bad input, and its traceback matters
                raise RunFailed(traceback.format_exc()) from error
            ranks.finish()
        except OSError as error:
            raise RunFailed(f"{error}; checkpoints that were written are intact") from error
        except RuntimeError:
            if config.parallel.world_size > 1:
                time.sleep(1)  # a collective breaks as a rank dies, and that rank's own report says more
                supervisor.check()
            raise


def _write_report(folder: RunFolder) -> None:
    """However the run ends."""
    from megatron_rl.monitors.report.page import write_report

    try:
        if folder.last_metrics:
            folder.display.say(f"The report is {write_report(folder.path)}")
    except (OSError, ValueError, RunFailed) as error:
        folder.display.warn(f"there is no report: {error}")


def _report_edits(folder: RunFolder, edited: list[str]) -> None:
    for name in edited:
        if folder.start_step == folder.config.steps:
            raise InputError(
                f"{name} has changed, but {folder.config.output_dir} holds a finished run: choose another output_dir "
                "to start afresh, or raise steps to go on"
            )
        folder.display.warn(f"{name} has changed since the checkpoint, so this run differs from an unbroken one")
