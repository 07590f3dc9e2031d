"""Dropout whose mask is a cheap function of the key and the element's index."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser: a bijection in which each input bit affects each output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def is_kept(first: jax.Array, second: jax.Array, index: jax.Array, rate: float) -> jax.Array:
    """From a key's two words and flat indices, all uint32. A kernel makes any tile of `keep_mask` with it."""
    return _scramble(_scramble(index ^ first) ^ second) >= np.uint32(rate * 2**32)


def keep_mask(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """True with probability 1 - rate.

    The threefry key only seeds a hash of the index. The hash fuses into the operation that uses the mask, whereas
    drawing every bit from threefry is a loop of its own on a CPU.
    """
    first, second = jax.random.key_data(key)
    return is_kept(first, second, jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape), rate)


def dropped(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    return jnp.where(keep_mask(key, rate, x.shape), x * (1 / (1 - rate)), 0) if rate and key is not None else x


class Dropout(nn.Module):
    """Active exactly when `apply` is given a "dropout" key, so models need no `deterministic` argument."""

    rate: float

    def key(self) -> jax.Array | None:
        return self.make_rng("dropout") if self.rate and self.has_rng("dropout") else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return dropped(x, self.rate, self.key())
