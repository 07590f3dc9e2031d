"""The devices, and how packs are dealt over them."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vlp_jax import files
from vlp_jax.data.layout import Pack
from vlp_jax.nn.attention import Attend
from vlp_jax.nn.block import Deferred, is_in_block
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.plain import plain_attention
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


@dataclasses.dataclass(frozen=True)
class WeightSharding:
    mesh: Mesh
    fsdp: bool = False
    remat: bool = False

    @property
    def compiler_options(self) -> dict[str, str]:
        """With this pass, JAX 0.10's CPU compiler merges a block's two forward passes again, and saves nothing."""
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        return {"xla_disable_hlo_passes": "cse_barrier_expander"} if self.remat and on_cpu else {}

    def axis(self, shape: tuple[int, ...]) -> int | None:
        """The first that the devices divide. Vectors are too small to be worth a collective."""
        sliced = self.fsdp and self.mesh.size > 1 and len(shape) > 1
        return next((axis for axis, size in enumerate(shape) if sliced and size % self.mesh.size == 0), None)

    def specs(self, tree: Any) -> Any:
        """They follow from shapes alone, so a moment or a gradient lies as its parameter does."""

        def spec(leaf: Any) -> PartitionSpec:
            axis = self.axis(leaf.shape)
            return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)

        return jax.tree.map(spec, tree)

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(functools.partial(NamedSharding, self.mesh), self.specs(tree))

    def abstract(self, tree: Any) -> Any:
        def placed(leaf: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(placed, tree, self.shardings(tree))


def usable(slices: Params, axes: dict[str, int], remat: bool, attend: Attend) -> dict[str, Any]:
    """Inside `shard_map`: what a model takes as its parameters. `axes` says along which each sliced one is cut.

    A block gathers its own as it runs, and with `remat` again in the backward pass, so that they are not kept between.
    """
    found, plain = {}, not remat and not axes and attend is plain_attention
    for path, own in slices.items():
        deferred = Deferred(own, (AXIS, axes[path]) if path in axes else None, remat, attend)
        found[path] = deferred if is_in_block(path) and not plain else deferred.whole()
    return found


class Opened(Mapping[str, jax.Array]):
    """What `usable` gave, as plain arrays, for code without our blocks. A slice is gathered when it is read."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._params = params

    def __getitem__(self, path: str) -> jax.Array:
        value = self._params[path]
        return value.whole() if isinstance(value, Deferred) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)
