"""The trainer's operations whose fastest form depends on the device."""

import functools

import torch

from rl_base.kernels.inference.cpu.library import load_library
from rl_base.kernels.training import cpu
from rl_base.kernels.training.reference import Kernels


@functools.cache
def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda":
        from rl_base.kernels.training.cuda import TritonKernels  # Triton comes with torch's CUDA build

        return TritonKernels()
    library = load_library(cpu.SOURCE, dtype)
    return cpu.CpuKernels(library) if library else Kernels()
