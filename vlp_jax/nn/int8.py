"""Dense layers in 8-bit integers, for inference on a CPU.

Each column of a kernel and each token's input is scaled so that its largest value becomes 127, and then rounded.
So nothing has to be calibrated, and an example's result does not depend on the others in its batch.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LARGEST = 127
_TINY = 1e-12  # It stands in for the largest value of a row of zeros.


class Int8Kernel(NamedTuple):
    """A dense layer's kernel, rounded. A model takes it in place of the array."""

    values_DF: Any
    scale_F: Any

    @classmethod
    def of(cls, kernel_DF: np.ndarray) -> "Int8Kernel":
        scale_F = np.maximum(np.abs(kernel_DF).max(0), _TINY) / _LARGEST
        return cls(np.round(kernel_DF / scale_F).astype(np.int8), scale_F)


def int8_product(x_TD: jax.Array, kernel: Int8Kernel) -> jax.Array:
    """Round `x_TD`, multiply it by the kernel in integers, and return the result in the type of `x_TD`."""
    wide_TD = x_TD.astype(jnp.float32)
    scale_T1 = jnp.maximum(jnp.abs(wide_TD).max(-1, keepdims=True), _TINY) / _LARGEST
    rounded_TD = jnp.round(wide_TD * (1 / scale_T1)).astype(jnp.int8)
    sums_TF = jnp.matmul(rounded_TD, kernel.values_DF, preferred_element_type=jnp.int32)
    return (sums_TF * scale_T1 * kernel.scale_F).astype(x_TD.dtype)
