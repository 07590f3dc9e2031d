"""How much memory the devices have, what to tell a user whose run lacks it, and what becomes of freed memory."""

import contextlib
import ctypes
import platform
import re
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

from vlp_jax.errors import UserError
from vlp_jax.train.settings import Settings

_EXHAUSTED = re.compile(r"(RESOURCE_EXHAUSTED|out of memory|bad_alloc).*", re.IGNORECASE)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h


def accelerator_bytes(mesh: Mesh) -> int:
    """Return the memory that JAX may use on one of this process's accelerators, or 0 on a CPU."""
    return (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0)


@contextlib.contextmanager
def explain_out_of_memory(settings: Settings, devices: int) -> Iterator[None]:
    """Turn a lack of memory, on a device or on the host, into one message with its remedies."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        match = _EXHAUSTED.search(str(error))
        if not match and not isinstance(error, MemoryError):
            raise
        if not match:
            raise UserError(
                f"This machine is out of memory ({error}). Lower config.data.workers or config.examples_per_pack."
            ) from error
        raise UserError(
            f"A device is out of memory ({match[0][:160].rstrip('.')}). {remedies(settings, devices)} "
            "A run that has begun can change only packs_at_once, remat, fsdp and its devices. "
            "--mode=check shows what a step needs."
        ) from error


def remedies(settings: Settings, devices: int) -> str:
    """Return a sentence with the changes of settings that would save memory."""
    is_grouping = settings.packs_at_once or (jax.default_backend() != "cpu" and not settings.remat)
    changes = {
        "set config.packs_at_once=1": is_grouping and settings.packs_at_once != 1 and settings.packs_per_step > devices,
        "set config.remat=True": not settings.remat,
        "set config.fsdp=True": not settings.fsdp and devices > 1,
        "set config.precision=bfloat16": settings.precision == "float32",
        "lower config.examples_per_pack, and raise config.packs_per_step to match": True,
        "freeze layers with config.optimizer.freeze_below": True,
    }
    return f"Try these in turn: {'; '.join(change for change, applies in changes.items() if applies)}."


def keep_freed_memory(of_any_size: bool = True) -> None:
    """Make the C allocator keep freed blocks, in a process that allocates the same large ones again and again.

    By default glibc returns large blocks to the system, and each of their pages then faults in again.
    Only its main arena keeps blocks of over 64 MB. So with `of_any_size` all threads share that arena and its lock.
    """
    if platform.libc_ver()[0] == "glibc":
        options = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1} | ({_M_ARENA_MAX: 1} if of_any_size else {})
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Give the blocks that the C allocator keeps back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
