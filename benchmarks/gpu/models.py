"""Models of real shapes with random weights, written in seconds and without touching a GPU."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from rl_base.models.architecture import Architecture
from tests.support.tiny_models import byte_tokenizer

QWEN3_1_7B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
QWEN3_0_6B = QWEN3_1_7B | {"hidden_size": 1024, "intermediate_size": 3072}
# What stands in for either on a CPU.
SMALL_QWEN3 = QWEN3_1_7B | {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
SMALL_QWEN3 |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def write_random_model(folder: Path, description: dict[str, Any]) -> Path:
    """Its tokenizer has one id for each byte, and no text for the rest of the vocabulary."""
    tokenizer, shapes = byte_tokenizer(), Architecture.from_config(description).weight_shapes()

    def draw(name: str) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if "norm" in name else 0.0
        return torch.empty(shapes[name]).normal_(mean, 0.02, generator=generator).bfloat16()

    tokenizer.save_pretrained(folder)
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    (folder / "config.json").write_text(json.dumps(description | tokens))
    with ThreadPoolExecutor() as threads:
        weights = dict(zip(shapes, threads.map(draw, shapes), strict=True))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
