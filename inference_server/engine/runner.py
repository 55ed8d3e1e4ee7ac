"""Owns the KV cache's memory, and runs a plan through the model."""

from functools import partial

import numpy as np
import torch

from inference_server.config import DEFAULT_MEMORY_SHARE, EngineConfig
from inference_server.engine.commands import COMMANDS, CacheBudget, Forward, Release
from inference_server.engine.graphs import BUCKETS, DecodeGraphs
from inference_server.engine.scheduler import Plan
from inference_server.engine.sequence import Sequence
from inference_server.model.decoder import Decoder
from rl_base.devices.memory import free_memory, return_freed_memory, returnable_empty
from rl_base.kernels import LayerCache, StepBatch
from rl_base.models.architecture import Architecture
from rl_base.runtime.errors import InputError

LOGIT_ROWS = 256  # at a time, which bounds the memory for logits
MOST_CACHED_TOKENS = 2**22  # bounds the bookkeeping for a tiny model, whose blocks cost next to nothing


def cache_bytes_per_token(shape: Architecture, itemsize: int) -> int:
    """Keys and values, and a byte for each expert that it went to."""
    return shape.kv_values_per_token * itemsize + shape.layers * shape.active_experts


class Runner:
    def __init__(self, model: Decoder, config: EngineConfig, budget: CacheBudget | None = None) -> None:
        size = config.block_size
        block_bytes = cache_bytes_per_token(model.own_shape, model.dtype.itemsize) * size
        if budget:
            room = max(min(budget.planned, free_memory(model.device) - budget.spare), budget.least)
        else:
            room = int((config.memory_share or DEFAULT_MEMORY_SHARE) * free_memory(model.device))
        self.blocks = model.tp_group.minimum(config.num_blocks or min(room // block_bytes, MOST_CACHED_TOKENS // size))
        if self.blocks < 2:
            raise InputError(f"memory_share {config.memory_share} leaves no room for KV blocks of {block_bytes} bytes")
        self._model, self._block_size = model, size
        # The experts' grouped products wait for the host on some GPUs, which a graph forbids.
        suits_graphs = model.device.type == "cuda" and not model.shape.experts
        self._uses_graphs = suits_graphs if config.cuda_graphs is None else config.cuda_graphs
        self._cache: list[LayerCache] = []
        self._graphs: DecodeGraphs | None = None
        self._graphs_addresses: list[int] = []
        self._allocate()
        if budget and budget.warm_up:
            self._warm_up(config.step_tokens(model.device.type))

    def run(self, plan: Plan) -> torch.Tensor:
        """The final hidden state of each of the plan's tokens."""
        command = Forward(_flatten(plan))
        self._tell_group(command)
        return self.forward(command)

    def forward(self, command: Forward) -> torch.Tensor:
        if not self._cache:
            self._allocate()
        batch, copies = _unflatten(command.step, self._model.device)
        if len(copies):
            sources, targets = copies.long().unbind(1)
            for layer in self._cache:
                for blocks in (layer.keys, layer.values, layer.routing):
                    if blocks is not None:
                        blocks.index_copy_(0, targets, blocks.index_select(0, sources))
        return self._run(batch)

    def routing(self, sequence: Sequence) -> bytes:
        """The experts that its computed tokens went to, as uint8 [tokens, layers, active experts]."""
        blocks = torch.tensor(sequence.blocks, device=self._model.device)
        layers = [layer.routing[blocks].flatten(0, 1) for layer in self._cache if layer.routing is not None]
        return torch.stack(layers, dim=1)[: sequence.computed].cpu().numpy().tobytes() if layers else b""

    def release(self, command: Release) -> None:
        """Returns once all ranks have given the memory back. The next step takes the cache's again."""
        self._tell_group(command)
        self._cache = []
        if command.weights:
            self._graphs, self._graphs_addresses = None, []  # they point into the weights too
            self._model.release_weights()
        if command.weights or self._model.device.type == "cuda":  # a CPU's cache has pages of its own
            return_freed_memory(self._model.device)
        self._model.tp_group.minimum(0)

    def _tell_group(self, command: Forward | Release) -> None:
        if self._model.tp_group.size > 1 and self._model.tp_group.rank == 0:
            self._model.tp_group.tell(COMMANDS.encode(command))

    def _warm_up(self, step_tokens: int) -> None:
        """The largest step and each graph, on tokens in the spare block."""
        for tokens in (step_tokens, *(reversed(BUCKETS) if self._graphs else ())):
            rows = torch.arange(tokens + 1, dtype=torch.int32, device=self._model.device)
            zeros = torch.zeros_like(rows[1:])
            batch = StepBatch(zeros, zeros, rows[:-1], zeros[:, None] + self.blocks, rows, longest_chunk=1)
            hidden = self._run(batch)
            if self._model.tp_group.rank == 0:
                self._model.logits(hidden[:LOGIT_ROWS]).float().log_softmax(-1)

    def _run(self, batch: StepBatch) -> torch.Tensor:
        return self._graphs.run(batch) if self._graphs and self._graphs.covers(batch) else self._forward(batch)

    def _forward(self, batch: StepBatch) -> torch.Tensor:
        return self._model.hidden_states(batch, self._cache)

    def _allocate(self) -> None:
        model, shape, size = self._model, self._model.own_shape, self._block_size
        blocks = self.blocks + 1  # the spare block is for the graphs' padding
        empty = partial(returnable_empty, dtype=model.dtype, device=model.device)
        heads = empty(shape.layers, 2, blocks, shape.kv_heads, size, shape.head_dim)
        routing = empty(shape.layers, blocks, size, shape.active_experts, dtype=torch.uint8) if shape.experts else None
        self._cache = [
            LayerCache(keys.view(blocks, -1, shape.head_dim, size), values, None if routing is None else routing[layer])
            for layer, (keys, values) in enumerate(heads)
        ]
        # Graphs point into the cache. They stay valid if it comes back where it was.
        # The ranks decide as one: capturing runs an extra step, whose all-reduces every member must join.
        addresses = [part.data_ptr() for part in (heads, routing) if part is not None and self._uses_graphs]
        if not model.tp_group.minimum(int(addresses == self._graphs_addresses)):
            self._graphs_addresses = addresses
            self._graphs = DecodeGraphs(self._forward, -(-shape.max_context // size), self.blocks, model.device)


def _flatten(plan: Plan) -> bytes:
    """One array, so that a step is one message to the tensor-parallel group and one copy to the device."""
    token_ids: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    table = np.zeros((len(plan.chunks), max(len(chunk.sequence.blocks) for chunk in plan.chunks)), dtype=np.int32)
    for row, chunk in enumerate(plan.chunks):
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        sequences += [row] * (chunk.end - chunk.start)
        table[row, : len(chunk.sequence.blocks)] = chunk.sequence.blocks
    lengths = [chunk.end - chunk.start for chunk in plan.chunks]
    sizes = (len(token_ids), *table.shape, len(plan.copies), max(lengths))
    parts = (sizes, token_ids, positions, sequences, table, np.cumsum([0, *lengths]), plan.copies)
    return b"".join(np.asarray(part, dtype=np.int32).tobytes() for part in parts)


def _unflatten(step: bytes, device: torch.device) -> tuple[StepBatch, torch.Tensor]:
    numbers = np.frombuffer(step, dtype=np.int32)
    tokens, rows, width, copies, longest_chunk = numbers[:5].tolist()
    parts = torch.tensor(numbers[5:], device=device).split([tokens] * 3 + [rows * width, rows + 1, 2 * copies])
    batch = StepBatch(parts[0], parts[1], parts[2], parts[3].view(rows, width), parts[4], longest_chunk)
    return batch, parts[5].view(copies, 2)
