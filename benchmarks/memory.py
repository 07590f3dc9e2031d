"""Both sides keep freed memory for their next step, and together they can exceed the machine."""

import ctypes
import platform


def release_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
