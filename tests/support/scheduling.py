"""The real scheduler on one step's groups, with log-normal reply lengths and no model."""

import random
from types import SimpleNamespace

from inference_server import SamplingParams
from inference_server.engine.sequence import Sequence
from inference_server.transport.protocol import Submit

PROMPT_TOKENS = 200


def simulate_step(scheduler, groups, samples, max_tokens, typical=0.6, seed=0):
    """Gives its steps, and the tokens computed again for each one generated."""
    rng, lengths = random.Random(seed), {}
    for group in range(groups):
        prompt = [rng.getrandbits(17) for _ in range(PROMPT_TOKENS)]
        request = Submit(group, prompt, SamplingParams(max_tokens=max_tokens), samples)
        scheduler.waiting.append(Sequence(request, group, list(prompt)))
    steps = computed = 0
    while scheduler.running or scheduler.waiting:
        steps += 1
        for chunk in scheduler.schedule().chunks:
            computed, sequence = computed + chunk.end - chunk.start, chunk.sequence
            if chunk.end < len(sequence.token_ids):
                continue
            for sample in [sequence, *([] if sequence.generated else scheduler.fork(sequence, samples - 1))]:
                if sample not in lengths:
                    lengths[sample] = min(int(rng.lognormvariate(0, 0.6) * typical * max_tokens) + 1, max_tokens)
                sample.token_ids.append(rng.getrandbits(17))
                if sample.generated == lengths[sample]:
                    scheduler.finish(sample)
    generated = sum(lengths.values())
    needed = groups * PROMPT_TOKENS + generated - len(lengths)
    return SimpleNamespace(steps=steps, recomputed=(computed - needed) / generated)
