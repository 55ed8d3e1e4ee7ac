"""Cuts a step's turns into micro-batches, so that as few tokens as possible are computed twice.

A unit is a list of turns that must stay together. One that exceeds the budget gets a micro-batch of its own.
"""

import bisect
import itertools
from dataclasses import dataclass

from megatron_rl.trainer.packing import PackedBatch, TrainedTurn, Trunk, pack, shared_with_previous

Unit = list[TrainedTurn]
_SHORTEST_TRUNK = 32


@dataclass(frozen=True)
class Stretch:
    """Consecutive micro-batches. With a trunk, only the first and the last compute it; see `Trunk`."""

    batches: list[list[TrainedTurn]]
    tokens: int  # that they compute
    trunk: int = 0

    def pack(self, multiple_of: int) -> list[PackedBatch]:
        if not self.trunk:
            return [pack(turns, multiple_of) for turns in self.batches]
        trunk, (first, *middle, last) = Trunk(self.trunk), self.batches
        borrowers = [pack(turns, multiple_of, trunk, "borrow") for turns in middle]
        return [pack(first, multiple_of, trunk, "lend"), *borrowers, pack(last, multiple_of, trunk, "settle")]


def plan_ranks(units: list[Unit], budget: int, ranks: int) -> list[list[Stretch]]:
    """Each data-parallel rank gets a run of the sorted units, with about as many tokens as the others."""
    units = sorted((sorted(unit, key=lambda turn: turn.inputs) for unit in units), key=lambda unit: unit[0].inputs)
    added, _ = _sizes(units)
    middles = [(before + after) / 2 for before, after in itertools.pairwise(added)]
    cuts = [bisect.bisect_left(middles, added[-1] * rank / ranks) for rank in range(ranks)]
    return [_plan(units[start:end], budget) for start, end in itertools.pairwise([*cuts, len(units)])]


def split_units(units: list[Unit], budget: int, free: int = 0) -> Stretch:
    """The best cuts through sorted units, of which the first `free` tokens need no computing."""
    added, shared = _sizes(units)
    # best[end] is the least (tokens, micro-batches, sum of squared sizes) for units[:end], and where its last starts.
    best = [((0, 0, 0), 0)]
    for end in range(1, len(units) + 1):
        options: list[tuple[tuple[int, int, int], int]] = []
        for start in reversed(range(end)):
            size = added[end] - added[start] + shared[start] - free
            if size > budget and options:
                break
            tokens, count, squares = best[start][0]
            options.append(((tokens + size, count + 1, squares + size * size), start))
        best.append(min(options))

    batches, end = [], len(units)
    while end:
        start = best[end][1]
        batches.append([turn for unit in units[start:end] for turn in unit])
        end = start
    return Stretch(batches[::-1], best[-1][0][0])


def _plan(units: list[Unit], budget: int) -> list[Stretch]:
    """The cheapest of: plain cuts, a trunk that all share, and a plan of its own for each large branch."""
    plain = split_units(units, budget)
    if len(plain.batches) < 3:
        return [plain]
    added, shared = _sizes(units)
    common = min(shared_with_previous([turn.inputs for unit in units for turn in unit])[1:])
    # A trunk holds no position that a token was sampled at.
    trunk = min(common, *(len(turn.turn.prompt_token_ids) - 1 for unit in units for turn in unit))
    options = [[plain]]
    if trunk >= _SHORTEST_TRUNK:
        first, *_, last = plain.batches
        starts = list(itertools.accumulate(map(len, units), initial=0))
        start, end = starts.index(len(first)), starts.index(starts[-1] - len(last))
        middle = split_units(units[start:end], budget, free=trunk)
        tokens = added[start] + middle.tokens + added[-1] - added[end] + shared[end]
        options.append([Stretch([first, *middle.batches, last], tokens, trunk)])

    fork = min(shared[1:]) + _SHORTEST_TRUNK
    cuts = [index for index in range(1, len(units)) if shared[index] < fork]
    small: list[Unit] = []
    branches: list[Stretch] = []
    for start, end in itertools.pairwise([0, *cuts, len(units)]):
        if added[end] - added[start] + shared[start] > 2 * budget:
            branches += _plan(units[start:end], budget)
        else:
            small += units[start:end]
    if branches:
        options.append([*branches, split_units(small, budget)])
    return min(options, key=lambda stretches: sum(stretch.tokens for stretch in stretches))


def _sizes(units: list[Unit]) -> tuple[list[int], list[int]]:
    """The nodes of the tree before each unit and after the last, and what each shares with the unit before."""
    sequences = [turn.inputs for unit in units for turn in unit]
    shared = shared_with_previous(sequences)
    added = [0, *itertools.accumulate(len(s) - common for s, common in zip(sequences, shared, strict=True))]
    starts = list(itertools.accumulate(map(len, units), initial=0))
    return [added[start] for start in starts], [shared[start] for start in starts[:-1]]
