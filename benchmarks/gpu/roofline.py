"""The least that a step must read and compute, from the model's shape and the lengths of the samples."""

import math
from dataclasses import dataclass

from rl_base.models.architecture import Architecture


@dataclass(frozen=True)
class GroupLengths:
    prompt: int
    replies: list[int]


def decoding_bytes(shape: Architecture, groups: list[GroupLengths], itemsize: int) -> int:
    """With all replies decoded together: at each position the matrices once, and each live key and value once.

    A reply's first token comes from the prefill, which is not counted.
    """
    steps = max(max(group.replies) for group in groups) - 1
    cached = sum(
        group.prompt * (max(group.replies) - 1) + sum(_triangle(reply - 1) for reply in group.replies)
        for group in groups
    )
    return (steps * _matrix_parameters(shape) + cached * shape.kv_values_per_token) * itemsize


def update_flops(shape: Architecture, groups: list[GroupLengths]) -> int:
    """Forward and backward, with each group's prompt once. A reply's last token is predicted, and never an input."""
    tokens = sum(group.prompt + sum(reply - 1 for reply in group.replies) for group in groups)
    attended = sum(
        _triangle(group.prompt) + sum(group.prompt * (reply - 1) + _triangle(reply - 1) for reply in group.replies)
        for group in groups
    )
    return 6 * (tokens * _matrix_parameters(shape) + attended * 2 * shape.layers * shape.heads * shape.head_dim)


def _matrix_parameters(shape: Architecture) -> int:
    """Of a dense model. The output layer counts, and the embedding, which is only looked up, does not."""
    shapes = shape.weight_shapes()
    in_layers = sum(math.prod(size) for name, size in shapes.items() if ".layers." in name and len(size) == 2)
    return in_layers + shape.vocab_size * shape.hidden_size


def _triangle(count: int) -> int:
    return count * (count + 1) // 2
