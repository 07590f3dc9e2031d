"""The type of a model's activations, and what `auto` stands for on this machine."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

from vlp_jax.errors import UserError

VARIABLE = "VLP_JAX_PRECISION"
# From this version on, XLA hands all large bfloat16 products to its CPU library as they are. JAX 0.10 first widens
# those of dense layers to float32, and JAX 0.11 still those of their kernels' gradients.
NATIVE_FROM_JAX = (0, 12)
_BEFORE_AMPERE = ("5.2", "6.0", "6.1", "7.0", "7.5")  # NVIDIA's compute capabilities without bfloat16

_imposed = contextvars.ContextVar("precision", default="")


def activation_dtype(precision: str) -> np.dtype:
    """Return the type of the activations that a value of `config.precision` stands for."""
    return jnp.dtype(_automatic() if precision == "auto" else precision)


@contextlib.contextmanager
def auto_means(precision: str) -> Iterator[None]:
    """Give the models that are opened within it this precision, as a run does to its teacher."""
    token = _imposed.set(activation_dtype(precision).name)
    try:
        yield
    finally:
        _imposed.reset(token)


def has_quick_bfloat16() -> bool:
    """Return whether JAX's devices multiply bfloat16 with instructions of their own. This may start JAX."""
    if jax.default_backend() != "cpu":
        return getattr(jax.local_devices()[0], "compute_capability", "") not in _BEFORE_AMPERE
    # Every CPU with AMX has these instructions too. Without them, bfloat16 is emulated and slower than float32.
    return jax.__version_info__ >= NATIVE_FROM_JAX and __cpu_features__.get("AVX512BF16", False)


def wants_int8() -> bool:
    """Return whether a frozen picture tower should multiply in int8: on a CPU, if the user asks, and never in a run."""
    return _asked() == "int8" and not _imposed.get() and jax.default_backend() == "cpu"


def _automatic() -> str:
    """Return the precision that `auto` stands for: the caller's, the user's, or else the quickest."""
    asked = _asked()
    if _imposed.get():
        return _imposed.get()
    if asked in ("float32", "bfloat16"):
        return asked
    return "bfloat16" if has_quick_bfloat16() else "float32"


def _asked() -> str:
    asked = os.environ.get(VARIABLE) or "auto"
    if asked not in ("auto", "float32", "bfloat16", "int8"):
        raise UserError(f"{VARIABLE}={asked} is not a precision. Set it to float32, bfloat16 or int8, or unset it.")
    return asked
