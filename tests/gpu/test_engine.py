"""The engine in bf16, with heads of 128, against transformers."""

import random

import pytest
import torch

from inference_server import SamplingParams
from inference_server.transport.protocol import Submit
from tests.gpu.oracle import load_oracle, log_probs
from tests.gpu.sizes import DENSE, LONG_CONTEXT, MIXTURE, VOCABULARY
from tests.support.engines import drain, load_engine

# Two heads keep transformers' attention over a long context small. Wide weights make the context matter.
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCABULARY, "initializer_range": 0.05}


@pytest.mark.parametrize(
    ("shape", "graphs"), [(DENSE, True), (DENSE, False), (MIXTURE, None)], ids=["graphs", "no_graphs", "experts"]
)
@torch.no_grad()
def test_log_probs_match_transformers_in_long_and_short_contexts(tiny_model, shape, graphs):
    folder, rng = tiny_model(**shape | SHAPE), random.Random(0)
    engine, oracle = load_engine(folder, "bf16", num_blocks=2048, cuda_graphs=graphs), load_oracle(folder)
    prompts = [rng.choices(range(VOCABULARY), k=length) for length in (LONG_CONTEXT, 300, 17, 1)]
    for _ in range(2):  # the second time in a cache that was given back, where graphs may point to the old one
        for key, prompt in enumerate(prompts):  # they end one by one, so the batch shrinks through the graphs' buckets
            engine.submit(Submit(key, prompt, SamplingParams(max_tokens=40 - 8 * key, seed=key), n=key + 1))
        for key, samples in drain(engine).items():
            assert [len(sample.token_ids) for sample in samples] == [40 - 8 * key] * (key + 1)
            exact = torch.cat([log_probs(oracle, prompts[key], sample.token_ids) for sample in samples]).cpu()
            errors = (torch.tensor([sample.log_probs for sample in samples]).flatten() - exact).abs()
            assert errors.median() < 0.03
            # Rounding sends a few tokens to another expert than transformers does.
            assert shape is MIXTURE or errors.max() < 0.1
        engine.release_cache()
