"""One entry of `environments`, loaded and checked: its rows, and the player that plays them."""

from collections.abc import Sequence

from rollout.builtin import arithmetic, countdown
from rollout.builtin.calculator import Calculator
from rollout.builtin.generated import LazyRows
from rollout.config import EnvironmentConfig, RolloutConfig
from rollout.data.load import fingerprint, load_table
from rollout.environment import Split
from rollout.episodes.agent import AgentPlayer
from rollout.episodes.player import Player
from rollout.episodes.single_turn import SingleTurnPlayer
from rollout.episodes.stepped import SteppedPlayer
from rollout.health import Health
from rollout.plugins import load_object, source_file
from rollout.schedule import derive_seed, permute
from rollout.trajectory import Row

_GENERATORS = {"arithmetic": arithmetic.rows, "countdown": countdown.rows}
_GENERATED_EVAL_TASKS = 64


class TaskSet:
    def __init__(self, config: EnvironmentConfig, rollout: RolloutConfig) -> None:
        self.config = config
        self.health = Health(config.name, rollout)
        self.player = _player(config, rollout, self.health)
        references = [config.type, config.agent or "", *(reward.function for reward in config.graders)]
        files = [source_file(reference) for reference in references if ":" in reference]
        self.fingerprints = {str(file): fingerprint(file) for file in files if file}
        self._train, self._eval = self._rows("train"), self._rows("eval")
        # Rows of `_train` by number. Which are held out does not depend on the run's seed, so runs compare.
        self._trained: Sequence[int] = range(len(self._train))
        self._held_out: list[int] = []
        if config.holdout:
            if config.holdout >= len(self._train):
                raise ValueError(
                    f"{config.name}: a `holdout` of {config.holdout} leaves none of {len(self._train)} rows"
                )
            self._held_out = [permute(position, len(self._train), 0) for position in range(config.holdout)]
            excluded = set(self._held_out)
            self._trained = [number for number in self._trained if number not in excluded]
        if config.weight and not self._train:
            raise ValueError(f"{config.name}: there are no tasks: give `train`, or define `tasks` in the class")

    def training_task(self, position: int, seed: int) -> tuple[str, Row]:
        """Every pass visits each row once."""
        passes, position = divmod(position, len(self._trained))
        if self.config.shuffle:
            position = permute(position, len(self._trained), derive_seed(seed, self.config.name, passes))
        number = self._trained[position]
        return f"train-{number}", self._train[number]

    def evaluation_tasks(self, limit: int | None) -> list[tuple[str, Row]]:
        if self._held_out:
            return [(f"train-{number}", self._train[number]) for number in self._held_out[:limit]]
        size = len(self._eval)
        if isinstance(self._eval, LazyRows):
            numbers: Sequence[int] = range(min(size, limit or _GENERATED_EVAL_TASKS))
        else:  # a sample, since files are often sorted by topic or difficulty
            numbers = sorted(permute(it, size, 0) for it in range(limit)) if limit and limit < size else range(size)
        return [(f"eval-{number}", self._eval[number]) for number in numbers]

    def training_sample(self, limit: int | None, seed: int) -> list[tuple[str, Row]]:
        size = min(len(self._trained), limit or _GENERATED_EVAL_TASKS)
        return [self.training_task(position, seed) for position in range(size)]

    def _rows(self, split: Split) -> Sequence[Row]:
        config, player = self.config, self.player
        if source := getattr(config, split):
            table = load_table(source, split, player.columns, player.check_row, config.encoding)
            self.fingerprints |= table.fingerprints
            return table.rows
        if config.type in _GENERATORS:
            rows = _GENERATORS[config.type](config, split)
            try:
                player.columns.rename(list(rows[0]))
                player.check_row(rows[0])
            except ValueError as error:
                raise ValueError(f"{config.name}: {error}") from None
            return rows
        return player.tasks(split) if isinstance(player, SteppedPlayer) and not config.train else ()


def _player(config: EnvironmentConfig, rollout: RolloutConfig, health: Health) -> Player:
    if config.type == "agent":
        return AgentPlayer(config, health)
    if config.type == "calculator":
        return SteppedPlayer(config, health, Calculator, {"max_number": config.max_number, "operands": config.operands})
    if ":" in config.type:
        return SteppedPlayer(config, health, load_object(config.type), config.options)
    return SingleTurnPlayer(config, rollout, health)
