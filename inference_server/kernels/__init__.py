"""The only code that differs between devices."""

import torch

from inference_server.kernels import cpu
from inference_server.kernels.cpu.library import load_library
from inference_server.kernels.reference import Kernels


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    library = load_library(cpu.SOURCE, dtype) if device.type == "cpu" else None
    return cpu.CpuKernels(library) if library else Kernels()
