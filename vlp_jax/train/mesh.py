"""The devices, and how packs are dealt over them."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vlp_jax import files
from vlp_jax.data.layout import Pack
from vlp_jax.train.allocator import keep_freed_memory

AXIS = "data"


def make_mesh(devices: int | None = None) -> Mesh:
    """Each process's devices lie together, so it has consecutive packs."""
    return Mesh(np.array(sorted(jax.devices(), key=lambda device: device.process_index)[:devices]), (AXIS,))


def imitate_devices(count: int) -> None:
    """Call it before JAX starts."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def own_places(packs: int, mesh: Mesh) -> range:
    """Which of a step's packs go to this process's devices. Places from `packs` on are for empty ones."""
    count = -(-packs // mesh.size) * len(mesh.local_devices)
    return range(jax.process_index() * count, (jax.process_index() + 1) * count)


def deal(packs: Sequence[Pack], mesh: Mesh) -> Pack:
    """Stacks copies of each process's own packs on a leading axis, with empty ones until its devices divide them."""
    spare = -len(packs) % len(mesh.local_devices)
    stacked = jax.tree.map(
        lambda *arrays: np.stack([*arrays, *(np.zeros_like(arrays[0]) for _ in range(spare))]), *packs
    )
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(AXIS)), stacked)


def own_rows(dealt: Any) -> list[Any]:
    """The inverse of `deal`, on the host."""
    leaves, structure = jax.tree.flatten(dealt)
    shards = (sorted(leaf.addressable_shards, key=lambda shard: shard.index[0].start or 0) for leaf in leaves)
    stacked = [np.concatenate([shard.data for shard in own]) for own in shards]
    return [jax.tree.unflatten(structure, row) for row in zip(*stacked, strict=True)]


def pack_numbers(packs: Pack) -> jax.Array:
    """Inside `shard_map`: the places in the step of the packs that `deal` gave this device."""
    local = len(jax.tree.leaves(packs)[0])
    return jax.lax.axis_index(AXIS) * local + jax.numpy.arange(local)


def tune_process() -> None:
    """For a command, not for a library: these settings hold for the whole process. Call it before JAX starts."""
    cache_compilations()
    # On a CPU, XLA allocates a step's gigabytes of scratch anew each time, and faulting them in takes a sixth of the
    # step. For an accelerator, the host stacks each step's packs, which is then four times as fast.
    keep_freed_memory()


def cache_compilations() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("xla")))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
