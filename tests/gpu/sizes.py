"""Real shapes, so that the cases compile the few variants of each kernel that users run.

Without a GPU they shrink, and `make test` takes all but the whole runs. docs/gpu.md says how to add a case.
"""

from tests.support.device import DEVICE

ON_GPU = DEVICE == "cuda"
LONG_CONTEXT = 16384 if ON_GPU else 600
VOCABULARY = 151936 if ON_GPU else 2500
# Narrow and shallow, with the head size and grouping of Qwen3-1.7B.
DENSE = {
    "architecture": "qwen3",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "initializer_range": 0.02,
}
MIXTURE = DENSE | {"architecture": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 128}
