"""Replays decode steps as CUDA graphs, one for each bucket of batch sizes."""

import bisect
import functools
import gc
from collections.abc import Callable

import torch

from rl_base.kernels import StepBatch

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)

Step = Callable[[], torch.Tensor]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class DecodeGraphs:
    """A graph reads fixed buffers. Rows beyond the batch compute one token in a spare block that no one reads."""

    def __init__(
        self, forward: Callable[[StepBatch], torch.Tensor], table_width: int, spare_block: int, device: torch.device
    ) -> None:
        self._forward, self._spare_block, self._device = forward, spare_block, device
        self._token_ids, self._positions = torch.zeros(2, BUCKETS[-1], dtype=torch.int32, device=device)
        self._table = torch.zeros(BUCKETS[-1], table_width, dtype=torch.int32, device=device)
        self._rows = torch.arange(BUCKETS[-1] + 1, dtype=torch.int32, device=device)
        self._replays: dict[int, Step] = {}
        if device.type == "cuda":
            self._pool, self._stream = torch.cuda.graph_pool_handle(), _capture_stream(device)

    def covers(self, batch: StepBatch) -> bool:
        return batch.longest_chunk == 1 and len(batch.token_ids) <= BUCKETS[-1]

    def run(self, batch: StepBatch) -> torch.Tensor:
        """The result is valid until the next call."""
        count, width = batch.block_table.shape
        size = BUCKETS[bisect.bisect_left(BUCKETS, count)]
        self._token_ids[:count].copy_(batch.token_ids)
        self._positions[:count].copy_(batch.positions)
        self._table[:count, :width].copy_(batch.block_table)
        self._positions[count:size].zero_()
        self._table[count:size, :1].fill_(self._spare_block)
        if size not in self._replays:
            columns = (self._token_ids[:size], self._positions[:size], self._rows[:size])
            fixed = StepBatch(*columns, self._table[:size], self._rows[: size + 1], longest_chunk=1)
            self._replays[size] = self._capture(lambda: self._forward(fixed))
        return self._replays[size]()[:count]

    def _capture(self, step: Step) -> Step:
        if self._device.type != "cuda":
            return step
        graph, main_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        with torch.cuda.stream(self._stream):
            step()  # compiles kernels, which capture forbids; storing the same keys and values twice is harmless
            gc.disable()  # collecting an old graph would spoil the capture
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                gc.enable()
                graph.capture_end()
        main_stream.wait_stream(self._stream)

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay
