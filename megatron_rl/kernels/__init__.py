"""The trainer's operations whose fastest form depends on the device."""

import functools

import torch

from inference_server.kernels.cpu.library import load_library
from megatron_rl.kernels import cpu
from megatron_rl.kernels.reference import Kernels


@functools.cache
def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    library = load_library(cpu.SOURCE, dtype) if device.type == "cpu" else None
    return cpu.CpuKernels(library) if library else Kernels()
