import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.packing import TrainedTurn, pack, split_turns
from rollout.trajectory import Turn

# Few symbols, so that sequences often share a start, contain each other or are equal.
IDS = st.lists(st.integers(1, 2), min_size=1, max_size=6)


def numbered(pairs):
    starts = itertools.accumulate((len(generated) for _, generated in pairs), initial=0)
    return [TrainedTurn(Turn(*pair, [], "stop"), start) for pair, start in zip(pairs, starts, strict=False)]


TURNS = st.lists(st.tuples(IDS, IDS), min_size=1, max_size=10).map(numbered)


def tree_size(turns):
    return len({tuple(turn.inputs[:end]) for turn in turns for end in range(1, len(turn.inputs) + 1)})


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
