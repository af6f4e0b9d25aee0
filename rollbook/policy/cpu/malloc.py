"""Each step frees and allocates the same tensors. Given back to the kernel, their every page would fault anew."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # glibc's names for `mallopt`


def keep_freed_memory() -> None:
    """Call it once the model is loaded. What the loading has left over is given back first."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
