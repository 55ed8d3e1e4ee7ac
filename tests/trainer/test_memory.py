import re

import pytest

from inference_server.model.architecture import Architecture
from megatron_rl.config import load_config
from megatron_rl.run.memory import estimate_memory
from tests.support.training import ROOT

QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
DENSE = {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
MIXTURE = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
PLANS = {
    "qwen3_8b": QWEN3 | DENSE | {"num_key_value_heads": 8},
    "qwen3_30b_moe": QWEN3 | MIXTURE | {"num_experts": 128},
}


def estimate(plan, *overrides):
    config = load_config(ROOT / "examples/scaling" / f"{plan}.yaml", overrides)
    return estimate_memory(config, Architecture.from_config(PLANS[plan]))


@pytest.mark.parametrize("plan", PLANS)
def test_the_documented_plans_are_the_estimates_and_fit(plan):
    found = estimate(plan)
    row = re.search(rf"{plan}\.yaml.*", (ROOT / "docs/scaling.md").read_text())[0]
    assert row.endswith(" | ".join(f"{size:.1f}" for size in [*found.parts.values(), found.peak]) + " |")
    assert found.warning is None


def test_one_gpu_holds_18_bytes_a_parameter_and_that_does_not_fit():
    found = estimate("qwen3_8b", "parallel={}")
    assert sum(list(found.parts.values())[:3]) * 2**30 == pytest.approx(18 * 8.19e9, rel=0.001)
    assert "needs about" in found.warning


def test_engines_on_devices_of_their_own_share_the_cache_among_that_many():
    def cache(*overrides):
        return estimate(
            "qwen3_8b", "device=cpu", "inference.memory_share=0.9", "rollout.prompts_per_step=1", *overrides
        )

    small = ("rollout.max_tokens=8", "inference.tensor=1")
    one, two = (cache(*small, f"inference.devices={devices}").parts["KV cache"] for devices in ("[0]", "[0,1]"))
    assert one == pytest.approx(2 * two)
