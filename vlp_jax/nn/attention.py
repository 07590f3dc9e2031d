"""Multi-head attention, for every model.

`Attention` is the layer: projections, and the caches of decoding. It leaves scores, softmax and mixing to an `Attend`
function, which is `plain_attention` from this file, or in training on a GPU a kernel that `fused` picks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.layers import Dropout, apply_dense, apply_dropout
from vlp_jax.nn.products import float32_einsum, varying_alike

MASKED = -1e30  # Finite, so that a query which may see nothing still gives a finite result.

# A function with the arguments and the result of `plain_attention`.
Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, float, jax.Array | None], jax.Array]


def same_segment(segments_BL: jax.Array) -> jax.Array:
    """Return the [B, L, L] mask that keeps attention inside each example of a packed row."""
    return segments_BL[:, :, None] == segments_BL[:, None, :]


def plain_attention(
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    rate: float,
    key: jax.Array | None,
) -> jax.Array:
    """Mix the values by the softmax of the visible scores, in XLA's own operations.

    Scores are divided by the root of E. The mask may have 1 for Q, or for both Q and K. The weights get dropout at
    `rate` if there is a random `key`. The result of a query that sees nothing is finite, and means nothing.

    The backward pass is written out, so that it makes fewer passes over the scores than JAX's would.
    """
    query_BHQE = query_BHQE * query_BHQE.shape[-1] ** -0.5
    return _plain(rate, *varying_alike(query_BHQE, key_BHKE, value_BHKE), visible_BQK, key)


class KeyValueCache(NamedTuple):
    """The keys and values that one self-attention layer has seen so far in decoding."""

    key_BHKE: jax.Array
    value_BHKE: jax.Array
    offset: jax.Array  # along K, where the next call writes


class CrossRows(NamedTuple):
    """The slots that give each example a row of its own, for attention between two differently packed streams.

    The projections stay on the flat axes, and padded rows are gathered only for the scores.
    """

    key_BK: jax.Array | None = None  # slots of the keys' stream
    query_BQ: jax.Array | None = None  # likewise, unless the queries are in such rows already
    back_T: jax.Array | None = None  # the place of each query among those B·Q


class Memory(NamedTuple):
    """What a decoder attends to. Without states, each layer finds its keys and values in the collection "memory"."""

    states_SD: jax.Array | None
    visible_BQK: jax.Array
    across: CrossRows = CrossRows()


class Attention(nn.Module):
    """Multi-head attention on flat token axes that hold B rows end to end. Only the scores see the rows.

    If the collection "cache" is mutable, a first call leaves its keys and values there. A later call writes its own
    among those that it finds, and its mask covers them all. Attention `across` streams does not change from call to
    call, so it leaves its keys and values in the collection "memory", and a later call needs none.
    """

    heads: int
    dropout: float = 0.0
    init_std: float | None = 0.02
    dtype: DTypeLike = jnp.float32
    head_width: int | None = None  # if the heads do not share out the input's width
    use_bias: bool = True
    attend: Attend = plain_attention

    @nn.compact
    def __call__(
        self,
        query_TD: jax.Array,
        key_SD: jax.Array | None,
        value_SD: jax.Array | None,
        visible_BQK: jax.Array,
        read_M: jax.Array | None = None,
        across: CrossRows | None = None,
    ) -> jax.Array:
        """Return the output at each of T = B·Q queries, or only at the positions `read_M`. There are S = B·K keys."""
        rows = len(visible_BQK)
        width = query_TD.shape[-1]
        head_width = self.head_width or width // self.heads

        def project_heads(name: str, x_TD: jax.Array, slots_BL: jax.Array | None) -> jax.Array:
            x_TD = apply_dense(x_TD, self.heads * head_width, self.init_std, self.dtype, name, self.use_bias)
            x_TD = x_TD if slots_BL is None else x_TD[slots_BL]
            return x_TD.reshape(rows, -1, self.heads, head_width).swapaxes(1, 2)

        def project_output(mixed_TD: jax.Array) -> jax.Array:
            return apply_dense(mixed_TD, width, self.init_std, self.dtype, "output", self.use_bias)

        key_BK, query_BQ, back_T = across or CrossRows()
        query_BHQE = project_heads("query", query_TD, query_BQ)
        dropout_key = Dropout(self.dropout).key()
        is_caching = self.is_mutable_collection("memory" if across else "cache")

        needs_keys = dropout_key is not None or across or is_caching or self.is_initializing()
        one_query_a_row = query_TD.shape[0] == rows and read_M is None
        if one_query_a_row and not needs_keys and key_SD is not None and key_SD is value_SD:
            mixed_BHE = self._for_one_query(query_BHQE[:, :, 0], key_SD.reshape(rows, -1, key_SD.shape[1]), visible_BQK)
            return project_output(mixed_BHE.reshape(rows, -1))

        if key_SD is None or value_SD is None:
            remembered: tuple[jax.Array, jax.Array] = self.get_variable("memory", "seen")
            key_BHKE, value_BHKE = remembered
        else:
            key_BHKE = project_heads("key", key_SD, key_BK)
            value_BHKE = project_heads("value", value_SD, key_BK)
        if is_caching and not self.is_initializing():
            if across:
                self.put_variable("memory", "seen", (key_BHKE, value_BHKE))
            else:
                key_BHKE, value_BHKE, _ = self._update_cache(key_BHKE, value_BHKE)

        rate = 0 if dropout_key is None else self.dropout
        mixed_BHQE = self.attend(query_BHQE, key_BHKE, value_BHKE, visible_BQK, rate, dropout_key)
        mixed_TD = mixed_BHQE.swapaxes(1, 2).reshape(-1, self.heads * head_width)
        if back_T is not None:
            read_M = back_T if read_M is None else back_T[read_M]
        return project_output(mixed_TD if read_M is None else mixed_TD[read_M])

    def _for_one_query(self, query_BHE: jax.Array, states_BKD: jax.Array, visible_B1K: jax.Array) -> jax.Array:
        """Attend without making K keys and values: project the one query back, and the mixture of states forward.

        The keys' bias moves all scores alike, and the values' is added once, since the weights sum to 1.
        This spares CLIP's last block most of its work.
        """
        params = self.variables["params"]

        def by_head(weight: jax.Array) -> jax.Array:
            return weight.astype(self.dtype).reshape(-1, *query_BHE.shape[1:])

        key_DHE, value_DHE = by_head(params["key"]["kernel"]), by_head(params["value"]["kernel"])
        query_B1HD = jnp.einsum("bhe,dhe->bhd", query_BHE * query_BHE.shape[-1] ** -0.5, key_DHE)[:, None]
        states_B1KD = states_BKD[:, None].astype(self.dtype)
        mixed_BHD = _plain(0, *varying_alike(query_B1HD, states_B1KD, states_B1KD), visible_B1K, None)[:, 0]
        mixed_BHE = jnp.einsum("bhd,dhe->bhe", mixed_BHD, value_DHE)
        return mixed_BHE + by_head(params["value"]["bias"]) if self.use_bias else mixed_BHE

    def _update_cache(self, key_BHKE: jax.Array, value_BHKE: jax.Array) -> KeyValueCache:
        """Write these keys and values into the cache, or start it with them, and return all of it."""
        cache = KeyValueCache(key_BHKE, value_BHKE, jnp.int32(0))
        if self.has_variable("cache", "seen"):
            earlier: KeyValueCache = self.get_variable("cache", "seen")
            cache = earlier._replace(
                key_BHKE=jax.lax.dynamic_update_slice_in_dim(earlier.key_BHKE, key_BHKE, earlier.offset, 2),
                value_BHKE=jax.lax.dynamic_update_slice_in_dim(earlier.value_BHKE, value_BHKE, earlier.offset, 2),
            )
        self.put_variable("cache", "seen", cache)
        return cache


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _plain(rate: float, *inputs: Any) -> jax.Array:
    return _plain_forward(rate, *inputs)[0]


def _plain_forward(
    rate: float,
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    key: jax.Array | None,
) -> tuple[jax.Array, tuple]:
    """Attend, and save just one array that grows with the square of a row: the weights, in the activations' type."""
    scores_BHQK = jnp.where(visible_BQK[:, None], float32_einsum("bhqe,bhke->bhqk", query_BHQE, key_BHKE), MASKED)
    weights_BHQK = jax.nn.softmax(scores_BHQK).astype(value_BHKE.dtype)
    mixed_BHQE = jnp.einsum("bhqk,bhke->bhqe", apply_dropout(weights_BHQK, rate, key), value_BHKE)
    return mixed_BHQE, (query_BHQE, key_BHKE, value_BHKE, visible_BQK.any(-1), key, weights_BHQK, mixed_BHQE)


def _plain_backward(rate: float, saved: tuple, d_mixed_BHQE: jax.Array) -> tuple[jax.Array | None, ...]:
    query_BHQE, key_BHKE, value_BHKE, sees_BQ, key, weights_BHQK, mixed_BHQE = saved
    # The softmax's gradient subtracts a sum over keys, which equals this over the narrower outputs (Dao et al., 2022).
    shift_BHQ1 = (d_mixed_BHQE.astype(jnp.float32) * mixed_BHQE).sum(-1, keepdims=True)
    d_weights_BHQK = apply_dropout(float32_einsum("bhqe,bhke->bhqk", d_mixed_BHQE, value_BHKE), rate, key)
    d_scores_BHQK = (weights_BHQK * (d_weights_BHQK - shift_BHQ1) * sees_BQ[:, None, :, None]).astype(key_BHKE.dtype)
    d_query = jnp.einsum("bhqk,bhke->bhqe", d_scores_BHQK, key_BHKE)
    d_key = jnp.einsum("bhqk,bhqe->bhke", d_scores_BHQK, query_BHQE)
    d_value = jnp.einsum("bhqk,bhqe->bhke", apply_dropout(weights_BHQK, rate, key), d_mixed_BHQE)
    return d_query, d_key, d_value, None, None


_plain.defvjp(_plain_forward, _plain_backward)
