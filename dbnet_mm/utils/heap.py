"""Steering glibc's allocator, whose defaults suit large CPU tensors badly. No-ops elsewhere."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_large_blocks(most_bytes: int = -1) -> None:
    """Keep freed tensors' memory. Faulting it in afresh took two fifths of a VGG-16 step.

    Past ``most_bytes``, free memory at the heap's end is given back. -1 keeps it all.
    """
    if _LIBC:
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, most_bytes)


def release_free_memory() -> None:
    """Give back the holes that tensors leave between longer-lived objects."""
    if _LIBC:
        _LIBC.malloc_trim(0)


def reuse_medium_blocks() -> None:
    """Keep the memory of freed tensors of up to 31 MB, which a network makes at every layer.

    glibc raises its limits to the largest block that it has seen freed, up to 32 MB.
    """
    if _LIBC:
        _LIBC.malloc.restype = ctypes.c_void_p
        _LIBC.free(ctypes.c_void_p(_LIBC.malloc(31 << 20)))
