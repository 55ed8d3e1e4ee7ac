"""Rotary position tables, which engine and trainer must compute alike."""

import functools

import torch

from rl_base.models.architecture import Architecture
from rl_base.models.specs import Rope


def layer_rotations(architecture: Architecture, positions: torch.Tensor, device: torch.device) -> list[torch.Tensor]:
    """For each layer, fp32 [positions, rotated dimensions]: cosines, then sines. Layers alike share one table."""
    ropes = [layer.mixer.rope for layer in architecture.layer_specs]
    tables = {rope: _rotations(rope, positions).to(device) for rope in set(ropes)}
    return [tables[rope] for rope in ropes]


def _rotations(rope: Rope | None, positions: torch.Tensor) -> torch.Tensor:
    if rope is None:
        return positions.new_empty(len(positions), 0, dtype=torch.float32)
    angles = torch.outer(positions.float(), _frequencies(rope, positions.device))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.attention_factor)


@functools.cache  # a copy to a GPU would wait for it in each micro-batch
def _frequencies(rope: Rope, device: torch.device) -> torch.Tensor:
    return torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
