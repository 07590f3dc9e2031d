"""Tiles in Mosaic GPU, as JAX 0.12 has it. It is imported only on a Hopper GPU, since older releases differ."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from vlp_jax.nn.products import varying_alike
from vlp_jax.nn.tiles import Ref, Tiles


@dataclasses.dataclass(frozen=True)
class HopperTiles(Tiles):
    """The Mosaic GPU lowering of JAX 0.12, for 16-bit types on compute capability 9.

    There, `wgmma` multiplies registers by a tile in shared memory. A program waits for each tile as it needs it. It
    takes little shared memory, so that others can run meanwhile.
    """

    least_width = 64  # the 128 bytes that shared memory is swizzled by
    staged: Ref = None  # inside a kernel: the tile in shared memory
    arrived: Ref = None  # and the barrier that its copies signal

    def launch(
        self, kernel: Callable[..., None], grid: tuple[int, ...], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Sequence[jax.Array]:
        names = tuple(f"grid_{axis}" for axis in range(len(grid)))
        dtype = inputs[0].dtype
        if dtype == jnp.float32:
            raise NotImplementedError("the kernel for Hopper GPUs needs bfloat16 or float16")

        def program(*refs: Ref) -> None:
            kernel(HopperTiles(*refs[-2:]), [jax.lax.axis_index(name) for name in names], *refs[:-2])

        swizzled = (plgpu.TilingTransform((8, self.least_width)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
        staged = plgpu.SMEM((self.block(dtype), inputs[0].shape[-1]), dtype, transforms=swizzled)
        results = plgpu.kernel(
            program,
            out_type=tuple(outputs),
            scratch_types=(staged, plgpu.Barrier()),
            grid=grid,
            grid_names=names,
            kernel_name=kernel.__name__,
        )(*inputs)
        return [varying_alike(x, *inputs)[0] for x in results]

    def load(self, ref: Ref, axis: int = 0) -> jax.Array:
        layout = plgpu.Layout.WGMMA if len(ref.shape) == 2 else plgpu.Layout.WGMMA.reduce(1 - axis)
        return plgpu.load(ref, layout=layout, optimized=False)

    def product(self, x_MK: jax.Array, ref: Ref, transposed: bool = False) -> jax.Array:
        plgpu.copy_gmem_to_smem(ref, self.staged, self.arrived)
        plgpu.barrier_wait(self.arrived)
        other_KN = self.staged.transpose((1, 0)) if transposed else self.staged

        def multiply(total_MN: Ref) -> jax.Array:
            plgpu.wgmma(total_MN, x_MK.astype(ref.dtype), other_KN)
            return total_MN[...]  # Reading waits for the product, so the next copy cannot overwrite its operand.

        return pl.run_scoped(multiply, plgpu.ACC((len(x_MK), other_KN.shape[1]), jnp.float32))

    def store(self, ref: Ref, x: jax.Array) -> None:
        plgpu.store(ref, x.astype(ref.dtype), optimized=False)
