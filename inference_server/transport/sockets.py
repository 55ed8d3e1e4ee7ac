"""A ZMQ socket that lives on an asyncio loop, never blocks, and calls back with each message."""

import asyncio
from collections.abc import Callable

import zmq

_TURN_SECONDS = 0.01  # then other tasks get the loop, however fast messages arrive


class LoopSocket:
    def __init__(self, socket: zmq.Socket[bytes], on_message: Callable[[list[bytes]], None]) -> None:
        # ZMQ drops or blocks at a high-water mark. The coordinator's limit on requests bounds these queues instead.
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        self.socket = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._read_scheduled = False
        self._loop.add_reader(socket.fileno(), self._schedule_read)
        self._schedule_read()

    def send(self, *frames: bytes) -> bool:
        """False where the peer is gone."""
        if self.socket.closed:
            return False
        # The descriptor signals edges, and a send can swallow the edge of a message that has just arrived.
        self._schedule_read()
        try:
            self.socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                return False
            raise
        return True

    def close(self) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close()

    def _schedule_read(self) -> None:
        if not self._read_scheduled:
            self._read_scheduled = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._read_scheduled = False
        deadline = self._loop.time() + _TURN_SECONDS
        while not self.socket.closed:
            try:
                frames = self.socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            self._schedule_read()
            self._on_message(frames)
            if self._loop.time() > deadline:
                return
