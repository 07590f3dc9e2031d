"""The devices, and how packs are dealt over them."""

import os
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vlp_jax import files
from vlp_jax.data.layout import Pack

AXIS = "data"


def make_mesh(devices: int | None = None) -> Mesh:
    return Mesh(np.array(jax.devices()[:devices]), (AXIS,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def deal(packs: Sequence[Pack], mesh: Mesh) -> Pack:
    """Stacks packs on a leading axis, in order, and adds empty ones until the devices divide it."""
    spare = -len(packs) % mesh.size
    stacked = jax.tree.map(
        lambda *arrays: np.stack([*arrays, *(np.zeros_like(arrays[0]) for _ in range(spare))]), *packs
    )
    return jax.device_put(stacked, NamedSharding(mesh, PartitionSpec(AXIS)))


def cache_compilations() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("xla")))
