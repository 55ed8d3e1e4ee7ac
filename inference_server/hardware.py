"""Chooses device and precision, and sizes memory."""

import ctypes
import math
import mmap
import os
import platform
from contextlib import suppress
from pathlib import Path

import torch

from inference_server.config import Device, Precision


def choose_device(device: Device, gpu: int = 0) -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device: cuda was asked for, but torch {torch.__version__} finds no GPU")
    if device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if gpu >= torch.cuda.device_count():
        raise ValueError(f"the layout needs GPU {gpu}, and this host has {torch.cuda.device_count()}")
    return torch.device("cuda", gpu)


def share_cores(processes: int) -> None:
    if processes > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // processes, 1))


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def free_memory(device: torch.device) -> int:
    """Bytes; on CPU, the smaller of the machine's memory and the container's limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        return min(memory, int(text))
    return memory


def returnable_empty(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Its memory goes back to the system with it, whatever `keep_freed_memory` has told the allocator."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # Linux only
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def keep_freed_memory() -> None:
    """Makes glibc reuse freed tensors' pages: faulting in fresh ones can take half of a pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
