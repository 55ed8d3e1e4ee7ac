"""New weights, from trainer to engines: under their Hugging Face names, through one bounded shared buffer.

The socket carries only the buffer's table of contents. Each of a host's engine processes takes its own share out of it.
"""

import math
import os
import statistics
import warnings
from collections.abc import Iterable
from contextlib import suppress

import torch
import zmq

from inference_server.engine import bucket
from inference_server.engine.engine import Engine
from inference_server.engine.orders import (
    ORDERS,
    Attach,
    Attached,
    Bucket,
    CacheBudget,
    Commit,
    Opened,
    Piece,
    Release,
    Taken,
)
from inference_server.launch import Launch
from inference_server.model.decoder import Decoder
from inference_server.replicas import Replicas

_POLL_MILLISECONDS = 100


class WeightSender:
    """Its calls raise ChildFailed if an engine dies meanwhile."""

    def __init__(
        self,
        replicas: Replicas,
        dtype: torch.dtype,
        device: torch.device,
        budget: CacheBudget | None = None,
        gpu_buffer: torch.Tensor | None = None,
    ) -> None:
        launch, self._replicas, self._budget = replicas.launch, replicas, budget
        assert launch.bucket_fd is not None
        self._shared = (launch.bucket_fd, dtype, device)
        self._buffer = bucket.map_shared(*self._shared) if gpu_buffer is None else gpu_buffer
        self._identities: dict[int, bytes] = {}
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.bind(launch.weights_address)
        self.engine_busy_seconds = 0.0

    def close(self) -> None:
        self._socket.close(linger=0)

    def attach(self) -> set[bytes]:
        """Returns once each engine has its KV cache and can read the buffer. Until then they serve nothing."""
        while not self._identities.keys() >= set(self._replicas.leader_pids):
            self._receive()
        return {self._identities[pid] for pid in self._replicas.leader_pids}

    def send(self, weights: Iterable[tuple[str, torch.Tensor]], commit: Commit, compare: bool = False) -> None:
        """Returns once the engines sample from `weights`. They take no step in between.

        With `compare` they write nothing, and fail unless they hold these weights already.
        """
        self.attach()
        pieces: list[Piece] = []
        used = 0
        for name, weight in weights:
            first_row, row_size = 0, weight[0].numel()
            while first_row < len(weight):
                rows = weight[first_row : first_row + (len(self._buffer) - used) // row_size]
                if len(rows) == 0:
                    self._call(Bucket(pieces, compare, self._buffer.is_cuda))
                    pieces, used = [], 0
                    continue
                self._buffer[used : used + rows.numel()].view(rows.shape).copy_(rows)
                pieces.append(Piece(name, first_row, list(rows.shape), used))
                first_row, used = first_row + len(rows), used + rows.numel()
        self._call(Bucket(pieces, compare, self._buffer.is_cuda))
        self._call(commit)

    def release(self, order: Release) -> None:
        """Returns once every engine process has given the memory back."""
        self._call(order)

    def _call(self, order: Bucket | Commit | Release) -> None:
        engines = self.attach()
        _finish_copies(self._buffer.device)
        for engine in engines:
            self._socket.send_multipart([engine, ORDERS.encode(order)])
        busy_seconds: dict[bytes, float] = {}
        while busy_seconds.keys() != engines:
            engine, answer = self._receive()
            if isinstance(answer, Taken) and engine in engines:
                busy_seconds[engine] = answer.busy_seconds
        self.engine_busy_seconds = statistics.fmean(busy_seconds.values())

    def _receive(self) -> tuple[bytes, Attach | Opened | Taken]:
        while not self._socket.poll(_POLL_MILLISECONDS):
            self._replicas.supervisor.check()
        engine, frame = self._socket.recv_multipart()
        message = ORDERS.decode(frame)
        if isinstance(message, Attach):
            handle = None
            with suppress(RuntimeError):  # the engine then answers that it could not open the buffer
                handle = bucket.export_handle(self._buffer) if self._buffer.is_cuda else None
            self._socket.send_multipart([engine, ORDERS.encode(Attached(handle, self._budget))])
        elif isinstance(message, Opened):
            self._identities[message.pid] = engine
            if self._buffer.is_cuda and not message.on_gpu:
                warnings.warn("CUDA IPC does not work here, so weights pass through host memory", stacklevel=1)
                self._buffer = bucket.map_shared(*self._shared)
        return engine, message


class BucketReader:
    """One process's view of the buffer."""

    def __init__(self, bucket_fd: int, model: Decoder, cuda_handle: bucket.CudaHandle | None) -> None:
        self._bucket_fd, self._model = bucket_fd, model
        self._buffers: dict[bool, torch.Tensor] = {}
        if cuda_handle:
            with suppress(RuntimeError):
                self._buffers[True] = bucket.open_handle(cuda_handle, model.dtype, model.device)
        self.group_opened_gpu_buffer = bool(model.tp_group.minimum(len(self._buffers)))

    def take(self, order: Bucket) -> None:
        model = self._model
        if order.on_gpu not in self._buffers:
            self._buffers[False] = bucket.map_shared(self._bucket_fd, model.dtype, model.device)
        buffer = self._buffers[order.on_gpu]
        if not model.has_weights:
            model.allocate_weights()
        for piece in order.pieces:
            rows = buffer[piece.offset : piece.offset + math.prod(piece.shape)].view(piece.shape)
            if not order.compare:
                model.write_weight(piece.name, rows, piece.first_row)
            elif not model.holds_weight(piece.name, rows, piece.first_row):
                raise RuntimeError(f"after the hand-off, the engine's {piece.name} differs from the trainer's")
        for device in {model.device, buffer.device}:
            _finish_copies(device)
        model.tp_group.minimum(0)  # the buffer is free only when all have read it


class WeightReceiver:
    """In an engine's first process, which passes on to the others what concerns them."""

    def __init__(self, launch: Launch, model: Decoder) -> None:
        """Waits for the trainer, whose memory plan sizes the KV cache."""
        assert launch.bucket_fd is not None
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.connect(launch.weights_address)
        self.socket.send(ORDERS.encode(Attach()))
        attached = ORDERS.decode(self.socket.recv())
        model.tp_group.tell(ORDERS.encode(attached))
        self._reader = BucketReader(launch.bucket_fd, model, attached.cuda_handle)
        self.engine = Engine(model, launch.config, attached.budget)
        self.socket.send(ORDERS.encode(Opened(os.getpid(), self._reader.group_opened_gpu_buffer)))

    def receive(self) -> None:
        """Takes what waits on the socket. Once a hand-off has begun, returns only when it is complete."""
        engine, order = self.engine, ORDERS.decode(self.socket.recv())
        if isinstance(order, Release):
            engine.release(order)
            self._answer()
            return
        missing = {name: shape[0] for name, shape in engine.model.shape.weight_shapes().items()}
        while isinstance(order, Bucket):
            engine.model.tp_group.tell(ORDERS.encode(order))
            self._reader.take(order)
            for piece in order.pieces:
                missing[piece.name] -= piece.shape[0]
            self._answer()
            order = ORDERS.decode(self.socket.recv())
        if incomplete := [name for name, rows in missing.items() if rows]:
            raise RuntimeError(f"weight version {order.version} came without all of {incomplete[:3]}")
        if order.version != engine.weight_version:
            engine.weights_changed(order.version, order.recompute)
        engine.paused = False
        self._answer()

    def _answer(self) -> None:
        self.socket.send(ORDERS.encode(Taken(self.engine.stats().busy_seconds)))


def _finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
