"""Finds a model's folder, fetching it from the hub where needed."""

import fnmatch
import os
from pathlib import Path

_DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_WEIGHTS = ["model*.safetensors"]


def resolve_model(name: str, weights: bool = True) -> Path:
    """Raises ValueError unless the folder holds a model."""
    folder = find_files(name, weights)
    if not (folder / "config.json").is_file():
        raise ValueError(f"model: {name} has no config.json")
    if weights and not fnmatch.filter(os.listdir(folder), _WEIGHTS[0]):
        raise ValueError(f"model: {name} has no model*.safetensors; no other weight format is read")
    return folder


def find_files(name: str, weights: bool = False) -> Path:
    """The local folder of `name`, a folder or a hub name. With `weights` false, they are not downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.absolute()
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"model: there is no folder {name}")
    return _download(name, _DESCRIPTION + _WEIGHTS * weights)


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    try:
        disable_progress_bars()
        folder = Path(snapshot_download(name, allow_patterns=_DESCRIPTION, ignore_patterns=["*/*"]))
        if patterns == _DESCRIPTION:
            return folder
        if not any(folder.glob(_WEIGHTS[0])):
            enable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (HfHubHTTPError, OSError, ValueError) as error:
        raise ValueError(f"model: {name} is not a folder, and the hub did not supply it: {error}") from error
