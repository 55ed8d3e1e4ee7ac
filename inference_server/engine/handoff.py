"""New weights, from trainer to engine: under their Hugging Face names, through one bounded shared buffer.

The buffer is anonymous shared memory on CPU and a CUDA IPC allocation on a GPU. The socket carries only
its table of contents.
"""

import math
import mmap
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import zmq
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from inference_server.engine.engine import Engine
from inference_server.launch import Launch
from inference_server.transport.codec import Codec

BUCKET_BYTES = {"cpu": 2**25, "cuda": 2**29}
_POLL_MILLISECONDS = 100


@dataclass(frozen=True)
class Piece:
    name: str
    first_row: int
    shape: list[int]
    offset: int  # in elements


@dataclass(frozen=True)
class Attach:
    """Engine to trainer, once. Answered by `Attached` before the first bucket."""

    pid: int


@dataclass(frozen=True)
class Attached:
    cuda_handle: list[Any] | None


@dataclass(frozen=True)
class Bucket:
    pieces: list[Piece]


@dataclass(frozen=True)
class Commit:
    version: int
    recompute: bool


@dataclass(frozen=True)
class Release:
    """An update begins, and can use the memory of an idle KV cache."""


@dataclass(frozen=True)
class Taken:
    """The engine's answer to a bucket, a commit or a release."""

    busy_seconds: float


_CODEC: Codec[Any] = Codec(Attach | Attached | Bucket | Commit | Release | Taken)


class WeightSender:
    """`check` is called while waiting, and raises if the engine has died."""

    def __init__(self, launch: Launch, dtype: torch.dtype, device: torch.device, check: Callable[[], None]) -> None:
        assert launch.bucket_fd is not None
        self._check = check
        self._engines: dict[int, bytes] = {}
        self._socket = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.bind(launch.weights_address)
        if device.type == "cuda":
            self._buffer = torch.empty(BUCKET_BYTES["cuda"] // dtype.itemsize, dtype=dtype, device=device)
        else:
            os.ftruncate(launch.bucket_fd, BUCKET_BYTES["cpu"])
            self._buffer = _map(launch.bucket_fd, dtype)
        self.engine_busy_seconds = 0.0

    def close(self) -> None:
        self._socket.close(linger=0)

    def send(self, pid: int, weights: Iterable[tuple[str, torch.Tensor]], version: int, recompute: bool) -> None:
        """Returns once the engine with this pid samples from `weights`. It takes no step in between."""
        pieces: list[Piece] = []
        used = 0
        for name, weight in weights:
            first_row, row_size = 0, weight[0].numel()
            while first_row < len(weight):
                rows = weight[first_row : first_row + (len(self._buffer) - used) // row_size]
                if len(rows) == 0:
                    self._call(pid, Bucket(pieces))
                    pieces, used = [], 0
                    continue
                self._buffer[used : used + rows.numel()].view(rows.shape).copy_(rows)
                pieces.append(Piece(name, first_row, list(rows.shape), used))
                first_row, used = first_row + len(rows), used + rows.numel()
        self._call(pid, Bucket(pieces))
        self._call(pid, Commit(version, recompute))

    def release_cache(self, pid: int) -> None:
        self._call(pid, Release())

    def _call(self, pid: int, message: Bucket | Commit | Release) -> None:
        while pid not in self._engines:
            self._receive()
        _finish_copies(self._buffer)
        self._socket.send_multipart([self._engines[pid], _CODEC.encode(message)])
        while self._receive() != self._engines[pid]:
            pass

    def _receive(self) -> bytes | None:
        """The engine that took something, if that is what the next message says."""
        while not self._socket.poll(_POLL_MILLISECONDS):
            self._check()
        engine, frame = self._socket.recv_multipart()
        message = _CODEC.decode(frame)
        if isinstance(message, Taken):
            self.engine_busy_seconds = message.busy_seconds
            return engine
        self._engines[message.pid] = engine
        # After the tensor's class, size, stride, offset, storage class and dtype, the rest is plain data.
        handle = list(reduce_tensor(self._buffer)[1][6:]) if self._buffer.is_cuda else None
        self._socket.send_multipart([engine, _CODEC.encode(Attached(handle))])
        return None


class WeightReceiver:
    def __init__(self, launch: Launch, engine: Engine) -> None:
        assert launch.bucket_fd is not None
        self._bucket_fd, self._engine = launch.bucket_fd, engine
        self._buffer = torch.empty(0)
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.connect(launch.weights_address)
        self.socket.send(_CODEC.encode(Attach(os.getpid())))

    def receive(self) -> None:
        """Takes what waits on the socket. Once a hand-off has begun, returns only when it is complete."""
        model, message = self._engine.model, _CODEC.decode(self.socket.recv())
        if isinstance(message, Attached):
            self._buffer = self._open(message.cuda_handle)
            return
        if isinstance(message, Release):
            self._engine.release_cache()
            self._answer()
            return
        missing = {name: shape[0] for name, shape in model.shape.weight_shapes().items()}
        while isinstance(message, Bucket):
            for piece in message.pieces:
                rows = self._buffer[piece.offset : piece.offset + math.prod(piece.shape)].view(piece.shape)
                model.write_weight(piece.name, rows, piece.first_row)
                missing[piece.name] -= len(rows)
            self._answer()
            message = _CODEC.decode(self.socket.recv())
        if incomplete := [name for name, rows in missing.items() if rows]:
            raise RuntimeError(f"weight version {message.version} came without all of {incomplete[:3]}")
        self._engine.weights_changed(message.version, message.recompute)
        self._answer()

    def _answer(self) -> None:
        _finish_copies(self._buffer)
        self.socket.send(_CODEC.encode(Taken(self._engine.stats().busy_seconds)))

    def _open(self, cuda_handle: list[Any] | None) -> torch.Tensor:
        dtype = self._engine.model.dtype
        if cuda_handle is None:
            return _map(self._bucket_fd, dtype)
        size = (BUCKET_BYTES["cuda"] // dtype.itemsize,)
        return rebuild_cuda_tensor(torch.Tensor, size, (1,), 0, torch.storage.TypedStorage, dtype, *cuda_handle)


def _map(fd: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(fd, 0), dtype=dtype)


def _finish_copies(buffer: torch.Tensor) -> None:
    if buffer.is_cuda:
        torch.cuda.synchronize(buffer.device)
