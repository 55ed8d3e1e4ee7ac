"""Owns the KV cache's memory, and runs a plan through the model."""

import numpy as np
import torch

from inference_server.config import EngineConfig
from inference_server.engine.scheduler import Chunk, Plan
from inference_server.hardware import free_memory
from inference_server.kernels.layout import LayerCache, StepBatch
from inference_server.model.decoder import Decoder


class Runner:
    def __init__(self, model: Decoder, config: EngineConfig) -> None:
        shape, size = model.shape, config.block_size
        block_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * size * model.dtype.itemsize
        affordable = int(config.memory_share * free_memory(model.device)) // block_bytes
        self.blocks = config.num_blocks or min(affordable, _MOST_TOKENS // size)
        if self.blocks < 2:
            raise ValueError(f"memory_share {config.memory_share} leaves no room for KV blocks of {block_bytes} bytes")
        self._model = model
        self._memory = torch.empty(
            (shape.layers, 2, self.blocks, shape.kv_heads, size, shape.head_dim), dtype=model.dtype, device=model.device
        )
        self._cache = [
            LayerCache(keys.view(self.blocks, shape.kv_heads, shape.head_dim, size), values)
            for keys, values in self._memory
        ]

    def run(self, plan: Plan) -> torch.Tensor:
        """The final hidden state of each of the plan's tokens."""
        if plan.copies:
            sources, targets = (list(blocks) for blocks in zip(*plan.copies, strict=True))
            for layer in self._memory:
                layer[:, targets] = layer[:, sources]
        return self._model.hidden_states(_batch(plan.chunks, self._model.device), self._cache)


_MOST_TOKENS = 2**22  # bounds the bookkeeping for a tiny model, whose blocks cost next to nothing


def _batch(chunks: list[Chunk], device: torch.device) -> StepBatch:
    token_ids: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    table = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), dtype=np.int32)
    for row, chunk in enumerate(chunks):
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        sequences += [row] * (chunk.end - chunk.start)
        table[row, : len(chunk.sequence.blocks)] = chunk.sequence.blocks
    columns = torch.from_numpy(np.array([token_ids, positions, sequences], dtype=np.int32)).to(device)
    return StepBatch(columns[0], columns[1], columns[2], torch.from_numpy(table).to(device))
