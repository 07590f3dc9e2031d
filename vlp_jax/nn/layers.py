"""Activations, normalisation, dense layers and dropout, with PyTorch's conventions where Flax has other defaults."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vlp_jax.nn.products import dense_product, is_bfloat16_on_gpu


def gelu(x: jax.Array) -> jax.Array:
    """Apply the exact GELU. `jax.nn.gelu` defaults to the tanh form, and builds its exact one on the slower erfc.

    In bfloat16 on a GPU the tanh form stands in. It is within 0.0005, which is less than that type loses in 1 + erf.
    """
    if is_bfloat16_on_gpu(x):
        return _fusible_gelu(x)
    return 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5))


def tanh_gelu(x: jax.Array) -> jax.Array:
    return _fusible_gelu(x) if is_bfloat16_on_gpu(x) else jax.nn.gelu(x)


@jax.custom_jvp
def _fusible_gelu(x: jax.Array) -> jax.Array:
    """Apply the tanh form so that cuBLAS can do it inside the product before it.

    XLA hands it over only if the gradient shares none of its terms.
    """
    return jax.nn.gelu(x)


@_fusible_gelu.defjvp
def _fusible_gelu_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    wide_gelu = jax.checkpoint(lambda x: jax.nn.gelu(x.astype(jnp.float32)).astype(x.dtype))
    return _fusible_gelu(x), jax.jvp(wide_gelu, (x,), (tangent,))[1]


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "swish": jax.nn.silu,
}


def layer_norm(eps: float, dtype: DTypeLike, name: str | None = None) -> nn.LayerNorm:
    """Return a LayerNorm whose statistics are in float32, whatever `dtype` is.

    In 16 bits, mean and variance come from one pass. That costs digits which the result does not have anyway.
    """
    return nn.LayerNorm(epsilon=eps, use_fast_variance=dtype != jnp.float32, dtype=dtype, name=name)


def dense(width: int, init_std: float, dtype: DTypeLike, name: str | None = None, use_bias: bool = True) -> nn.Dense:
    """Return a dense layer with BERT's initialisation: normal weights, not truncated, and zero biases."""
    normal = nn.initializers.normal(init_std)
    return _dense(width, use_bias, dtype, kernel_init=normal, name=name)


def torch_dense(fan_in: int, width: int, dtype: DTypeLike, name: str | None = None, use_bias: bool = True) -> nn.Dense:
    """Return a dense layer with PyTorch's initialisation."""
    uniform = torch_uniform(fan_in)
    return _dense(width, use_bias, dtype, kernel_init=uniform, bias_init=uniform, name=name)


def _cast_all_but_kernel(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, *, dtype: DTypeLike) -> list[Any]:
    """Cast a dense layer's input and bias. `dense_product` casts the kernel itself."""
    return [jnp.asarray(x, dtype), kernel, None if bias is None else bias.astype(dtype)]


_dense: Callable[..., nn.Dense] = functools.partial(
    nn.Dense, dot_general=dense_product, promote_dtype=cast(Any, _cast_all_but_kernel)
)


def torch_uniform(fan_in: int) -> Callable[..., jax.Array]:
    """Return PyTorch's initialiser of weights and biases: uniform within 1/sqrt(fan_in)."""

    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -(fan_in**-0.5), fan_in**-0.5)

    return uniform


def apply_dense(
    x_TD: jax.Array, width: int, init_std: float | None, dtype: DTypeLike, name: str, use_bias: bool = True
) -> jax.Array:
    """Apply a new dense layer, with BERT's initialisation or, if `init_std` is None, with PyTorch's."""
    if init_std is None:
        return torch_dense(x_TD.shape[-1], width, dtype, name, use_bias)(x_TD)
    return dense(width, init_std, dtype, name, use_bias)(x_TD)


class Dropout(nn.Module):
    """Dropout that is active exactly when `apply` gets a "dropout" key, so models need no `deterministic` flag."""

    rate: float

    def key(self) -> jax.Array | None:
        """Draw the next key, or return None if nothing is to be dropped."""
        return self.make_rng("dropout") if self.rate and self.has_rng("dropout") else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return apply_dropout(x, self.rate, self.key())


def apply_dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Zero the share `rate` of the elements and scale up the others. Without a key, return `x`."""
    if not rate or key is None:
        return x
    return jnp.where(keep_mask(key, rate, x.shape), x * (1 / (1 - rate)), 0)


def keep_mask(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """Return a mask that is true with probability 1 - rate.

    The threefry key only seeds a hash of each element's index. The hash fuses into the operation that uses the mask,
    whereas drawing every bit from threefry is a loop of its own on a CPU. It gives the same bits on every backend.
    """
    first, second = jax.random.key_data(key)
    return is_kept(first, second, jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape), rate)


def is_kept(first: jax.Array, second: jax.Array, index: jax.Array, rate: float) -> jax.Array:
    """Return `keep_mask` at some flat indices, from the key's two words. A kernel makes its tile of the mask so."""
    return _scramble(_scramble(index ^ first) ^ second) >= np.uint32(rate * 2**32)


def _scramble(x: jax.Array) -> jax.Array:
    """Apply MurmurHash3's finaliser to uint32 values: a bijection in which each input bit affects each output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def unit_length(x_BD: jax.Array) -> jax.Array:
    """Return each row at length 1. A row of zeros stays as it is."""
    return x_BD * jax.lax.rsqrt(jnp.maximum(jnp.sum(x_BD**2, axis=1, keepdims=True), 1e-24))
