"""The only code that differs between devices."""

import torch

from inference_server.kernels import cpu
from inference_server.kernels.cpu.library import load_library
from inference_server.kernels.reference import Kernels


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda":
        from inference_server.kernels.cuda import TritonKernels  # Triton comes with torch's CUDA build

        return TritonKernels()
    library = load_library(cpu.SOURCE, dtype)
    return cpu.CpuKernels(library) if library else Kernels()
