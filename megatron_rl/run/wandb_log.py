"""Weights & Biases, from a thread of its own, so that its outages cannot slow or stop training."""

import importlib.metadata
import netrc
import os
import queue
import threading
from typing import Any, Self
from urllib.parse import urlsplit

from megatron_rl.config import Config
from megatron_rl.run.folder import RunFolder
from megatron_rl.run.statistics import Metrics

_FINISH_SECONDS = 60
_LIBRARIES = ("torch", "megatron-core", "transformers")


class WandbLog:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._mode = _choose_mode(config.wandb.mode)
        self._rows: queue.SimpleQueue[Metrics | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send_all, daemon=True)
        self._exit_code = 0

    def __enter__(self) -> Self:
        if self._mode != "disabled":
            self._thread.start()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._exit_code = int(error_type is not None)
        self._rows.put(None)
        if self._thread.is_alive():
            self._thread.join(_FINISH_SECONDS / (6 if error_type else 1))
        if self._thread.is_alive():
            self._folder.display.warn(f"W&B did not finish; `wandb sync` sends what is in {self._folder.path}/wandb")

    def log(self, metrics: Metrics) -> None:
        if self._thread.is_alive():
            self._rows.put(metrics)

    def _send_all(self) -> None:
        try:
            import wandb

            run = wandb.init(**self._settings(), settings=wandb.Settings(silent=True, console="off"))
            while (row := self._rows.get()) is not None:
                measured = {name: value for name, value in row.items() if value is not None}
                run.log(measured, step=int(measured["step"]), commit=True)
            run.finish(self._exit_code)
            wandb.teardown()
        except Exception as error:  # whatever it is, the metrics are safe on disk
            self._folder.display.warn(f"W&B failed, and training goes on with metrics.jsonl alone: {error}")

    def _settings(self) -> dict[str, Any]:
        settings, versions = self._config.wandb, {name: importlib.metadata.version(name) for name in _LIBRARIES}
        return {
            "project": settings.project,
            "entity": settings.entity,
            "name": settings.name or self._folder.path.name,
            "id": self._folder.run_id,
            "resume": "allow" if self._mode == "online" else None,
            "mode": self._mode,
            "dir": self._folder.path,
            "config": self._config.model_dump(mode="json") | {"versions": versions},
        }


def _choose_mode(mode: str) -> str:
    """Never online without a login, since W&B would then ask for one."""
    asked = os.environ.get("WANDB_MODE", "auto") if mode == "auto" else mode
    if asked in ("offline", "disabled"):
        return asked
    if _has_login():
        return "online"
    if mode == "online":
        raise ValueError("wandb.mode is online, but there is no login: run `wandb login` or set WANDB_API_KEY")
    return "offline"


def _has_login() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
    return urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc in hosts
