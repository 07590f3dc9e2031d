"""Multi-head attention, for every model."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.dropout import Dropout

_MASKED = -1e30  # Finite, so that a query which may see nothing still gives a finite result.


def same_segment(segments_BL: jax.Array) -> jax.Array:
    """The [B, L, L] mask that keeps attention inside each example of a packed row."""
    return segments_BL[:, :, None] == segments_BL[:, None, :]


class Cached(NamedTuple):
    key_BHKE: jax.Array
    value_BHKE: jax.Array
    offset: jax.Array  # along K, where the next call writes


class Attention(nn.Module):
    """Inputs are flat token axes that hold B rows end to end; only the scores see the rows.

    If the collection "cache" is mutable, a first call leaves its keys and values there. A later call writes its own
    among those that it finds, and its mask covers them all.
    """

    heads: int
    dropout: float = 0.0
    init_std: float = 0.02
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self,
        query_TD: jax.Array,
        key_SD: jax.Array,
        value_SD: jax.Array,
        visible_BQK: jax.Array,
        read_M: jax.Array | None = None,
    ) -> jax.Array:
        """T = B·Q and S = B·K; the mask may have 1 for Q. With `read_M`, returns those positions only."""
        rows, width = len(visible_BQK), query_TD.shape[-1]

        def dense(name: str) -> nn.Dense:
            return nn.Dense(width, dtype=self.dtype, kernel_init=nn.initializers.normal(self.init_std), name=name)

        def by_head(x_TD: jax.Array) -> jax.Array:
            return x_TD.reshape(rows, -1, self.heads, width // self.heads).swapaxes(1, 2)

        query_BHQE = by_head(dense("query")(query_TD)) * (width // self.heads) ** -0.5
        key_BHKE, value_BHKE = by_head(dense("key")(key_SD)), by_head(dense("value")(value_SD))
        if self.is_mutable_collection("cache") and not self.is_initializing():
            key_BHKE, value_BHKE, _ = self._cached(key_BHKE, value_BHKE)
        scores_BHQK = jnp.einsum("bhqe,bhke->bhqk", query_BHQE, key_BHKE, preferred_element_type=jnp.float32)
        weights_BHQK = jax.nn.softmax(jnp.where(visible_BQK[:, None], scores_BHQK, _MASKED)).astype(self.dtype)
        mixed_BHQE = jnp.einsum("bhqk,bhke->bhqe", Dropout(self.dropout)(weights_BHQK), value_BHKE)
        mixed_TD = mixed_BHQE.swapaxes(1, 2).reshape(-1, width)
        return dense("output")(mixed_TD if read_M is None else mixed_TD[read_M])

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
