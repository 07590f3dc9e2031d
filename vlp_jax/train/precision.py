"""The type of the activations."""

import jax
import jax.numpy as jnp
import numpy as np


def activation_dtype(precision: str) -> np.dtype:
    """Return the type of the activations that `config.precision` stands for on this backend."""
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(precision)
