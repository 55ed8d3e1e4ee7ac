"""The trainer's operations whose fastest form depends on the device."""

import functools

import torch

from inference_server.kernels.cpu.library import load_library
from megatron_rl.kernels import cpu
from megatron_rl.kernels.reference import Kernels


@functools.cache
def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda":
        from megatron_rl.kernels.cuda import TritonKernels  # Triton comes with torch's CUDA build

        return TritonKernels()
    library = load_library(cpu.SOURCE, dtype)
    return cpu.CpuKernels(library) if library else Kernels()
