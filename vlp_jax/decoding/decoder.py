"""What a model offers the decoding strategies, what they return, and how they turn logits into probabilities."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from vlp_jax.decoding.cache import with_room
from vlp_jax.nn.losses import mask_scores

_LoopState = TypeVar("_LoopState", bound=tuple)


@dataclasses.dataclass(frozen=True)
class Symbols:
    """The ids that start, end and pad a sequence."""

    start: int
    end: int
    pad: int
    other_ends: tuple[int, ...] = ()

    def ends(self, ids: jax.Array) -> jax.Array:
        """Return which of the ids end a sequence."""
        return jnp.isin(ids, jnp.array([self.end, *self.other_ends]))


class Prefixes(NamedTuple):
    """The sequences so far.

    The cache has K slots for each position, one for each lane to write. A beam that continues another takes over that
    one's list of slots, so the cache itself is never reordered.
    """

    ids_NKG: jax.Array
    lanes_NKG: jax.Array  # at each position, the lane that writes its keys and values
    length: jax.Array  # which is also the position to predict

    @property
    def last_NK(self) -> jax.Array:
        return self.ids_NKG[:, :, self.length - 1]

    def extended(self, id_NK: jax.Array) -> "Prefixes":
        return Prefixes(self.ids_NKG.at[:, :, self.length].set(id_NK), self.lanes_NKG, self.length + 1)

    def reordered(self, parent_NK: jax.Array) -> "Prefixes":
        """Let each lane continue the sequence of its parent lane."""
        ids_NKG, lanes_NKG = (jnp.take_along_axis(x, parent_NK[:, :, None], 1) for x in (self.ids_NKG, self.lanes_NKG))
        written_G = jnp.arange(ids_NKG.shape[2]) < self.length
        return Prefixes(ids_NKG, jnp.where(written_G, lanes_NKG, self.lanes_NKG), self.length)

    def visible(self, position: jax.Array) -> jax.Array:
        """Return the [N, K, G·K] mask of the cache's slots that each lane sees from `position`."""
        inputs, lanes, positions = self.ids_NKG.shape
        on_path_NKGK = self.lanes_NKG[..., None] == jnp.arange(lanes)
        return (on_path_NKGK & (jnp.arange(positions) <= position)[:, None]).reshape(inputs, lanes, -1)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model that has read its inputs. `step` gives the next position's logits, [N, K, V], and the next cache."""

    step: Callable[[Any, Prefixes], tuple[jax.Array, Any]]
    cache: Any
    real_N: jax.Array  # which inputs are no padding. Decoding does not wait for the others.
    lanes: int
    length: int  # G, with the start and end symbols
    symbols: Symbols
    length_N: jax.Array | None = None  # if `step` ends some inputs' sequences before G
    room: int | None = None  # if `cache` holds only so many positions, and is to grow once a sequence needs more

    def begin(self) -> Prefixes:
        """Return the sequences that hold only the start symbol."""
        ids_NKG = jnp.full((len(self.real_N), self.lanes, self.length), self.symbols.pad)
        lanes_NKG = jnp.broadcast_to(jnp.arange(self.lanes)[:, None], ids_NKG.shape)
        return Prefixes(ids_NKG.at[:, :, 0].set(self.symbols.start), lanes_NKG, jnp.int32(1))

    def loop(
        self, goes_on: Callable[[_LoopState], jax.Array], advance: Callable[[_LoopState], _LoopState], state: _LoopState
    ) -> _LoopState:
        """Run a while loop, and grow the cache if it fills up. `state` begins with the prefixes and holds the cache."""
        # Inside `shard_map`, a loop's state must have the type of a value that differs between devices from the start.
        state = jax.tree.map(lambda leaf: jnp.where(self.real_N[0], leaf, leaf), state)
        if self.room and self.room < self.length:
            state = jax.lax.while_loop(lambda state: goes_on(state) & (state[0].length <= self.room), advance, state)
            state = with_room(state, (self.length - self.room) * self.lanes)
        return jax.lax.while_loop(goes_on, advance, state)


class Decoded(NamedTuple):
    """Finished sequences and their scores."""

    ids_NKG: jax.Array  # the start symbol, the tokens, an end symbol, and padding
    score_NK: jax.Array  # a log-probability per token; -inf where a search found too few sequences


@dataclasses.dataclass(frozen=True)
class Shaping:
    """Changes to a model's logits before a token is chosen. They apply in this order, and the defaults do nothing."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def log_probs(
        self, logits_V: jax.Array, ids_G: jax.Array, length: jax.Array, spared: jax.Array | None = None
    ) -> jax.Array:
        """Return the log-probabilities of the token that follows the first `length` of `ids_G`.

        Leading axes broadcast. Top-k and top-p never remove the id `spared`.
        """
        # Fused with the softmax, the product that makes the logits is three to five times slower on a CPU.
        logits_V = jax.lax.optimization_barrier(logits_V.astype(jnp.float32))
        if self.repetition_penalty != 1:
            seen_G = jnp.where(jnp.arange(ids_G.shape[-1]) < length, ids_G, ids_G[..., :1])
            logits_G = jnp.take_along_axis(logits_V, seen_G, -1)
            logits_G = jnp.where(logits_G < 0, logits_G * self.repetition_penalty, logits_G / self.repetition_penalty)
            logits_V = jnp.put_along_axis(logits_V, seen_G, logits_G, -1, inplace=False)
        logits_V = logits_V / self.temperature
        if self.top_k or self.top_p < 1:
            allowed_V = self.allowed_tokens(jax.lax.stop_gradient(logits_V))
            if spared is not None:
                allowed_V |= jnp.arange(logits_V.shape[-1]) == spared[..., None]
            logits_V = mask_scores(logits_V, allowed_V)
        return jax.nn.log_softmax(logits_V)

    def allowed_tokens(self, logits_V: jax.Array) -> jax.Array:
        """Mark those of the k likeliest tokens that have at most `top_p` of those k's mass above them."""
        size = logits_V.shape[-1]
        best_K = top_k(logits_V, min(size, self.top_k or size))[0]
        probs_K = jax.nn.softmax(best_K)
        within_K = (self.top_p == 1) | (probs_K.cumsum(-1) - probs_K <= self.top_p)
        return logits_V >= jnp.min(best_K, -1, keepdims=True, where=within_K, initial=jnp.inf)


def top_k(scores_V: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Return `lax.top_k`, behind barriers.

    If XLA merges a slice of the results into the operation, it sorts all scores, which is 70 times slower on a CPU.
    """
    # One barrier around both would make JAX 0.10's compiler abort.
    values_K, indices_K = map(jax.lax.optimization_barrier, jax.lax.top_k(scores_V, k))
    return values_K, indices_K
