"""Rotary position angles, which engine and trainer must compute alike."""

import math

import torch

from rl_base.models.architecture import Architecture


def rope_frequencies(architecture: Architecture) -> torch.Tensor:
    """Radians per position for each of a head's `head_dim / 2` pairs, in fp32."""
    exponents = torch.arange(0, architecture.head_dim, 2, dtype=torch.float32) / architecture.head_dim
    frequencies = 1.0 / architecture.rope_theta**exponents
    scaling = architecture.rope_scaling
    if scaling is None:
        return frequencies
    # Llama 3 slows the pairs that turn rarely within the original context, and blends in between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
