"""The mesh of devices, and how packs and weights are sharded over it."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vlp_jax import files, gpus
from vlp_jax.data.packing import Pack
from vlp_jax.nn.attention import Attend, plain_attention
from vlp_jax.nn.block import DeferredParam, is_in_block
from vlp_jax.nn.parameters import Params
from vlp_jax.train.memory import keep_freed_memory

AXIS = "data"

_GPU_OPTIONS = {
    # cuBLAS adds the bias and applies GELU inside a product. XLA's own products, and merged ones, do neither.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_dot_merger_threshold_mb": 0,
    # This pass copies the whole gradient into a few buffers, and back after the sum over devices.
    "xla_disable_hlo_passes": "all-reduce-contiguous",
}


def make_mesh(devices: int | None = None) -> Mesh:
    """Return a mesh of all devices, or of the first `devices`.

    Each process's devices lie together, so it has consecutive packs.
    """
    return Mesh(np.array(sorted(jax.devices(), key=lambda device: device.process_index)[:devices]), (AXIS,))


def imitate_devices(count: int) -> None:
    """Make the CPU appear as `count` devices. Call it before JAX starts."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def tune_process() -> None:
    """Apply settings that hold for the whole process: for a command, not a library. Call it before JAX starts."""
    cache_compilations()
    # On a CPU, XLA allocates a step's gigabytes of scratch anew each time, and faulting them in takes a sixth of the
    # step. For an accelerator, the host stacks each step's packs, which is then four times as fast.
    # A GPU's compiler has a thread on every core, and they would spend their time waiting for one arena.
    keep_freed_memory(of_any_size=not gpus.may_compute_on_gpu())


def cache_compilations() -> None:
    """Keep all compiled programs in our cache folder, unless JAX's own variables say otherwise."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("xla")))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def local_pack_range(packs: int, mesh: Mesh) -> range:
    """Return the numbers of a step's packs that go to this process. Those from `packs` on are for empty ones."""
    count = -(-packs // mesh.size) * len(mesh.local_devices)
    return range(jax.process_index() * count, (jax.process_index() + 1) * count)


def shard_packs(packs: Sequence[Pack], mesh: Mesh) -> Pack:
    """Stack copies of this process's packs on a leading axis, and shard that over its devices.

    Empty packs are added until the devices divide them.
    """
    spare = -len(packs) % len(mesh.local_devices)

    def stack(*arrays: np.ndarray) -> np.ndarray:
        return np.stack([*arrays, *(np.zeros_like(arrays[0]) for _ in range(spare))])

    stacked = jax.tree.map(stack, *packs)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(AXIS)), stacked)


def local_rows(sharded: Any) -> list[Any]:
    """Return this process's rows of a sharded result, on the host. It is the inverse of `shard_packs`."""
    leaves, structure = jax.tree.flatten(sharded)
    shards = (sorted(leaf.addressable_shards, key=lambda shard: shard.index[0].start or 0) for leaf in leaves)
    stacked = [np.concatenate([shard.data for shard in pieces]) for pieces in shards]
    return [jax.tree.unflatten(structure, row) for row in zip(*stacked, strict=True)]


def pack_numbers(packs: Pack) -> jax.Array:
    """Return the numbers, within the step, of this device's packs. Call it inside `shard_map`."""
    local = len(jax.tree.leaves(packs)[0])
    return jax.lax.axis_index(AXIS) * local + jax.numpy.arange(local)


@dataclasses.dataclass(frozen=True)
class WeightSharding:
    """Where weights lie: whole on every device, or with `fsdp` in a slice on each."""

    mesh: Mesh
    fsdp: bool = False
    remat: bool = False

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The step's options for XLA."""
        platform = self.mesh.devices.flat[0].platform
        if platform == "gpu":
            return _GPU_OPTIONS
        if platform == "cpu" and self.remat:
            # With this pass, JAX 0.10 merges a block's two forward passes, and saves nothing.
            return {"xla_disable_hlo_passes": "cse_barrier_expander"}
        return {}

    def axis(self, shape: tuple[int, ...]) -> int | None:
        """Return the axis along which an array is sliced, which is the first that the devices divide, or None.

        Vectors are too small to be worth a collective.
        """
        if not self.fsdp or self.mesh.size == 1 or len(shape) < 2:
            return None
        return next((axis for axis, size in enumerate(shape) if size % self.mesh.size == 0), None)

    def specs(self, tree: Any) -> Any:
        """Return each leaf's spec. It follows from the shape, so a moment or a gradient lies as its parameter does."""

        def spec(leaf: Any) -> PartitionSpec:
            axis = self.axis(leaf.shape)
            return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)

        return jax.tree.map(spec, tree)

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(functools.partial(NamedSharding, self.mesh), self.specs(tree))

    def abstract(self, tree: Any) -> Any:
        """Return `tree` with shapes, types and shardings in place of arrays."""

        def placed(leaf: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(placed, tree, self.shardings(tree))


def model_params(slices: Params, axes: dict[str, int], remat: bool, attend: Attend) -> dict[str, Any]:
    """Turn a device's slices into the parameters that a model takes. Call it inside `shard_map`.

    `axes` says along which axis each sliced parameter is cut. A block gathers its own parameters as it runs, and with
    `remat` again in the backward pass, so that they are not kept in between.
    """
    blocks_are_plain = not remat and not axes and attend is plain_attention
    params = {}
    for path, weight in slices.items():
        deferred = DeferredParam(weight, (AXIS, axes[path]) if path in axes else None, remat, attend)
        params[path] = deferred if is_in_block(path) and not blocks_are_plain else deferred.gathered()
    return params


class GatheredParams(Mapping[str, jax.Array]):
    """A view of `model_params` as plain arrays, for code without our blocks. A slice is gathered when it is read."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._params = params

    def __getitem__(self, path: str) -> jax.Array:
        value = self._params[path]
        return value.gathered() if isinstance(value, DeferredParam) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)
