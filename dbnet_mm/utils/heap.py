"""Steering glibc's allocator, whose defaults suit large CPU tensors badly. No-ops elsewhere."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_large_blocks() -> None:
    """Keep freed tensors' memory. Faulting it in afresh took two fifths of a VGG-16 step."""
    if _LIBC:
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def release_free_memory() -> None:
    """Give back the holes that tensors leave between longer-lived objects."""
    if _LIBC:
        _LIBC.malloc_trim(0)
