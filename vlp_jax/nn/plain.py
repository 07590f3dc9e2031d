"""Attention's scores, softmax and mixing in XLA's own operations, with a backward pass that is written out."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from vlp_jax.nn.dropout import dropped
from vlp_jax.nn.products import wide
from vlp_jax.nn.varying import varying_alike

MASKED = -1e30  # Finite, so that a query which may see nothing still gives a finite result.


def plain_attention(
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    rate: float,
    key: jax.Array | None,
) -> jax.Array:
    """The query is scaled already, and there is dropout only with a key."""
    return _plain(rate, *varying_alike(query_BHQE, key_BHKE, value_BHKE), visible_BQK, key)


def _forward(
    rate: float, query_BHQE: jax.Array, key_BHKE: jax.Array, value_BHKE: jax.Array, visible_BQK: jax.Array, key: Any
) -> tuple[jax.Array, tuple]:
    """Of what grows with the square of a row, only the weights are kept, and in the activations' type."""
    scores_BHQK = jnp.where(visible_BQK[:, None], wide("bhqe,bhke->bhqk", query_BHQE, key_BHKE), MASKED)
    weights_BHQK = jax.nn.softmax(scores_BHQK).astype(value_BHKE.dtype)
    mixed_BHQE = jnp.einsum("bhqk,bhke->bhqe", dropped(weights_BHQK, rate, key), value_BHKE)
    return mixed_BHQE, (query_BHQE, key_BHKE, value_BHKE, visible_BQK.any(-1), key, weights_BHQK, mixed_BHQE)


def _backward(rate: float, saved: tuple, d_mixed_BHQE: jax.Array) -> tuple:
    """The softmax's sum over keys equals a sum over the narrower outputs (Dao et al., 2022)."""
    query_BHQE, key_BHKE, value_BHKE, sees_BQ, key, weights_BHQK, mixed_BHQE = saved
    shift_BHQ1 = (d_mixed_BHQE.astype(jnp.float32) * mixed_BHQE).sum(-1, keepdims=True)
    d_weights_BHQK = dropped(wide("bhqe,bhke->bhqk", d_mixed_BHQE, value_BHKE), rate, key)
    d_scores_BHQK = (weights_BHQK * (d_weights_BHQK - shift_BHQ1) * sees_BQ[:, None, :, None]).astype(key_BHKE.dtype)
    d_query = jnp.einsum("bhqk,bhke->bhqe", d_scores_BHQK, key_BHKE)
    d_key = jnp.einsum("bhqk,bhqe->bhke", d_scores_BHQK, query_BHQE)
    d_value = jnp.einsum("bhqk,bhqe->bhke", dropped(weights_BHQK, rate, key), d_mixed_BHQE)
    return d_query, d_key, d_value, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _plain(rate: float, *inputs: Any) -> jax.Array:
    return _forward(rate, *inputs)[0]


_plain.defvjp(_forward, _backward)
