"""Opt-in settings of the C library's memory allocator."""

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def set_malloc_thresholds() -> None:
    """Make glibc reuse freed images and feature maps, for the rest of this process's life.

    By default it returns them to the system, and page faults slow down work on a CPU. The `yolo4`
    command and its worker processes call this; a host process has to call it itself. Without
    glibc, it does nothing.
    """
    import ctypes  # not at import time, to keep --help quick
    import platform

    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        mallopt(M_MMAP_THRESHOLD, 1 << 28)
