"""Packs turns into prefix trees, so that the trainer computes each shared token once.

Sorted by their ids, sequences are the leaves of their tree in depth-first order, and each adds only what
it does not share with the one before. In that order every subtree is one run of tokens.
"""

import base64
import itertools
import math
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch

from rollout.trajectory import Turn


@dataclass(frozen=True)
class TrainedTurn:
    turn: Turn
    first_term: int  # its sampled tokens are the step's loss terms from this index on

    @property
    def inputs(self) -> list[int]:
        """The last sampled token predicts nothing, so it needs no forward pass."""
        return self.turn.prompt_token_ids + self.turn.generation_token_ids[:-1]


@dataclass(frozen=True)
class PackedBatch:
    # One entry per node. Node i attends to node j where j <= i < subtree_ends[j].
    token_ids: torch.Tensor
    positions: torch.Tensor
    subtree_ends: torch.Tensor
    routing: torch.Tensor  # uint8 [nodes, layers x active experts]; empty unless every turn has recorded it
    # One entry per distribution that was sampled from: a node's logits under one sampling setting.
    nodes: torch.Tensor
    temperatures: torch.Tensor
    kept_ids: torch.Tensor  # [distributions, most kept], padded with -1; all -1 where nothing was cut
    # One entry per loss term, ordered by distribution. Siblings may share a distribution and even a target.
    distributions: torch.Tensor
    targets: torch.Tensor
    terms: torch.Tensor

    def to(self, device: torch.device) -> Self:
        return replace(self, **{field.name: getattr(self, field.name).to(device) for field in fields(self)})


def split_turns(units: list[list[TrainedTurn]], budget: int, at_least: int = 1) -> list[list[TrainedTurn]]:
    """Micro-batches of at most `budget` nodes, cut where the fewest tokens are computed twice.

    The turns of a unit stay together, and a unit that is larger than the budget gets a micro-batch of its own.
    `at_least` asks for that many micro-batches of like size, for ranks that would otherwise idle.
    """
    units = sorted((sorted(unit, key=lambda turn: turn.inputs) for unit in units), key=lambda unit: unit[0].inputs)
    sequences = [turn.inputs for unit in units for turn in unit]
    shared = _shared_with_previous(sequences)
    added = [0, *itertools.accumulate(len(s) - common for s, common in zip(sequences, shared, strict=True))]
    starts = [0, *itertools.accumulate(map(len, units))]
    budget = min(budget, math.ceil(1.2 * added[-1] / at_least)) if at_least > 1 else budget

    # best[end] is the least (tokens, micro-batches, sum of squared sizes) for units[:end], and where its last starts.
    best = [((0, 0, 0), 0)]
    for end in range(1, len(units) + 1):
        options: list[tuple[tuple[int, int, int], int]] = []
        for start in reversed(range(end)):
            size = added[starts[end]] - added[starts[start]] + shared[starts[start]]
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
    return batches[::-1]


def pack(turns: list[TrainedTurn], multiple_of: int = 1) -> PackedBatch:
    """One micro-batch, padded with lone tokens to a multiple of `multiple_of` nodes, and never empty."""
    turns = sorted(turns, key=lambda turn: turn.inputs)
    sequences = [turn.inputs for turn in turns]
    token_ids: list[int] = []
    positions: list[int] = []
    subtree_ends = np.zeros(sum(map(len, sequences)) + multiple_of, dtype=np.int64)
    path: list[int] = []  # the nodes of the sequence at hand
    distributions: dict[tuple[int, float, tuple[int, ...]], int] = {}
    terms: list[tuple[int, int, int]] = []
    routing: list[np.ndarray] = []
    for trained, sequence, shared in zip(turns, sequences, _shared_with_previous(sequences), strict=True):
        path[shared:] = range(len(token_ids), len(token_ids) + len(sequence) - shared)
        token_ids += sequence[shared:]
        positions += range(shared, len(sequence))
        subtree_ends[path] = len(token_ids)
        turn = trained.turn
        if turn.expert_routing:
            routing.append(
                np.frombuffer(base64.b64decode(turn.expert_routing), np.uint8).reshape(len(sequence), -1)[shared:]
            )
        for index, target in enumerate(turn.generation_token_ids):
            # A greedy token records the model's raw log-probability.
            kept = tuple(turn.generation_kept_ids[index]) if turn.generation_kept_ids and turn.temperature else ()
            key = (path[len(turn.prompt_token_ids) - 1 + index], turn.temperature or 1.0, kept)
            terms.append((distributions.setdefault(key, len(distributions)), target, trained.first_term + index))

    real = len(token_ids)
    padding = -real % multiple_of if real else multiple_of
    subtree_ends[real : real + padding] = range(real + 1, real + padding + 1)
    kept_ids = np.full((len(distributions), max((len(key[2]) for key in distributions), default=0)), -1)
    for row, (_, _, kept) in enumerate(distributions):
        kept_ids[row, : len(kept)] = kept
    routed = np.concatenate(routing) if routing and len(routing) == len(turns) else np.zeros((1, 0), np.uint8)
    term_columns = torch.tensor(sorted(terms), dtype=torch.int64).reshape(-1, 3).T.contiguous()
    return PackedBatch(
        token_ids=torch.tensor(token_ids + [0] * padding),
        positions=torch.tensor(positions + [0] * padding),
        subtree_ends=torch.tensor(subtree_ends[: real + padding]),
        routing=torch.from_numpy(np.pad(routed, [(0, padding), (0, 0)], mode="edge")),
        nodes=torch.tensor([key[0] for key in distributions], dtype=torch.int64),
        temperatures=torch.tensor([key[1] for key in distributions], dtype=torch.float32),
        kept_ids=torch.from_numpy(kept_ids),
        distributions=term_columns[0],
        targets=term_columns[1],
        terms=term_columns[2],
    )


def _shared_with_previous(sequences: list[list[int]]) -> list[int]:
    lengths = []
    for previous, sequence in itertools.pairwise([[], *sequences]):
        different = (index for index, (a, b) in enumerate(zip(previous, sequence, strict=False)) if a != b)
        lengths.append(next(different, min(len(previous), len(sequence))))
    return lengths
