"""A process's memory, on either side."""

import ctypes
import platform
import resource
import sys
from pathlib import Path


def release_memory() -> None:
    """Both sides keep freed memory for their next step, and together they can exceed the machine."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def resident_bytes() -> int:
    """0 where the system does not say."""
    pages = Path("/proc/self/statm")
    return int(pages.read_text().split()[1]) * resource.getpagesize() if pages.exists() else 0


def peak_resident_bytes() -> int:
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM"):  # On Linux, a child's `ru_maxrss` starts at its parent's.
            return 1024 * int(line.split()[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
