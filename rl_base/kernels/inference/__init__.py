"""The only code that differs between devices."""

import torch

from rl_base.kernels.inference import cpu
from rl_base.kernels.inference.cpu.library import load_library
from rl_base.kernels.inference.reference import Kernels


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda":
        from rl_base.kernels.inference.cuda import TritonKernels  # Triton comes with torch's CUDA build

        return TritonKernels()
    library = load_library(cpu.SOURCE, dtype)
    return cpu.CpuKernels(library) if library else Kernels()
