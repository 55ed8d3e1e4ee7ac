"""Runs the scheduler against a model of the KV cache in which each slot holds the prefix that computed it."""

import random

import pytest

from inference_server import SamplingParams
from inference_server.engine.blocks import BlockPool
from inference_server.engine.scheduler import Scheduler
from inference_server.engine.sequence import Sequence
from inference_server.transport.protocol import Submit
from tests.support.scheduling import simulate_step


@pytest.mark.parametrize("seed", range(60))
def test_every_token_sees_its_own_prefix_and_no_block_leaks(seed):
    rng = random.Random(seed)
    size, total, budget = rng.choice([1, 2, 4]), rng.randint(8, 24), rng.randint(1, 30)
    pool = BlockPool(total)
    scheduler = Scheduler(pool, size, budget)
    memory = [[None] * size for _ in range(total)]
    arrivals, owed, version = list(range(25)), {}, 0

    for _ in range(50_000):
        if arrivals and rng.random() < 0.3:
            prompt = rng.choices([0, 1], [9, 1], k=rng.randint(1, min(total * size - 1, 20)))
            limit = rng.randint(1, total * size - len(prompt))
            request = Submit(arrivals.pop(), prompt, SamplingParams(max_tokens=limit), n=rng.randint(1, 4))
            owed[request.request_id] = request.n
            scheduler.waiting.append(Sequence(request, 0, list(prompt)))
        if owed and rng.random() < 0.01:
            aborted = rng.choice(list(owed))
            scheduler.abort(aborted)
            del owed[aborted]
        if rng.random() < 0.02:
            version += 1
            scheduler.weights_changed(recompute=rng.random() < 0.3)
        if not (scheduler.running or scheduler.waiting):
            if not arrivals:
                break
            continue

        plan = scheduler.schedule()
        assert 0 < sum(chunk.end - chunk.start for chunk in plan.chunks) <= budget
        for target, content in [(target, memory[source].copy()) for source, target in plan.copies]:
            memory[target] = content
        for chunk in plan.chunks:
            tokens, blocks = chunk.sequence.token_ids, chunk.sequence.blocks
            for position in range(chunk.start, chunk.end):
                memory[blocks[position // size]][position % size] = (tokens[: position + 1], version)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            for position in range(chunk.end):
                prefix, computed_by = memory[sequence.blocks[position // size]][position % size]
                assert prefix == sequence.token_ids[: position + 1]
                assert computed_by == version or sequence.stale
            if chunk.end == len(sequence.token_ids):
                forks = scheduler.fork(sequence, sequence.request.n - 1) if sequence.generated == 0 else []
                for sample in [sequence, *forks]:
                    sample.token_ids.append(rng.choices([0, 1], [9, 1])[0])
                    if sample.generated == sample.request.params.max_tokens:
                        scheduler.finish(sample)
                        owed[sample.request.request_id] -= 1
        held = [block for sequence in scheduler.running for block in sequence.blocks]
        assert [pool.references(block) for block in range(total)] == [held.count(block) for block in range(total)]
        assert pool.available == total - len(set(held))

    assert not arrivals
    assert not any(owed.values())
    assert pool.available == total


def test_once_it_knows_the_replies_lengths_it_seldom_throws_work_away():
    scheduler = Scheduler(BlockPool(1800), 16, 8192)  # for a third of the replies
    first, second = (simulate_step(scheduler, groups=8, samples=16, max_tokens=1024, seed=seed) for seed in (0, 1))
    assert second.recomputed < 0.05 < first.recomputed
    assert second.steps < 1.1 * first.steps


def test_a_high_limit_does_not_keep_short_replies_apart():
    scheduler = Scheduler(BlockPool(2000), 16, 8192)  # for four replies of the limit's length
    steps = [simulate_step(scheduler, 8, 16, max_tokens=8192, typical=0.005, seed=seed).steps for seed in (0, 1)]
    assert steps[1] < 300  # the longest reply's, about
