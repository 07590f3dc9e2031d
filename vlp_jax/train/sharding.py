"""Where the weights lie: whole on every device, or with FSDP in a slice on each."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vlp_jax.models.parameters import Params
from vlp_jax.nn.attention import Attend
from vlp_jax.nn.block import Deferred, is_in_block
from vlp_jax.nn.plain import plain_attention
from vlp_jax.train.mesh import AXIS


@dataclasses.dataclass(frozen=True)
class Layout:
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
