"""Tune glibc's malloc for steps that free and allocate the same tensors again and again."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # parameters of glibc's `mallopt`


def keep_freed_memory() -> None:
    """Stop malloc from returning freed memory to the kernel, after which every page would fault again on reuse.

    Call this after the model is loaded. It first returns the memory that loading has freed.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
