"""Greedy decoding and sampling, in which every lane goes its own way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vlp_jax.decoding.decoder import Decoded, Decoder, Prefixes, Shaping, Symbols

Choice = Callable[[jax.Array, jax.Array], jax.Array]  # from log-probabilities [N, K, V] and the position, to ids


class Drawn(NamedTuple):
    ids_NKG: jax.Array  # as chosen, so without an end symbol if the length ran out
    log_prob_NK: jax.Array  # summed over the chosen tokens
    count_NK: jax.Array  # of those tokens

    def closed(self, symbols: Symbols) -> Decoded:
        """A sequence that was cut off has its last token replaced, and keeps that token's log-probability."""
        ended_NK = symbols.ends(self.ids_NKG[:, :, 1:]).any(2)
        ids_NKG = self.ids_NKG.at[:, :, -1].set(jnp.where(ended_NK, self.ids_NKG[:, :, -1], symbols.end))
        return Decoded(ids_NKG, self.log_prob_NK / jnp.maximum(1, self.count_NK))


def likeliest(log_probs_NKV: jax.Array, position: jax.Array) -> jax.Array:
    return log_probs_NKV.argmax(-1)


def at_random(key_N: jax.Array) -> Choice:
    """Inverts the distribution function, which takes one random number where the Gumbel trick takes V."""

    def choose(log_probs_NKV: jax.Array, position: jax.Array) -> jax.Array:
        def shares(key: jax.Array) -> jax.Array:
            return jax.random.uniform(jax.random.fold_in(key, position), (log_probs_NKV.shape[1], 1))

        probs_NKV = jnp.exp(log_probs_NKV)
        mass_NKV = jnp.where(probs_NKV > 0, probs_NKV.cumsum(-1), -1)
        return jnp.argmax(mass_NKV >= jax.vmap(shares)(key_N) * mass_NKV.max(-1, keepdims=True), -1)

    return choose


def draw(decoder: Decoder, choose: Choice, shaping: Shaping) -> Drawn:
    def going(state: tuple) -> jax.Array:
        prefixes, _, open_NK, *_ = state
        return open_NK.any() & (prefixes.length < decoder.length)

    def advance(state: tuple[Prefixes, Any, jax.Array, jax.Array, jax.Array]) -> tuple:
        prefixes, cache, open_NK, log_prob_NK, count_NK = state
        logits_NKV, cache = decoder.step(cache, prefixes)
        log_probs_NKV = shaping.log_probs(logits_NKV, prefixes.ids_NKG, prefixes.length)
        id_NK = jnp.where(open_NK, choose(log_probs_NKV, prefixes.length), decoder.symbols.pad)
        log_prob_NK += jnp.where(open_NK, _at(log_probs_NKV, id_NK), 0)
        return prefixes.extended(id_NK), cache, open_NK & ~decoder.symbols.ends(id_NK), log_prob_NK, count_NK + open_NK

    open_NK = decoder.real_N[:, None].repeat(decoder.lanes, 1)
    state = (decoder.begin(), decoder.cache, open_NK, jnp.zeros(open_NK.shape), jnp.zeros(open_NK.shape, jnp.int32))
    prefixes, _, _, log_prob_NK, count_NK = decoder.loop(going, advance, state)
    return Drawn(prefixes.ids_NKG, log_prob_NK, count_NK)


def rescored(logits_NKTV: jax.Array, ids_NKG: jax.Array, shaping: Shaping, symbols: Symbols) -> Drawn:
    """What `draw` gives if it chooses `ids_NKG`, from the logits of all T = G - 1 positions at once."""
    chosen_NKT, length_T1 = ids_NKG[:, :, 1:], jnp.arange(1, ids_NKG.shape[2])[:, None]
    ends_NKT = symbols.ends(chosen_NKT)
    open_NKT = ends_NKT.cumsum(2) == ends_NKT
    # Under other dropout, a token that was drawn can fall outside the top k or p.
    log_probs_NKTV = shaping.log_probs(logits_NKTV, ids_NKG[:, :, None], length_T1, spared=chosen_NKT)
    return Drawn(ids_NKG, _at(log_probs_NKTV, chosen_NKT).sum(2, where=open_NKT), open_NKT.sum(2))


def _at(values_V: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values_V, ids[..., None], -1)[..., 0]
