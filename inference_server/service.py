"""Starts the server and the engine. `megatron-rl serve` and training share this path."""

import json
import os
import socket
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import zmq

from inference_server.config import Device, InferenceConfig, Precision
from inference_server.launch import Launch
from inference_server.processes import Child, Supervisor
from inference_server.transport.protocol import CODEC, EngineFailed


class InferenceService:
    def __init__(
        self,
        supervisor: Supervisor,
        model: str,
        model_folder: Path,
        device: Device,
        precision: Precision,
        config: InferenceConfig,
        with_trainer: bool = False,
    ) -> None:
        self._supervisor = supervisor
        with _listen(config.host, config.port) as listener:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
            bucket_fd = _anonymous_memory() if with_trainer else None
            self.launch = Launch(
                model, model_folder, device, precision, config, supervisor.folder, listener.fileno(), bucket_fd
            )
            self.engine = self.start_engine()
            self.server = supervisor.spawn(
                "server", "inference_server.http.process:main", self.launch, [listener.fileno()]
            )

    def start_engine(self) -> Child:
        inherited = [] if self.launch.bucket_fd is None else [self.launch.bucket_fd]
        entry = "inference_server.engine.process:main"
        return self._supervisor.spawn("engine", entry, self.launch, inherited, self._tell_coordinator)

    def wait_until_ready(self) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while True:
            self._supervisor.check()
            try:
                with opener.open(f"{self.url}/health", timeout=1) as reply:
                    if json.load(reply)["status"] == "ready":
                        return
            except OSError:  # still starting; a child that cannot start exits, which `check` reports
                time.sleep(0.05)

    def _tell_coordinator(self, engine: Child, cause: str) -> None:
        with zmq.Context() as context, context.socket(zmq.DEALER) as messenger:
            messenger.linger = 500
            messenger.connect(self.launch.engine_address)
            messenger.send(CODEC.encode(EngineFailed(engine.pid, cause)))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise ValueError(f"cannot listen on {host} port {port}: {error.strerror}") from error


def _anonymous_memory() -> int:
    """Memory without a name, which the system frees with its last user: no exit can leave it behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("weights")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
