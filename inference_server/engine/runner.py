"""Owns the KV cache's memory, and runs a plan through the model."""

from functools import partial

import numpy as np
import torch

from inference_server.config import EngineConfig
from inference_server.engine.graphs import DecodeGraphs
from inference_server.engine.scheduler import Chunk, Plan
from inference_server.hardware import free_memory
from inference_server.kernels.layout import LayerCache, StepBatch
from inference_server.model.decoder import Decoder

_MOST_TOKENS = 2**22  # bounds the bookkeeping for a tiny model, whose blocks cost next to nothing


class Runner:
    def __init__(self, model: Decoder, config: EngineConfig) -> None:
        shape, size = model.shape, config.block_size
        block_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * size * model.dtype.itemsize
        affordable = int(config.memory_share * free_memory(model.device)) // block_bytes
        self.blocks = config.num_blocks or min(affordable, _MOST_TOKENS // size)
        if self.blocks < 2:
            raise ValueError(f"memory_share {config.memory_share} leaves no room for KV blocks of {block_bytes} bytes")
        self._model, self._block_size = model, size
        self._uses_graphs = model.device.type == "cuda" if config.cuda_graphs is None else config.cuda_graphs
        self._cache: list[LayerCache] = []
        self._graphs: DecodeGraphs | None = None
        self._allocate()

    def run(self, plan: Plan) -> torch.Tensor:
        """The final hidden state of each of the plan's tokens."""
        if not self._cache:
            self._allocate()
        if plan.copies:
            sources, targets = torch.tensor(plan.copies, device=self._model.device).unbind(1)
            for layer in self._cache:
                for blocks in (layer.keys, layer.values):
                    blocks.index_copy_(0, targets, blocks.index_select(0, sources))
        batch = _batch(plan.chunks, self._model.device)
        return self._graphs.run(batch) if self._graphs and self._graphs.covers(batch) else self._forward(batch)

    def release(self) -> None:
        """Gives the cache's memory back until the next step. The graphs point into it, so they go too."""
        self._cache, self._graphs = [], None
        torch.cuda.empty_cache()

    def _forward(self, batch: StepBatch) -> torch.Tensor:
        return self._model.hidden_states(batch, self._cache)

    def _allocate(self) -> None:
        model, shape, size = self._model, self._model.shape, self._block_size
        heads = (self.blocks + 1, shape.kv_heads)  # the spare block is for the graphs' padding
        empty = partial(torch.empty, dtype=model.dtype, device=model.device)
        self._cache = [
            LayerCache(empty(*heads, shape.head_dim, size), empty(*heads, size, shape.head_dim))
            for _ in range(shape.layers)
        ]
        if self._uses_graphs:
            self._graphs = DecodeGraphs(self._forward, -(-shape.max_context // size), self.blocks, model.device)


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
    lengths = [chunk.end - chunk.start for chunk in chunks]
    columns = torch.tensor(np.array([token_ids, positions, sequences], dtype=np.int32), device=device).unbind()
    starts = torch.tensor(np.cumsum([0, *lengths], dtype=np.int32), device=device)
    return StepBatch(columns[0], columns[1], columns[2], torch.tensor(table, device=device), starts, max(lengths))
