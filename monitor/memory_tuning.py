"""Settings of glibc's allocator and of OpenBLAS that reduce the resident memory of the process."""

import ctypes
import os
import platform

_M_ARENA_MAX = -8  # Derived: the `mallopt` parameter, from glibc's malloc.h.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_blas_and_malloc() -> None:
    """Use one BLAS thread and one malloc arena. Call this before importing NumPy or starting a thread."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are small, and idle BLAS threads busy-wait
    if _GLIBC:
        # By default there are up to eight arenas per core, and each retains the peak allocation of one tick.
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Return all free heap pages to the operating system. By default glibc returns only the top of the heap."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
