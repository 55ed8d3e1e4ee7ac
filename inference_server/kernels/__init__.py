"""The only code that differs between devices."""

import torch

from inference_server.kernels.reference import Kernels


def choose_kernels(device: torch.device) -> Kernels:
    return Kernels()
