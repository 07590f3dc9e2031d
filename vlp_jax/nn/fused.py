"""Attention that never stores its scores: which kernel does it, and a check that it is right on this device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vlp_jax.nn.attention import Attend
from vlp_jax.nn.flash import flash_attention, pad_to_multiples
from vlp_jax.nn.products import varying_alike
from vlp_jax.nn.tiles import Tiles, TritonTiles

_CUDNN_MULTIPLE = 8
_CUDNN_WIDEST = 128
# The self-check's tolerances, as a share of the largest value.
# A GPU multiplies float32 as TF32, which has the digits of float16.
_TOLERANCES = {"float32": 0.01, "float16": 0.01, "bfloat16": 0.04}


def fused_attention(
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    rate: float,
    key: jax.Array | None,
) -> jax.Array:
    """Attend as `plain_attention` does, by cuDNN or our flash kernel. A query that sees nothing gives zeros.

    cuDNN's dropout has a static seed, which cannot follow the step, so dropout needs our own kernel.
    """
    cudnn_fits = query_BHQE.dtype != jnp.float32 and query_BHQE.shape[-1] <= _CUDNN_WIDEST
    if jax.default_backend() == "gpu" and cudnn_fits and (key is None or not rate):
        return _by_cudnn(query_BHQE, key_BHKE, value_BHKE, visible_BQK)
    return flash_attention(query_BHQE, key_BHKE, value_BHKE, visible_BQK, rate, key, _tiles())


def _tiles() -> Tiles:
    """Return the way to run our kernel on this device and this version of JAX."""
    if jax.default_backend() == "cpu":
        return Tiles()
    if jax.default_backend() != "gpu":
        raise NotImplementedError("the kernel is for NVIDIA GPUs")
    if TritonTiles.exists():
        return TritonTiles()
    if not _compute_capability().startswith("9."):
        raise NotImplementedError("in this JAX the kernel needs a Hopper GPU; with JAX 0.10 it needs Ampere or later")
    from vlp_jax.nn.hopper import HopperTiles

    return HopperTiles()


def _compute_capability() -> str:
    return getattr(jax.local_devices()[0], "compute_capability", "")


def _by_cudnn(query_BHQE: jax.Array, key_BHKE: jax.Array, value_BHKE: jax.Array, visible_BQK: jax.Array) -> jax.Array:
    """Attend by cuDNN, after padding.

    It needs a mask with a row for each query, even lengths for its backward pass, and a width that 8 divides.
    """
    rows, _, queries, width = query_BHQE.shape
    multiples = (_CUDNN_MULTIPLE, _CUDNN_MULTIPLE)
    visible_BQK = pad_to_multiples(jnp.broadcast_to(visible_BQK, (rows, queries, key_BHKE.shape[2])), *multiples)
    # The mask becomes a huge bias, which would swamp the statistics of a query that sees nothing.
    blind_BQ1 = ~visible_BQK.any(2, keepdims=True)
    inputs = (pad_to_multiples(x, *multiples).swapaxes(1, 2) for x in (query_BHQE, key_BHKE, value_BHKE))
    query, key, value, mask = varying_alike(*inputs, (visible_BQK | blind_BQ1)[:, None])
    mixed_BQHE = jax.nn.dot_product_attention(query, key, value, mask=mask, scale=1.0, implementation="cudnn")
    return jnp.where(blind_BQ1[..., None], 0, mixed_BQHE)[:, :queries, :, :width].swapaxes(1, 2)


def self_check(
    reference: Attend, dtype: DTypeLike, head_width: int = 64, rates: tuple[float, ...] = (0.0, 0.1)
) -> str | None:
    """Say why `fused_attention` cannot be used on this device, or return None if it agrees with the reference.

    It compiles and runs small programs to compare outputs and gradients, so call it outside `jit`.
    """
    arrays = _packed_case(dtype, head_width)
    tolerance = _TOLERANCES[jnp.dtype(dtype).name]
    for rate in rates:
        where = f"in {jnp.dtype(dtype).name} at dropout {rate:g}"
        try:
            results = _results(fused_attention, rate, *arrays)
        except Exception as error:  # Tracing, the compilers and the driver each have errors of their own.
            first_line = str(error).strip().partition("\n")[0]
            return f"{where} it does not run ({type(error).__name__}: {first_line})"
        for name, expected in _results(reference, rate, *arrays).items():
            if not np.isfinite(results[name]).all():
                return f"{where} its {name} is not finite"
            gap = np.abs(results[name] - expected).max() / np.abs(expected).max()
            if gap > tolerance:
                return f"{where} its {name} is off by {gap:.1%} of the largest value"
    return None


def _packed_case(dtype: DTypeLike, width: int) -> tuple[np.ndarray, ...]:
    """Return a query, key, value, cotangent and mask that are awkward for a kernel.

    The rows have an odd length, their examples cross the kernel's blocks, and their last queries see nothing.
    """
    segments_BL = np.array([np.repeat([1, 2, 3, 0], sizes) for sizes in ([40, 60, 45, 4], [9, 100, 10, 30])])
    visible_BQK = (segments_BL[:, :, None] == segments_BL[:, None]) & (segments_BL[:, :, None] > 0)
    query, key, value, cotangent = np.random.default_rng(0).normal(size=(4, 2, 2, segments_BL.shape[1], width))
    return *(x.astype(jnp.dtype(dtype)) for x in (query * width**-0.5, key, value, cotangent)), visible_BQK


def _results(attend: Attend, rate: float, *arrays: np.ndarray) -> dict[str, np.ndarray]:
    """Return the output and the three gradients of `attend`, by their names in messages."""

    @jax.jit
    def run(key: jax.Array, *arrays: jax.Array) -> dict[str, jax.Array]:
        *inputs, cotangent_BHQE, visible_BQK = arrays

        def masked_output(query: jax.Array, keys: jax.Array, value: jax.Array) -> jax.Array:
            # A product, so that what a blind query gives counts only if it is not finite.
            return attend(query, keys, value, visible_BQK, rate, key) * visible_BQK.any(2)[:, None, :, None]

        mixed_BHQE, pull_back = jax.vjp(masked_output, *inputs)
        names = ("output", "query gradient", "key gradient", "value gradient")
        return dict(zip(names, (mixed_BHQE, *pull_back(cotangent_BHQE)), strict=True))

    return {name: np.asarray(x, np.float32) for name, x in run(jax.random.key(0), *arrays).items()}
