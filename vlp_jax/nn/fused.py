"""Attention that never stores its scores: which kernel does it, and a check that it is right on this device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.nn.attention import Attend, plain_attention
from vlp_jax.nn.flash import flash_attention, flash_fits
from vlp_jax.nn.products import varying_alike

# The self-check's tolerances, as a share of the largest value.
# A GPU multiplies float32 as TF32, which has the digits of float16.
_TOLERANCES = {"float32": 0.01, "float16": 0.01, "bfloat16": 0.04}


class AttentionCase(NamedTuple):
    """All that decides which kernel attends, and whether it can."""

    dtype: str
    queries: int  # in a row
    keys: int
    width: int  # of a head
    masked: bool  # whether the mask may differ within a row
    rate: float  # of dropout

    @classmethod
    def of(cls, query_BHQE: jax.Array, key_BHKE: jax.Array, visible_BQK: jax.Array, rate: float) -> "AttentionCase":
        _, _, queries, width = query_BHQE.shape
        masked = visible_BQK.shape[1:] != (1, 1)
        return cls(query_BHQE.dtype.name, queries, key_BHKE.shape[2], width, masked, rate)

    def __str__(self) -> str:
        return f"{self.queries} x {self.keys} tokens in {self.dtype}, heads of {self.width} and dropout {self.rate:g}"


def fused_kernel(case: AttentionCase) -> Attend:
    """Return cuDNN's kernel if it takes the case, else ours, and else `plain_attention`."""
    if _cudnn_fits(case):
        return cudnn_attention
    return flash_attention if flash_fits(case.width) else plain_attention


def _cudnn_fits(case: AttentionCase) -> bool:
    """Say whether cuDNN takes a case: in 16 bits, where all tokens of a row see each other, as in a picture.

    Its dropout is of no use to us, for the reason that `flash` gives. It reads a mask as a bias on every score, which
    JAX cannot share between the packs of a group. JAX refuses it the gradient of a row of odd length.
    """
    all_see_all = not case.masked and case.queries == case.keys
    has_its_sizes = case.keys % 2 == 0 and case.width % 8 == 0 and case.width <= 128
    return all_see_all and has_its_sizes and not case.rate and case.dtype != "float32"


def cudnn_attention(
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    rate: float,
    key: jax.Array | None,
) -> jax.Array:
    """Attend as `plain_attention` does without a mask and without dropout, by cuDNN."""
    # XLA cancels these transpositions against those in `Attention`.
    query, keys, value = varying_alike(*(x.swapaxes(1, 2) for x in (query_BHQE, key_BHKE, value_BHKE)))
    return jax.nn.dot_product_attention(query, keys, value, implementation="cudnn").swapaxes(1, 2)


def self_check(kernel: Attend, case: AttentionCase) -> str | None:
    """Say why a kernel cannot do a case on this device, or return None if it agrees with `plain_attention`.

    It compiles and runs small programs to compare outputs and gradients, so call it outside `jit`.
    """
    arrays = _random_inputs(case)
    try:
        results = _results(kernel, case.rate, *arrays)
    except Exception as error:  # Tracing, the compilers and the driver each have errors of their own.
        first_line = str(error).strip().partition("\n")[0]
        return f"it does not run ({type(error).__name__}: {first_line})"
    for name, expected in _results(plain_attention, case.rate, *arrays).items():
        if not np.isfinite(results[name]).all():
            return f"its {name} is not finite"
        largest = max(np.abs(expected).max(), 0.1)  # With a single key, two of the gradients are zero.
        gap = np.abs(results[name] - expected).max() / largest
        if gap > _TOLERANCES[case.dtype]:
            return f"its {name} is off by {gap:.1%} of the largest value"
    return None


def _random_inputs(case: AttentionCase) -> tuple[np.ndarray, ...]:
    """Return a query, key, value, cotangent and mask for two packs. With a mask, one query sees nothing."""
    rng = np.random.default_rng(0)
    lengths = (case.queries, case.keys, case.keys, case.queries)
    arrays = [rng.normal(size=(2, 2, 3, length, case.width)).astype(jnp.dtype(case.dtype)) for length in lengths]
    if not case.masked:
        return *arrays, np.ones((2, 2, 1, 1), bool)
    visible_BQK = rng.random((2, 2, case.queries, case.keys)) < 0.4
    visible_BQK[:, 1, 0] = False
    return *arrays, visible_BQK


def _results(attend: Attend, rate: float, *arrays: np.ndarray) -> dict[str, np.ndarray]:
    """Return the output and the three gradients of `attend`, by their names in messages."""

    @jax.jit
    @jax.vmap  # As a step does over a group of packs.
    def run(key: jax.Array, *arrays: jax.Array) -> dict[str, jax.Array]:
        *inputs, cotangent_BHQE, visible_BQK = arrays

        def masked_output(query: jax.Array, keys: jax.Array, value: jax.Array) -> jax.Array:
            # A product, so that what a blind query gives counts only if it is not finite.
            return attend(query, keys, value, visible_BQK, rate, key) * visible_BQK.any(2)[:, None, :, None]

        mixed_BHQE, pull_back = jax.vjp(masked_output, *inputs)
        names = ("output", "query gradient", "key gradient", "value gradient")
        return dict(zip(names, (mixed_BHQE, *pull_back(cotangent_BHQE)), strict=True))

    results = run(jax.random.split(jax.random.key(0)), *arrays)
    return {name: np.asarray(x, np.float32) for name, x in results.items()}
