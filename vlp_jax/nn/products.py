"""Matrix products that are accumulated and returned in float32, with operands of the activations' type."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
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
