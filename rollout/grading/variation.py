"""Notices one of several rewards that teaches nothing, which the variation of their sum would hide."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rollout.trajectory import Trajectory

_MIN_GROUPS_TO_JUDGE = 4
_MAX_GROUPS_WITHOUT_A_VALUE = 100  # a reward for one kind of task may wait long for its rows


class Variation:
    def __init__(self, names: Sequence[str], groups_per_step: int) -> None:
        self._unproven = list(names)
        self._window = max(groups_per_step, _MIN_GROUPS_TO_JUDGE)
        self._groups = 0
        self._flat_groups: Counter[str] = Counter()

    def warnings(self, group: Sequence[Trajectory]) -> Iterator[str]:
        self._groups += 1
        for name in list(self._unproven):
            values = [it.reward_parts[name] for it in group if name in it.reward_parts]
            self._flat_groups[name] += len(values) > 1
            if len(set(values)) > 1:
                self._unproven.remove(name)
            elif self._flat_groups[name] == self._window:
                self._unproven.remove(name)
                yield (
                    f"the reward {name} did not vary within any of its first {self._window} groups (in the last it "
                    f"was {values[0]:g}), so the model is learning nothing from it"
                )
            elif len(group) > 1 and not self._flat_groups[name] and self._groups >= _MAX_GROUPS_WITHOUT_A_VALUE:
                self._unproven.remove(name)
                yield f"the reward {name} gave nothing to compare in any of the first {self._groups} groups"
