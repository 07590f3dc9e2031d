"""Matrix products that are accumulated and returned in float32, with operands of the activations' type."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import DTypeLike

from vlp_jax.nn.varying import varying_alike


def product(spec: str, x: jax.Array, y: jax.Array, dtype: DTypeLike, exact: bool = False) -> jax.Array:
    """`einsum` of operands rounded to `dtype`. Each index of an operand must be in the other one or in the result.

    Left to JAX, the backward pass would multiply the float32 cotangent, at a fraction of a GPU's speed. Here that is
    rounded too. `exact` is for scores that a small temperature magnifies: it also multiplies what the rounding of the
    operands left over, which doubles their digits, and in float32 it forbids TF32.
    """
    if dtype == jnp.float32:
        return jnp.einsum(spec, x, y, precision="highest" if exact else None, preferred_element_type=jnp.float32)
    return _narrow(spec, jnp.dtype(dtype), exact, *varying_alike(x, y))


def score_dense(width: int, init_std: float, dtype: DTypeLike, name: str | None = None) -> nn.Dense:
    """As `dense`, but with float32 outputs: rounded to 16 bits, scores that are ranked would tie."""

    def multiply(x_ND: jax.Array, kernel_DC: jax.Array, *_: Any, **__: Any) -> jax.Array:
        return product("nd,dc->nc", x_ND, kernel_DC, dtype)

    normal = nn.initializers.normal(init_std)
    return nn.Dense(width, dtype=jnp.float32, kernel_init=normal, dot_general=multiply, name=name)


def wide(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.einsum(spec, x, y, preferred_element_type=jnp.float32)


def _split(x: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """`x` rounded, and the rest. XLA may drop a pair of casts, but not `reduce_precision`."""
    kind, x = jnp.finfo(dtype), x.astype(jnp.float32)
    rounded = jax.lax.reduce_precision(x, kind.nexp, kind.nmant)
    return rounded.astype(dtype), (x - rounded).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _narrow(spec: str, dtype: jnp.dtype, exact: bool, x: jax.Array, y: jax.Array) -> jax.Array:
    if not exact:
        return wide(spec, x.astype(dtype), y.astype(dtype))
    (x, x_rest), (y, y_rest) = _split(x, dtype), _split(y, dtype)
    return wide(spec, x, y) + (wide(spec, x, y_rest) + wide(spec, x_rest, y))


def _forward(
    spec: str, dtype: jnp.dtype, exact: bool, x: jax.Array, y: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _narrow(spec, dtype, exact, x, y), (x, y)


def _backward(
    spec: str, dtype: jnp.dtype, exact: bool, operands: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    (x, y), (left, right, result) = operands, spec.replace("->", ",").split(",")
    size: Any = 1
    if exact and dtype == jnp.float16:  # The loss scale and the temperature together would pass its largest number.
        size = jnp.maximum(jnp.abs(cotangent).max(), 1)
    d_x = size * _narrow(f"{result},{right}->{left}", dtype, exact, cotangent / size, y)
    d_y = size * _narrow(f"{result},{left}->{right}", dtype, exact, cotangent / size, x)
    return d_x.astype(x.dtype), d_y.astype(y.dtype)


_narrow.defvjp(_forward, _backward)


LEAST_SIZE = 256  # of each axis. A smaller product gains nothing, and takes longer to compile.


def dense_product(x: jax.Array, kernel_DF: jax.Array, dimension_numbers: Any, **options: Any) -> jax.Array:
    """`lax.dot_general`, as `nn.Dense` calls it.

    A kernel's gradient sums over the tokens, for which XLA's CPU library first transposes an operand, slowly. Here
    XLA's own code does that, and to the narrower one.
    """
    large = x.ndim == 2 and min(len(x), *kernel_DF.shape) >= LEAST_SIZE
    if large and x.dtype == jnp.float32 and jax.default_backend() == "cpu":
        return _product(*varying_alike(x, kernel_DF))
    return jax.lax.dot_general(x, kernel_DF, dimension_numbers, **options)


@jax.custom_vjp
def _product(x_TD: jax.Array, kernel_DF: jax.Array) -> jax.Array:
    return x_TD @ kernel_DF


def _dense_forward(x_TD: CustomVJPPrimal, kernel_DF: CustomVJPPrimal) -> tuple[jax.Array, tuple]:
    """An operand is kept only if the other one needs a gradient."""
    kept = (x_TD.value if kernel_DF.perturbed else None, kernel_DF.value if x_TD.perturbed else None)
    return x_TD.value @ kernel_DF.value, kept


def _dense_backward(kept: tuple, d_TF: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
    x_TD, kernel_DF = kept
    d_x_TD = None if kernel_DF is None else jnp.einsum("tf,df->td", d_TF, kernel_DF)
    if x_TD is None:
        return d_x_TD, None
    fixed = jax.lax.optimization_barrier  # Without it, XLA folds each transposition back into the product.
    return d_x_TD, fixed(x_TD.T) @ d_TF if x_TD.shape[1] <= d_TF.shape[1] else fixed(fixed(d_TF.T) @ x_TD).T


_product.defvjp(_dense_forward, _dense_backward, symbolic_zeros=True)
