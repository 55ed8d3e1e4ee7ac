"""Compiles a kernel file for this CPU on first use, keeps the result, and calls into it.

The library needs no torch headers. It links to OpenMP by name, and so gets the threads that torch has loaded.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
INSTRUCTION_SETS = {
    "avx512_bf16": [*_AVX512, "-mavx512bf16"],
    "avx512": _AVX512,
    "avx2": ["-mavx2", "-mfma"],
    "portable": [],
}
_FLAGS = ["-O2", "-std=c++17", "-shared", "-fPIC", "-fopenmp"]
_FLAGS += ["-ffp-contract=off", "-fno-exceptions", "-fvisibility=hidden"]
_SHARED_HEADERS = Path(__file__).parent
_SETTING = "MEGATRON_RL_KERNELS"


class Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))

    def __call__(self, name: str, *arguments: torch.Tensor | int | float | None) -> int:
        """Tensors go as pointers, ints as int64 and floats as doubles. The GIL is released meanwhile."""
        return getattr(self._functions, name)(*map(_to_c, arguments))


def supported_instruction_sets() -> list[str]:
    """Fastest first."""
    names = list(INSTRUCTION_SETS)
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability == "avx512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return names
    return names[names.index(capability) :] if capability in names else names[-1:]


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Intel's AMX, which oneDNN uses and which no vector code can match."""
    return dtype == torch.bfloat16 and bool(torch.cpu.get_capabilities().get("amx_bf16"))


@functools.cache
def load_library(source: Path, dtype: torch.dtype, instruction_set: str | None = None) -> Library | None:
    """None, with a notice, where it cannot be built; callers then use their torch reference."""
    choices = [*supported_instruction_sets(), "torch"]
    chosen = instruction_set or os.environ.get(_SETTING) or choices[0]
    if chosen not in choices:
        raise ValueError(f"{_SETTING} is {chosen!r}; on this CPU it can be {', '.join(choices)}")
    if chosen == "torch":
        return None
    command = [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS, *INSTRUCTION_SETS[chosen]]
    command += ["-DELEMENT_BF16"] * (dtype == torch.bfloat16)
    try:
        return Library(_build(source, command))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip()[:500]
        print(
            f"warning: the CPU kernels in {source.name} could not be built, so plain torch operations stand in, which "
            f"are slower and whose last bits depend on the batch. They need a C++ compiler with OpenMP: {cause}",
            file=sys.stderr,
        )
        return None


def _build(source: Path, command: list[str]) -> Path:
    files = [source, *sorted(source.parent.glob("*.h")), *sorted(_SHARED_HEADERS.glob("*.h"))]
    identity = repr((command, platform.machine(), platform.libc_ver(), [file.read_text() for file in files]))
    target = _cache_folder() / f"{source.stem}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not target.exists():
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # several ranks start at once
            if not target.exists():
                draft = target.with_suffix(".draft")
                arguments = [f"-I{_SHARED_HEADERS}", str(source), "-o", str(draft)]
                subprocess.run([*command, *arguments], check=True, capture_output=True, text=True)
                draft.replace(target)
    return target


@functools.cache
def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megatron-rl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="kernels-"))
    return folder


def _to_c(argument: torch.Tensor | int | float | None) -> object:
    if isinstance(argument, torch.Tensor):
        if not argument.is_contiguous():
            raise ValueError("a CPU kernel was given a tensor that is not contiguous")
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return None if argument is None else ctypes.c_int64(argument)
