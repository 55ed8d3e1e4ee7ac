"""New weights, from trainer to engines: under their Hugging Face names, through one bounded shared buffer.

The buffer is anonymous shared memory on CPU and a CUDA IPC allocation on a GPU. The socket carries only
its table of contents. Each of a host's engine processes takes its own share out of it.
"""

import math
import mmap
import os
import statistics
from collections.abc import Iterable
from typing import Any

import torch
import zmq
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from inference_server.engine.engine import Engine
from inference_server.engine.orders import ORDERS, Attach, Attached, Bucket, Commit, Piece, Release, Taken
from inference_server.launch import Launch
from inference_server.model.decoder import Decoder
from inference_server.replicas import Replicas

BUCKET_BYTES = {"cpu": 2**25, "cuda": 2**29}
_POLL_MILLISECONDS = 100


class WeightSender:
    """Its calls raise ChildFailed if an engine dies meanwhile."""

    def __init__(self, replicas: Replicas, dtype: torch.dtype, device: torch.device) -> None:
        launch, self._replicas = replicas.launch, replicas
        assert launch.bucket_fd is not None
        self._identities: dict[int, bytes] = {}
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.bind(launch.weights_address)
        if device.type == "cuda":
            self._buffer = torch.empty(BUCKET_BYTES["cuda"] // dtype.itemsize, dtype=dtype, device=device)
        else:
            os.ftruncate(launch.bucket_fd, BUCKET_BYTES["cpu"])
            self._buffer = _map(launch.bucket_fd, dtype)
        self.engine_busy_seconds = 0.0

    def close(self) -> None:
        self._socket.close(linger=0)

    def send(self, weights: Iterable[tuple[str, torch.Tensor]], commit: Commit, compare: bool = False) -> None:
        """Returns once the engines sample from `weights`. They take no step in between.

        With `compare` they write nothing, and fail unless they hold these weights already.
        """
        pieces: list[Piece] = []
        used = 0
        for name, weight in weights:
            first_row, row_size = 0, weight[0].numel()
            while first_row < len(weight):
                rows = weight[first_row : first_row + (len(self._buffer) - used) // row_size]
                if len(rows) == 0:
                    self._call(Bucket(pieces, compare))
                    pieces, used = [], 0
                    continue
                self._buffer[used : used + rows.numel()].view(rows.shape).copy_(rows)
                pieces.append(Piece(name, first_row, list(rows.shape), used))
                first_row, used = first_row + len(rows), used + rows.numel()
        self._call(Bucket(pieces, compare))
        self._call(commit)

    def release_cache(self) -> None:
        self._call(Release())

    def _call(self, order: Bucket | Commit | Release) -> None:
        while not self._identities.keys() >= set(self._replicas.leader_pids):
            self._receive()
        engines = {self._identities[pid] for pid in self._replicas.leader_pids}
        _finish_copies(self._buffer)
        for engine in engines:
            self._socket.send_multipart([engine, ORDERS.encode(order)])
        busy_seconds: dict[bytes, float] = {}
        while busy_seconds.keys() != engines:
            engine, answer = self._receive()
            if isinstance(answer, Taken) and engine in engines:
                busy_seconds[engine] = answer.busy_seconds
        self.engine_busy_seconds = statistics.fmean(busy_seconds.values())

    def _receive(self) -> tuple[bytes, Attach | Taken]:
        while not self._socket.poll(_POLL_MILLISECONDS):
            self._replicas.supervisor.check()
        engine, frame = self._socket.recv_multipart()
        if isinstance(message := ORDERS.decode(frame), Attach):
            self._identities[message.pid] = engine
            # After the tensor's class, size, stride, offset, storage class and dtype, the rest is plain data.
            handle = list(reduce_tensor(self._buffer)[1][6:]) if self._buffer.is_cuda else None
            self._socket.send_multipart([engine, ORDERS.encode(Attached(handle))])
        return engine, message


class BucketReader:
    """One process's view of the buffer."""

    def __init__(self, bucket_fd: int, model: Decoder) -> None:
        self._bucket_fd, self._model = bucket_fd, model
        self._buffer = torch.empty(0)

    def take(self, order: Attached | Bucket) -> None:
        if isinstance(order, Attached):
            self._buffer = self._open(order.cuda_handle)
            return
        for piece in order.pieces:
            rows = self._buffer[piece.offset : piece.offset + math.prod(piece.shape)].view(piece.shape)
            if not order.compare:
                self._model.write_weight(piece.name, rows, piece.first_row)
            elif not self._model.holds_weight(piece.name, rows, piece.first_row):
                raise RuntimeError(f"after the hand-off, the engine's {piece.name} differs from the trainer's")
        if self._buffer.is_cuda:
            torch.cuda.synchronize(self._model.device)
        _finish_copies(self._buffer)
        self._model.team.least(0)  # the buffer is free only when all have read it

    def _open(self, cuda_handle: list[Any] | None) -> torch.Tensor:
        dtype = self._model.dtype
        if cuda_handle is None:
            return _map(self._bucket_fd, dtype)
        size = (BUCKET_BYTES["cuda"] // dtype.itemsize,)
        return rebuild_cuda_tensor(torch.Tensor, size, (1,), 0, torch.storage.TypedStorage, dtype, *cuda_handle)


class WeightReceiver:
    """In an engine's first process, which passes on to the others what concerns them."""

    def __init__(self, launch: Launch, engine: Engine) -> None:
        assert launch.bucket_fd is not None
        self._engine, self._reader = engine, BucketReader(launch.bucket_fd, engine.model)
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.connect(launch.weights_address)
        self.socket.send(ORDERS.encode(Attach(os.getpid())))

    def receive(self) -> None:
        """Takes what waits on the socket. Once a hand-off has begun, returns only when it is complete."""
        order = ORDERS.decode(self.socket.recv())
        if isinstance(order, Attached):
            self._take(order)
            return
        if isinstance(order, Release):
            self._engine.release_cache()
            self._answer()
            return
        missing = {name: shape[0] for name, shape in self._engine.model.shape.weight_shapes().items()}
        while isinstance(order, Bucket):
            self._take(order)
            for piece in order.pieces:
                missing[piece.name] -= piece.shape[0]
            self._answer()
            order = ORDERS.decode(self.socket.recv())
        if incomplete := [name for name, rows in missing.items() if rows]:
            raise RuntimeError(f"weight version {order.version} came without all of {incomplete[:3]}")
        if order.version != self._engine.weight_version:
            self._engine.weights_changed(order.version, order.recompute)
        self._answer()

    def _take(self, order: Attached | Bucket) -> None:
        self._engine.runner.tell_team(order)
        self._reader.take(order)

    def _answer(self) -> None:
        self.socket.send(ORDERS.encode(Taken(self._engine.stats().busy_seconds)))


def _map(fd: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(fd, 0), dtype=dtype)


def _finish_copies(buffer: torch.Tensor) -> None:
    if buffer.is_cuda:
        torch.cuda.synchronize(buffer.device)
