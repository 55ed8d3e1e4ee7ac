"""Replays the parts of a step as CUDA graphs, one for each bucket of batch sizes."""

import bisect
import functools
import gc
from collections.abc import Callable, Hashable

import torch

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)

Step = Callable[[], torch.Tensor]


def bucket_for(rows: int) -> int:
    return BUCKETS[bisect.bisect_left(BUCKETS, rows)]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class Graphs:
    """A graph reads fixed buffers. On a CPU the function is called on those, so that all but the capture is tested."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.replays: dict[Hashable, tuple[list[torch.Tensor], Step]] = {}
        if device.type == "cuda":
            self._pool, self._stream = torch.cuda.graph_pool_handle(), _capture_stream(device)

    def run(self, key: Hashable, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        """`key` must decide the function and the shapes."""
        if key not in self.replays:
            buffers = [tensor.clone() for tensor in inputs]
            self.replays[key] = buffers, self._capture(functools.partial(function, *buffers))
        buffers, replay = self.replays[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        return replay().clone()  # all graphs share their memory, so the next one may write over this output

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
