"""Matrix products with hand-written backward passes: for accuracy in 16 bits, and for speed.

`product` multiplies operands of the activations' type, and accumulates and returns float32. It serves logits and
similarities. `dense_product` is the product inside every dense layer.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import DTypeLike

from vlp_jax.nn.int8 import Int8Kernel, int8_product
from vlp_jax.precision import has_quick_bfloat16

LEAST_SIZE = 256  # of each axis, for `dense_product`'s own gradient. Below it, that only takes longer to compile.

_Operands = tuple[jax.Array, jax.Array]
_OptionalOperands = tuple[jax.Array | None, jax.Array | None]


def product(spec: str, x: jax.Array, y: jax.Array, dtype: DTypeLike, exact: bool = False) -> jax.Array:
    """Return the float32 `einsum` of two operands that are rounded to `dtype`.

    Each index of an operand must be in the other one or in the result. Left to JAX, the backward pass would multiply
    the float32 cotangent, at a fraction of a GPU's speed. Here that is rounded too.

    `exact` is for scores that a small temperature magnifies. It also multiplies what the rounding of the operands
    left over, which doubles their digits, and in float32 it forbids TF32.
    """
    if dtype == jnp.float32:
        return jnp.einsum(spec, x, y, precision="highest" if exact else None, preferred_element_type=jnp.float32)
    if exact:
        return _exact_product(spec, jnp.dtype(dtype), *varying_alike(x, y))
    return _rounded_product(spec, x.astype(dtype), y.astype(dtype))


def score_dense(width: int, init_std: float, dtype: DTypeLike, name: str | None = None) -> nn.Dense:
    """Return a dense layer with float32 outputs. Rounded to 16 bits, scores that are ranked would tie."""

    def multiply(x_ND: jax.Array, kernel_DC: jax.Array, *_: Any, **__: Any) -> jax.Array:
        return product("nd,dc->nc", x_ND, kernel_DC, dtype)

    normal = nn.initializers.normal(init_std)
    return nn.Dense(width, dtype=jnp.float32, kernel_init=normal, dot_general=multiply, name=name)


def float32_einsum(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
    """Multiply the operands in their own type, and accumulate in float32."""
    return jnp.einsum(spec, x, y, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rounded_product(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
    return float32_einsum(spec, x, y)


@_rounded_product.defjvp
def _rounded_jvp(spec: str, operands: _Operands, tangents: _Operands) -> _Operands:
    """Give the tangent of a product that stays in 16 bits.

    JAX transposes it after `vmap`, so the packs of a group share one product for the gradient of the word table.
    """
    _, tangent = jax.jvp(functools.partial(jnp.einsum, spec), operands, tangents)
    return _rounded_product(spec, *operands), tangent.astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _exact_product(spec: str, dtype: jnp.dtype, x: jax.Array, y: jax.Array) -> jax.Array:
    x, x_remainder = _round_with_remainder(x, dtype)
    y, y_remainder = _round_with_remainder(y, dtype)
    return float32_einsum(spec, x, y) + (float32_einsum(spec, x, y_remainder) + float32_einsum(spec, x_remainder, y))


def _round_with_remainder(x: jax.Array, dtype: jnp.dtype) -> _Operands:
    x = x.astype(jnp.float32)
    # XLA may drop a pair of casts, but not `reduce_precision`.
    rounded = jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return rounded.astype(dtype), (x - rounded).astype(dtype)


def _exact_forward(spec: str, dtype: jnp.dtype, x: jax.Array, y: jax.Array) -> tuple[jax.Array, _Operands]:
    return _exact_product(spec, dtype, x, y), (x, y)


def _exact_backward(spec: str, dtype: jnp.dtype, operands: _Operands, cotangent: jax.Array) -> _Operands:
    x, y = operands
    left, right, result = spec.replace("->", ",").split(",")
    scale: jax.Array | int = 1
    if dtype == jnp.float16:  # The loss scale and the temperature together would pass its largest number.
        scale = jnp.maximum(jnp.abs(cotangent).max(), 1)
    d_x = scale * _exact_product(f"{result},{right}->{left}", dtype, cotangent / scale, y)
    d_y = scale * _exact_product(f"{result},{left}->{right}", dtype, cotangent / scale, x)
    return d_x.astype(x.dtype), d_y.astype(y.dtype)


_exact_product.defvjp(_exact_forward, _exact_backward)


def dense_product(x: jax.Array, kernel_DF: jax.Array | Int8Kernel, dimension_numbers: Any, **options: Any) -> jax.Array:
    """Stand in for `lax.dot_general` in `nn.Dense`, with a quicker gradient of the kernel."""
    if isinstance(kernel_DF, Int8Kernel):
        return int8_product(x, kernel_DF)
    if is_bfloat16_on_gpu(x):
        return _gpu_product(x, kernel_DF)
    kernel_DF = kernel_DF.astype(x.dtype)
    has_rows = x.ndim == 2 and isinstance(x.shape[0], int)  # An export leaves their number open.
    is_large = has_rows and min(len(x), *kernel_DF.shape) >= LEAST_SIZE
    if is_large and x.dtype == jnp.float32 and jax.default_backend() == "cpu":
        return _cpu_product(*varying_alike(x, kernel_DF))
    return jax.lax.dot_general(x, kernel_DF, dimension_numbers, **options)


def is_bfloat16_on_gpu(x: jax.Array) -> bool:
    """Say whether a GPU's tensor cores will multiply `x` in bfloat16."""
    return x.dtype == jnp.bfloat16 and jax.default_backend() == "gpu" and has_quick_bfloat16()


@jax.custom_jvp
def _gpu_product(x: jax.Array, kernel_DF: jax.Array) -> jax.Array:
    """Multiply in bfloat16. The kernel's gradient leaves cuBLAS in float32, and needs no pass to widen it."""
    return x @ kernel_DF.astype(x.dtype)


@_gpu_product.defjvp
def _gpu_jvp(operands: _Operands, tangents: _Operands) -> _Operands:
    (x, kernel_DF), (d_x, d_kernel_DF) = operands, tangents
    by_kernel = jnp.matmul(x, d_kernel_DF, precision="BF16_BF16_F32", preferred_element_type=jnp.float32)
    return _gpu_product(x, kernel_DF), d_x @ kernel_DF.astype(x.dtype) + by_kernel.astype(x.dtype)


@jax.custom_vjp
def _cpu_product(x_TD: jax.Array, kernel_DF: jax.Array) -> jax.Array:
    """Multiply in float32.

    A kernel's gradient sums over the tokens, for which XLA's CPU library first transposes an operand, slowly. Here
    XLA's own code does that, and to the narrower one. That saves about 5% of UNITER's step on a Xeon.
    """
    return x_TD @ kernel_DF


def _cpu_forward(x_TD: CustomVJPPrimal, kernel_DF: CustomVJPPrimal) -> tuple[jax.Array, _OptionalOperands]:
    """Multiply, and save an operand only if the other one needs a gradient."""
    saved = (x_TD.value if kernel_DF.perturbed else None, kernel_DF.value if x_TD.perturbed else None)
    return x_TD.value @ kernel_DF.value, saved


def _cpu_backward(saved: _OptionalOperands, d_TF: jax.Array) -> _OptionalOperands:
    x_TD, kernel_DF = saved
    d_x_TD = None if kernel_DF is None else jnp.einsum("tf,df->td", d_TF, kernel_DF)
    if x_TD is None:
        return d_x_TD, None
    barrier = jax.lax.optimization_barrier  # Without it, XLA folds each transposition back into the product.
    if x_TD.shape[1] <= d_TF.shape[1]:
        return d_x_TD, barrier(x_TD.T) @ d_TF
    return d_x_TD, barrier(barrier(d_TF.T) @ x_TD).T


_cpu_product.defvjp(_cpu_forward, _cpu_backward, symbolic_zeros=True)


def varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Mark each array as varying over every mesh axis that any of them varies over.

    A function with a `custom_vjp` needs this under `shard_map`, where a gradient must vary as its input does.
    """
    axes_of = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    lacking = [tuple(frozenset().union(*axes_of) - axes) for axes in axes_of]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, lacking, strict=True)]
