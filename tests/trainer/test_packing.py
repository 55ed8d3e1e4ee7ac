import itertools
from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.trainer import micro_batches
from megatron_rl.trainer.packing import TrainedTurn, pack
from rollout.trajectory import Turn

# Few symbols, so that sequences often share a start, contain each other or are equal.
IDS = st.lists(st.integers(1, 2), min_size=1, max_size=6)


def numbered(pairs):
    starts = itertools.accumulate((len(generated) for _, generated in pairs), initial=0)
    return [TrainedTurn(Turn(*pair, [], "stop"), start) for pair, start in zip(pairs, starts, strict=False)]


TURNS = st.lists(st.tuples(IDS, IDS), min_size=1, max_size=10).map(numbered)


def tree_size(turns):
    return len({tuple(turn.inputs[:end]) for turn in turns for end in range(1, len(turn.inputs) + 1)})


def split_turns(units, budget):
    return [batch for stretch in micro_batches.plan_ranks(units, budget, 1)[0] for batch in stretch.batches]


def dense_mask(batch):
    nodes = torch.arange(len(batch.token_ids))
    return (nodes <= nodes[:, None]) & (nodes[:, None] < batch.subtree_ends)


@given(TURNS, st.integers(1, 4))
def test_each_prefix_is_one_node_and_each_sampled_token_one_term_in_its_own_context(turns, multiple_of):
    batch = pack(turns, multiple_of)
    assert len(batch.token_ids) == tree_size(turns) + -tree_size(turns) % multiple_of
    assert torch.equal(dense_mask(batch).sum(1) - 1, batch.positions)
    contexts = [batch.token_ids[dense_mask(batch)[node]].tolist() for node in batch.nodes[batch.distributions]]
    found = sorted(zip(batch.terms.tolist(), contexts, batch.targets.tolist(), strict=True))
    assert found == [
        (trained.first_term + index, trained.turn.prompt_token_ids + trained.turn.generation_token_ids[:index], target)
        for trained in turns
        for index, target in enumerate(trained.turn.generation_token_ids)
    ]


@given(TURNS, st.integers(1, 30))
def test_micro_batches_keep_the_budget_and_repeat_as_little_as_any_cut_could(turns, budget):
    batches = split_turns([[turn] for turn in turns], budget)
    ordered = [turn for batch in batches for turn in batch]
    assert sorted(turn.first_term for turn in ordered) == [turn.first_term for turn in turns]

    def fits(parts):
        return all(tree_size(part) <= budget or len(part) == 1 for part in parts)

    assert fits(batches)
    cuts = (cut for count in range(len(turns)) for cut in itertools.combinations(range(1, len(turns)), count))
    splits = ([ordered[a:b] for a, b in itertools.pairwise([0, *cut, len(turns)])] for cut in cuts)
    assert sum(map(tree_size, batches)) == min(sum(map(tree_size, split)) for split in splits if fits(split))


@given(TURNS, st.integers(1, 30))
def test_the_turns_of_a_unit_stay_together(turns, budget):
    units = [turns[start : start + 2] for start in range(0, len(turns), 2)]
    for batch in split_turns(units, budget):
        whole = [unit for unit in units if unit[0] in batch]
        assert sorted(t.first_term for t in batch) == [t.first_term for unit in whole for t in unit]
        assert tree_size(batch) <= budget or len(whole) == 1


@given(TURNS, IDS, st.integers(1, 12), st.integers(1, 3), st.integers(1, 2))
def test_trunks_only_save_tokens_and_every_term_is_packed_once(turns, start, budget, ranks, unit_size):
    turns = numbered([(start + t.turn.prompt_token_ids, t.turn.generation_token_ids) for t in turns])
    units = [turns[first : first + unit_size] for first in range(0, len(turns), unit_size)]

    def packed():
        plans = micro_batches.plan_ranks(units, budget, ranks)
        return [batch for plan in plans for stretch in plan for batch in stretch.pack(1)]

    with patch.object(micro_batches, "_SHORTEST_TRUNK", 1):
        batches = packed()
    assert sum(len(batch.token_ids) for batch in batches) <= sum(len(batch.token_ids) for batch in packed())
    terms = torch.cat([batch.terms for batch in batches]).tolist()
    assert sorted(terms) == list(range(sum(len(t.turn.generation_token_ids) for t in turns)))
    for batch in batches:
        assert batch.nodes.min() >= 0
        if batch.role == "lend":
            lent = batch.token_ids[: batch.trunk.length].tolist()
        if batch.trunk:
            assert all(t.inputs[: len(lent)] == lent for t in turns if t.first_term in batch.terms)
