"""A dense layer's product, with the gradient of its kernel laid out for a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal

from vlp_jax.nn.varying import varying_alike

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


def _forward(x_TD: CustomVJPPrimal, kernel_DF: CustomVJPPrimal) -> tuple[jax.Array, tuple]:
    """An operand is kept only if the other one needs a gradient."""
    kept = (x_TD.value if kernel_DF.perturbed else None, kernel_DF.value if x_TD.perturbed else None)
    return x_TD.value @ kernel_DF.value, kept


def _backward(kept: tuple, d_TF: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
    x_TD, kernel_DF = kept
    d_x_TD = None if kernel_DF is None else jnp.einsum("tf,df->td", d_TF, kernel_DF)
    if x_TD is None:
        return d_x_TD, None
    fixed = jax.lax.optimization_barrier  # Without it, XLA folds each transposition back into the product.
    return d_x_TD, fixed(x_TD.T) @ d_TF if x_TD.shape[1] <= d_TF.shape[1] else fixed(fixed(d_TF.T) @ x_TD).T


_product.defvjp(_forward, _backward, symbolic_zeros=True)
