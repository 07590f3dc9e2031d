"""The type of the activations, and the dynamic loss scale that float16 needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LARGEST_SCALE = 2.0**24


def activation_dtype(precision: str) -> np.dtype:
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(precision)


class LossScale(NamedTuple):
    value: jax.Array
    finite_steps: jax.Array  # since the value last changed

    def after(self, finite: jax.Array, growth_interval: int) -> "LossScale":
        steps = jnp.where(finite, self.finite_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(steps >= growth_interval, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(self.value * factor, 1.0, _LARGEST_SCALE), steps % growth_interval)
