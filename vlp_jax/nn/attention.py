"""Multi-head attention, for every model."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.dropout import Dropout
from vlp_jax.nn.layers import projected
from vlp_jax.nn.plain import plain_attention

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, float, jax.Array | None], jax.Array]


def same_segment(segments_BL: jax.Array) -> jax.Array:
    """The [B, L, L] mask that keeps attention inside each example of a packed row."""
    return segments_BL[:, :, None] == segments_BL[:, None, :]


class Cached(NamedTuple):
    key_BHKE: jax.Array
    value_BHKE: jax.Array
    offset: jax.Array  # along K, where the next call writes


class Across(NamedTuple):
    """Gives each example a row of its own, for attention between two streams whose rows do not match."""

    key_BK: jax.Array | None = None  # slots of the keys' stream
    query_BQ: jax.Array | None = None  # likewise, unless the queries are in such rows already
    back_T: jax.Array | None = None  # the place of each query among those B·Q


class Memory(NamedTuple):
    """What a decoder attends to. Without states, each layer finds its keys and values in the collection "memory"."""

    states_SD: jax.Array | None
    visible_BQK: jax.Array
    across: Across = Across()


class Attention(nn.Module):
    """Inputs are flat token axes that hold B rows end to end; only the scores see the rows.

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
        across: Across | None = None,
    ) -> jax.Array:
        """T = B·Q and S = B·K; the mask may have 1 for Q. With `read_M`, returns those positions only."""
        rows, width = len(visible_BQK), query_TD.shape[-1]
        each = self.head_width or width // self.heads

        def by_head(name: str, x_TD: jax.Array, slots_BL: jax.Array | None) -> jax.Array:
            x_TD = projected(x_TD, self.heads * each, self.init_std, self.dtype, name, self.use_bias)
            x_TD = x_TD if slots_BL is None else x_TD[slots_BL]
            return x_TD.reshape(rows, -1, self.heads, each).swapaxes(1, 2)

        key_BK, query_BQ, back_T = across or Across()
        query_BHQE = by_head("query", query_TD, query_BQ) * each**-0.5
        key, keeps = Dropout(self.dropout).key(), self.is_mutable_collection("memory" if across else "cache")
        plain = key is None and not (across or keeps or self.is_initializing())
        if plain and len(query_TD) == rows and read_M is None and key_SD is not None and key_SD is value_SD:
            mixed_BHE = self._for_one_query(query_BHQE[:, :, 0], key_SD.reshape(rows, -1, key_SD.shape[1]), visible_BQK)
            return projected(mixed_BHE.reshape(rows, -1), width, self.init_std, self.dtype, "output", self.use_bias)
        if key_SD is None or value_SD is None:
            remembered: tuple[jax.Array, jax.Array] = self.get_variable("memory", "seen")
            key_BHKE, value_BHKE = remembered
        else:
            key_BHKE, value_BHKE = by_head("key", key_SD, key_BK), by_head("value", value_SD, key_BK)
        if keeps and not self.is_initializing():
            if across:
                self.put_variable("memory", "seen", (key_BHKE, value_BHKE))
            else:
                key_BHKE, value_BHKE, _ = self._cached(key_BHKE, value_BHKE)
        mixed_BHQE = self.attend(query_BHQE, key_BHKE, value_BHKE, visible_BQK, 0 if key is None else self.dropout, key)
        mixed_TD = mixed_BHQE.swapaxes(1, 2).reshape(-1, self.heads * each)
        if back_T is not None:
            read_M = back_T if read_M is None else back_T[read_M]
        mixed_TD = mixed_TD if read_M is None else mixed_TD[read_M]
        return projected(mixed_TD, width, self.init_std, self.dtype, "output", self.use_bias)

    def _for_one_query(self, query_BHE: jax.Array, seen_BKD: jax.Array, visible_B1K: jax.Array) -> jax.Array:
        """Projects the query back and the mixture forward, in place of K keys and values.

        The keys' bias moves all scores alike, and the values' is added once, since the weights sum to 1.
        """
        keys, values = (self.variables["params"][name] for name in ("key", "value"))
        by_head = (-1, *query_BHE.shape[1:])
        key_DHE, value_DHE = (own["kernel"].astype(self.dtype).reshape(by_head) for own in (keys, values))
        asked_B1HD = jnp.einsum("bhe,dhe->bhd", query_BHE, key_DHE)[:, None]
        seen_B1KD = seen_BKD[:, None].astype(self.dtype)
        mixed_BHD = plain_attention(asked_B1HD, seen_B1KD, seen_B1KD, visible_B1K, 0, None)[:, 0]
        mixed_BHE = jnp.einsum("bhd,dhe->bhe", mixed_BHD, value_DHE)
        return mixed_BHE + values["bias"].astype(self.dtype).reshape(by_head) if self.use_bias else mixed_BHE

    def _cached(self, key_BHKE: jax.Array, value_BHKE: jax.Array) -> Cached:
        cached = Cached(key_BHKE, value_BHKE, jnp.int32(0))
        if self.has_variable("cache", "seen"):
            earlier: Cached = self.get_variable("cache", "seen")
            cached = earlier._replace(
                key_BHKE=jax.lax.dynamic_update_slice_in_dim(earlier.key_BHKE, key_BHKE, earlier.offset, 2),
                value_BHKE=jax.lax.dynamic_update_slice_in_dim(earlier.value_BHKE, value_BHKE, earlier.offset, 2),
            )
        self.put_variable("cache", "seen", cached)
        return cached
