"""Attention's scores, softmax and mixing in XLA's own operations, with a backward pass that is written out."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from vlp_jax.nn.dropout import keep_mask
from vlp_jax.nn.varying import varying_alike

_MASKED = -1e30  # Finite, so that a query which may see nothing still gives a finite result.


def plain_attention(
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    rate: float,
    key: jax.Array | None,
) -> jax.Array:
    """The query is scaled already, and there is dropout only with a key."""
    return _plain(0 if key is None else rate, *varying_alike(query_BHQE, key_BHKE, value_BHKE), visible_BQK, key)


def _wide(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.einsum(spec, x.astype(y.dtype), y, preferred_element_type=jnp.float32)


def _dropped(x_BHQK: jax.Array, rate: float, key: Any) -> jax.Array:
    return jnp.where(keep_mask(key, rate, x_BHQK.shape), x_BHQK, 0) if rate else x_BHQK


def _forward(
    rate: float, query_BHQE: jax.Array, key_BHKE: jax.Array, value_BHKE: jax.Array, visible_BQK: jax.Array, key: Any
) -> tuple[jax.Array, tuple]:
    """What grows with the square of a row is passed over as seldom as can be: the sums divide the outputs instead."""
    scores_BHQK = jnp.where(visible_BQK[:, None], _wide("bhqe,bhke->bhqk", query_BHQE, key_BHKE), _MASKED)
    powers_BHQK = jnp.exp(scores_BHQK - scores_BHQK.max(-1, keepdims=True))
    factor_BHQ1 = 1 / ((1 - rate) * powers_BHQK.sum(-1, keepdims=True))
    powers_BHQK = powers_BHQK.astype(value_BHKE.dtype)
    mixed_BHQE = _wide("bhqk,bhke->bhqe", _dropped(powers_BHQK, rate, key), value_BHKE) * factor_BHQ1
    saved = (query_BHQE, key_BHKE, value_BHKE, visible_BQK.any(-1), key, powers_BHQK, factor_BHQ1, mixed_BHQE)
    return mixed_BHQE.astype(value_BHKE.dtype), saved


def _backward(rate: float, saved: tuple, d_mixed_BHQE: jax.Array) -> tuple:
    """The softmax's sum over keys equals a sum over the narrower outputs (Dao et al., 2022)."""
    query_BHQE, key_BHKE, value_BHKE, sees_BQ, key, powers_BHQK, factor_BHQ1, mixed_BHQE = saved
    shift_BHQ1 = (1 - rate) * (d_mixed_BHQE * mixed_BHQE).sum(-1, keepdims=True)
    d_weights_BHQK = _dropped(_wide("bhqe,bhke->bhqk", d_mixed_BHQE, value_BHKE), rate, key)
    d_scores_BHQK = powers_BHQK * (d_weights_BHQK - shift_BHQ1) * (factor_BHQ1 * sees_BQ[:, None, :, None])
    d_query = _wide("bhqk,bhke->bhqe", d_scores_BHQK, key_BHKE)
    d_key = _wide("bhqk,bhqe->bhke", d_scores_BHQK, query_BHQE)
    scaled_BHQE = (d_mixed_BHQE * factor_BHQ1).astype(value_BHKE.dtype)
    d_value = _wide("bhqk,bhqe->bhke", _dropped(powers_BHQK, rate, key), scaled_BHQE)
    return *(d.astype(value_BHKE.dtype) for d in (d_query, d_key, d_value)), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _plain(rate: float, *inputs: Any) -> jax.Array:
    return _forward(rate, *inputs)[0]


_plain.defvjp(_forward, _backward)
