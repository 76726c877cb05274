"""Tells glibc when to give freed memory back to the system."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def reuse_blocks_up_to(size: int) -> None:
    """Keep freed blocks of up to `size` bytes for reuse, and twice as much at the heap's end.

    Left alone, glibc starts at 128 KiB and raises that size as it goes, up to 32 MiB.
    """
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, size)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2 * size)
