"""Settings that torch and OpenMP read from the environment."""

import os


def tune_torch(cores_are_shared: bool = False) -> None:
    """Call before torch is imported."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors
    # OpenMP's threads otherwise spin for milliseconds before they sleep, which makes a step many times slower
    # whenever another process wants a core. With too few spins they sleep between kernels, which costs 5%.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000" if cores_are_shared else "20000")
