"""How a Pallas kernel is launched, and how it loads and multiplies tiles: all that differs between lowerings.

`Tiles` states the interface and runs anywhere. `TritonTiles` and `hopper.HopperTiles` implement it for NVIDIA GPUs.
"""

import dataclasses
import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from vlp_jax.nn.products import varying_alike

Ref = Any  # Pallas's view of an array in the device's memory


@dataclasses.dataclass
class _View:
    """A stand-in for a `Ref` among ordinary JAX operations. It may be written outside a kernel's loops only."""

    held: list[jax.Array]  # one array, which its views share
    index: tuple[Any, ...] = ()

    @property
    def dtype(self) -> jnp.dtype:
        return self.held[0].dtype

    def __getitem__(self, index: Any) -> jax.Array:
        return self.held[0][self.index][index]

    def __setitem__(self, _: Any, x: jax.Array) -> None:
        self.held[0] = self.held[0].at[self.index].set(x)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A lowering to ordinary JAX operations, on any device. It is slow, and serves to test a kernel's arithmetic."""

    least_width = 16  # of a tile that is multiplied

    def block(self, dtype: DTypeLike) -> int:
        """Return the rows in a tile. In float32, a kernel's tiles of 64 rows would overflow shared memory."""
        return 32 if dtype == jnp.float32 else 64

    def launch(
        self, kernel: Callable[..., None], grid: tuple[int, ...], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Sequence[jax.Array]:
        """Call `kernel(tiles, place in the grid, *inputs, *outputs)` for each place, with views of the whole arrays.

        Whatever the kernel multiplies by must have the type and the width of the first input.
        """

        def run_program(number: jax.Array, written: list[jax.Array]) -> list[jax.Array]:
            refs = [_View([x]) for x in (*inputs, *written)]
            kernel(self, jnp.unravel_index(number, grid), *refs)
            return [ref[...] for ref in refs[len(inputs) :]]

        # Pallas's own interpreter fails under `shard_map`'s check of varying axes.
        unwritten = [varying_alike(jnp.full(output.shape, jnp.nan, output.dtype), *inputs)[0] for output in outputs]
        return jax.lax.fori_loop(0, math.prod(grid), run_program, unwritten)

    def part(self, ref: Ref, *index: Any) -> Ref:
        """Return a view of a part of an array, without reading it."""
        return _View(ref.held, index) if isinstance(ref, _View) else ref.at[index]

    def load(self, ref: Ref, axis: int = 0) -> jax.Array:
        """Read a tile, or a vector that will lie along `axis` of tiles."""
        return ref[...]

    def store(self, ref: Ref, x: jax.Array) -> None:
        ref[...] = x.astype(ref.dtype)

    def product(self, x_MK: jax.Array, ref: Ref, transposed: bool = False) -> jax.Array:
        """Multiply by the tile at `ref`, in that tile's type, and accumulate in float32."""
        contracted = (((1,), (1 if transposed else 0,)), ((), ()))
        return jax.lax.dot_general(x_MK.astype(ref.dtype), ref[...], contracted, preferred_element_type=jnp.float32)


class TritonTiles(Tiles):
    """The Triton lowering, for NVIDIA GPUs from Ampere on. JAX 0.12 no longer has it."""

    _MODULE = "jax.experimental.pallas.triton"

    @classmethod
    def exists(cls) -> bool:
        return importlib.util.find_spec(cls._MODULE) is not None

    def launch(
        self, kernel: Callable[..., None], grid: tuple[int, ...], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Sequence[jax.Array]:
        def program(*refs: Ref) -> None:
            kernel(self, [pl.program_id(axis) for axis in range(len(grid))], *refs)

        options = importlib.import_module(self._MODULE).CompilerParams(num_warps=4, num_stages=2)
        return pl.pallas_call(program, tuple(outputs), grid=grid, name=kernel.__name__, compiler_params=options)(
            *inputs
        )
