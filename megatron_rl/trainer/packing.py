"""Packs turns into prefix trees, so that the trainer computes each shared token once.

Sorted by their ids, sequences are the leaves of their tree in depth-first order, and each adds only what
it does not share with the one before. In that order every subtree is one run of tokens.
"""

import base64
import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch

from rollout.trajectory import Turn


@dataclass(frozen=True)
class TrainedTurn:
    turn: Turn
    first_term: int  # its sampled tokens are the step's loss terms from this index on

    @cached_property
    def inputs(self) -> list[int]:
        """The last sampled token predicts nothing, so it needs no forward pass."""
        return self.turn.prompt_token_ids + self.turn.generation_token_ids[:-1]


@dataclass
class Trunk:
    """A prefix of more micro-batches than two, which only two compute.

    The first lends its keys and values to those that follow. The last settles: its backward pass takes up the
    gradients that they left. Megatron's schedules keep that order, with pipeline stages too.
    """

    length: int
    heads: dict[object, torch.Tensor] = field(default_factory=dict)  # by layer
    gradients: dict[object, torch.Tensor] = field(default_factory=dict)


TrunkRole = Literal["lend", "borrow", "settle"]


@dataclass(frozen=True)
class PackedBatch:
    # One entry per node. Node i attends to node j where j <= i < subtree_ends[j].
    # A borrowed trunk's nodes are in `positions` and `subtree_ends` only.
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
    trunk: Trunk | None = None
    role: TrunkRole | None = None

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: it.to(device) for name, it in vars(self).items() if torch.is_tensor(it)}
        return replace(self, **moved)


def pack(
    turns: list[TrainedTurn], multiple_of: int = 1, trunk: Trunk | None = None, role: TrunkRole | None = None
) -> PackedBatch:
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
    for trained, sequence, shared in zip(turns, sequences, shared_with_previous(sequences), strict=True):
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

    real, borrowed = len(token_ids), trunk.length if trunk and role == "borrow" else 0
    padding = -(real - borrowed) % multiple_of if real else multiple_of
    subtree_ends[real : real + padding] = range(real + 1, real + padding + 1)
    kept_ids = np.full((len(distributions), max((len(key[2]) for key in distributions), default=0)), -1)
    for row, (_, _, kept) in enumerate(distributions):
        kept_ids[row, : len(kept)] = kept
    routed = np.zeros((0, 0), np.uint8)
    if routing and len(routing) == len(turns):
        routed = np.pad(np.concatenate(routing), [(0, padding), (0, 0)], mode="edge")[borrowed:]
    term_columns = torch.tensor(sorted(terms), dtype=torch.int64).reshape(-1, 3).T.contiguous()
    return PackedBatch(
        token_ids=torch.tensor(token_ids[borrowed:] + [0] * padding),
        positions=torch.tensor(positions + [0] * padding),
        subtree_ends=torch.tensor(subtree_ends[: real + padding]),
        routing=torch.from_numpy(routed),
        nodes=torch.tensor([key[0] - borrowed for key in distributions], dtype=torch.int64),
        temperatures=torch.tensor([key[1] for key in distributions], dtype=torch.float32),
        kept_ids=torch.from_numpy(kept_ids),
        distributions=term_columns[0],
        targets=term_columns[1],
        terms=term_columns[2],
        trunk=trunk,
        role=role,
    )


def shared_with_previous(sequences: list[list[int]]) -> list[int]:
    lengths = []
    for previous, sequence in itertools.pairwise([[], *sequences]):
        different = (index for index, (a, b) in enumerate(zip(previous, sequence, strict=False)) if a != b)
        lengths.append(next(different, min(len(previous), len(sequence))))
    return lengths
