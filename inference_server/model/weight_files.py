"""Reads a model's safetensors files, one tensor at a time."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from inference_server.model.architecture import EMBEDDING, OUTPUT, Architecture


class WeightFiles:
    """Raises ValueError unless the files hold exactly the weights that the architecture calls for."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        index = folder / "model.safetensors.index.json"
        files = {"model.safetensors"}
        if index.exists() and not (folder / "model.safetensors").exists():
            files = set(json.loads(index.read_text())["weight_map"].values())
        self._paths: dict[str, Path] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for path in sorted(folder / file for file in files):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        self._paths[name], shapes[name] = path, tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} cannot be read: {error}") from error

        if architecture.tied_output and {OUTPUT, EMBEDDING} <= shapes.keys():
            if not torch.equal(self[OUTPUT], self[EMBEDDING]):
                raise ValueError(f"{folder}: tie_word_embeddings is set, but {OUTPUT} differs from {EMBEDDING}")
            del shapes[OUTPUT]
        expected = architecture.weight_shapes()
        for name in sorted(expected.keys() | shapes.keys()):
            if shapes.get(name) != expected.get(name) and not name.endswith("rotary_emb.inv_freq"):
                found, wanted = shapes.get(name, "no such weight"), expected.get(name, "no such weight")
                raise ValueError(f"{folder}: for {name} the files have {found}, and config.json implies {wanted}")

    def __getitem__(self, name: str) -> torch.Tensor:
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)
