"""How much memory a step takes on a device, and what to change if that is too much."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vlp_jax.errors import UserError
from vlp_jax.train.settings import Settings

_EXHAUSTED = re.compile(r"(RESOURCE_EXHAUSTED|out of memory|bad_alloc).*", re.IGNORECASE)


def held_bytes(tree: Any) -> int:
    """On one device."""
    return sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def working_bytes(program: Any, *inputs: Any) -> int:
    """What a jitted function needs on a device besides its inputs, by the compiler's analysis."""
    found = program.lower(*inputs).compile().memory_analysis()
    return found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes


def available_bytes(mesh: Mesh) -> int:
    """On one device. CPU devices share the machine's memory."""
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit") or machine // len(mesh.local_devices)


def remedies(settings: Settings, devices: int) -> str:
    changes = {
        "set config.remat=True": not settings.remat,
        "set config.fsdp=True": not settings.fsdp and devices > 1,
        "set config.precision=bfloat16": settings.precision == "float32",
        "lower config.examples_per_pack, and raise config.packs_per_step to match": True,
        "freeze layers with config.optimizer.freeze_below": True,
    }
    return f"Try these in turn: {'; '.join(change for change, applies in changes.items() if applies)}."


@contextlib.contextmanager
def explained(settings: Settings, devices: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        found = _EXHAUSTED.search(str(error))
        if not found and not isinstance(error, MemoryError):
            raise
        if not found:
            raise UserError(
                f"This machine is out of memory ({error}). Lower config.data.workers or config.examples_per_pack."
            ) from error
        raise UserError(
            f"A device is out of memory ({found[0][:160].rstrip('.')}). {remedies(settings, devices)} "
            "A run that has begun can change only remat, fsdp and its devices. --mode=check shows what a step needs."
        ) from error
