"""The ways to get sequences from a `Decoder`.

In greedy decoding and sampling every lane goes its own way. In beam search the lanes of an input compete.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vlp_jax.decoding.decoder import Decoded, Decoder, Prefixes, Shaping, Symbols, top_k

TokenChooser = Callable[[jax.Array, jax.Array], jax.Array]  # from log-probabilities [N, K, V] and the position, to ids


class Drawn(NamedTuple):
    """Sequences that were chosen token by token."""

    ids_NKG: jax.Array  # as chosen, so without an end symbol if the length ran out
    log_prob_NK: jax.Array  # summed over the chosen tokens
    count_NK: jax.Array  # of those tokens

    def closed(self, symbols: Symbols) -> Decoded:
        """End every sequence, and score it per token.

        One that was cut off has its last token replaced, and keeps that token's log-probability.
        """
        ended_NK = symbols.ends(self.ids_NKG[:, :, 1:]).any(2)
        ids_NKG = self.ids_NKG.at[:, :, -1].set(jnp.where(ended_NK, self.ids_NKG[:, :, -1], symbols.end))
        return Decoded(ids_NKG, self.log_prob_NK / jnp.maximum(1, self.count_NK))


class _Drawing(NamedTuple):
    prefixes: Prefixes
    cache: Any
    open_NK: jax.Array  # which sequences have not ended
    log_prob_NK: jax.Array
    count_NK: jax.Array


def draw_sequences(decoder: Decoder, choose: TokenChooser, shaping: Shaping) -> Drawn:
    """Grow a sequence in each lane by the tokens that `choose` picks, until all have ended or the length runs out."""

    def goes_on(state: _Drawing) -> jax.Array:
        return state.open_NK.any() & (state.prefixes.length < decoder.length)

    def advance(state: _Drawing) -> _Drawing:
        prefixes, cache, open_NK, log_prob_NK, count_NK = state
        logits_NKV, cache = decoder.step(cache, prefixes)
        log_probs_NKV = shaping.log_probs(logits_NKV, prefixes.ids_NKG, prefixes.length)
        id_NK = jnp.where(open_NK, choose(log_probs_NKV, prefixes.length), decoder.symbols.pad)
        log_prob_NK += jnp.where(open_NK, _at(log_probs_NKV, id_NK), 0)
        prefixes = prefixes.extended(id_NK)
        return _Drawing(prefixes, cache, open_NK & ~decoder.symbols.ends(id_NK), log_prob_NK, count_NK + open_NK)

    open_NK = decoder.real_N[:, None].repeat(decoder.lanes, 1)
    shape = open_NK.shape
    start = _Drawing(decoder.begin(), decoder.cache, open_NK, jnp.zeros(shape), jnp.zeros(shape, jnp.int32))
    end = decoder.loop(goes_on, advance, start)
    return Drawn(end.prefixes.ids_NKG, end.log_prob_NK, end.count_NK)


def choose_greedily(log_probs_NKV: jax.Array, position: jax.Array) -> jax.Array:
    return log_probs_NKV.argmax(-1)


def choose_at_random(key_N: jax.Array) -> TokenChooser:
    """Return a chooser that samples, from a random key for each input.

    It inverts the distribution function, which takes one random number where the Gumbel trick takes V.
    """

    def choose(log_probs_NKV: jax.Array, position: jax.Array) -> jax.Array:
        def quantiles(key: jax.Array) -> jax.Array:
            return jax.random.uniform(jax.random.fold_in(key, position), (log_probs_NKV.shape[1], 1))

        probs_NKV = jnp.exp(log_probs_NKV)
        mass_NKV = jnp.where(probs_NKV > 0, probs_NKV.cumsum(-1), -1)
        return jnp.argmax(mass_NKV >= jax.vmap(quantiles)(key_N) * mass_NKV.max(-1, keepdims=True), -1)

    return choose


def score_sequences(logits_NKTV: jax.Array, ids_NKG: jax.Array, shaping: Shaping, symbols: Symbols) -> Drawn:
    """Return what `draw_sequences` gives if it chooses `ids_NKG`, from the logits of all T = G - 1 positions."""
    chosen_NKT = ids_NKG[:, :, 1:]
    length_T1 = jnp.arange(1, ids_NKG.shape[2])[:, None]
    ends_NKT = symbols.ends(chosen_NKT)
    open_NKT = ends_NKT.cumsum(2) == ends_NKT  # up to the first end, and with it
    # Under other dropout, a token that was drawn can fall outside the top k or p.
    log_probs_NKTV = shaping.log_probs(logits_NKTV, ids_NKG[:, :, None], length_T1, spared=chosen_NKT)
    return Drawn(ids_NKG, _at(log_probs_NKTV, chosen_NKT).sum(2, where=open_NKT), open_NKT.sum(2))


def _at(values_V: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values_V, ids[..., None], -1)[..., 0]


class _Beams(NamedTuple):
    prefixes: Prefixes
    cache: Any
    sum_NK: jax.Array  # of log-probabilities; -inf in a lane that holds no beam
    finished: Decoded  # the best first
    done_N: jax.Array


def beam_search(
    decoder: Decoder,
    shaping: Shaping,
    length_penalty: float = 1.0,
    best: int = 1,
    counted: Callable[[Any], Any] = lambda position: position,
) -> Decoded:
    """Return the `best` sequences of each input, with a beam in each lane.

    A finished sequence scores its summed log-probability over its length to the power `length_penalty`. `counted`
    gives the length of a sequence that ends at a position, and must not fall as that rises.
    """
    inputs = len(decoder.real_N)
    beams = decoder.lanes
    symbols = decoder.symbols
    last = decoder.length - 1
    longest_N = counted(last if decoder.length_N is None else decoder.length_N - 1)

    def is_settled(finished: Decoded, best_sum_N: jax.Array) -> jax.Array:
        """Return whether even the best beam, at the greatest length, could displace no finished sequence."""
        return finished.score_NK[:, -1] >= best_sum_N / longest_N**length_penalty

    def goes_on(state: _Beams) -> jax.Array:
        return ~state.done_N.all() & (state.prefixes.length <= last)

    def advance(state: _Beams) -> _Beams:
        prefixes = state.prefixes
        position = prefixes.length
        logits_NKV, cache = decoder.step(state.cache, prefixes)
        sums_NKV = state.sum_NK[:, :, None] + shaping.log_probs(logits_NKV, prefixes.ids_NKG, position)
        # There are C = 2K candidates, so that K go on even if every beam's best is to end.
        sum_NC, flat_NC = top_k(sums_NKV.reshape(inputs, -1), 2 * beams)
        parent_NC, id_NC = jnp.divmod(flat_NC, sums_NKV.shape[2])
        done_N = state.done_N | is_settled(state.finished, sum_NC[:, 0])

        # A candidate that ends counts as finished if it ranks above the last one that goes on.
        goes_on_NC = ~symbols.ends(id_NC) & (position < last)
        finishes_NC = ~goes_on_NC & (goes_on_NC.cumsum(1) < beams) & ~done_N[:, None]
        ended_NCG = jnp.take_along_axis(prefixes.ids_NKG, parent_NC[:, :, None], 1).at[:, :, position].set(symbols.end)
        score_NC = jnp.where(finishes_NC, sum_NC / jnp.float32(counted(position)) ** length_penalty, -jnp.inf)

        sum_NK, survivor_NK = jax.lax.top_k(jnp.where(goes_on_NC, sum_NC, -jnp.inf), beams)
        parent_NK = jnp.take_along_axis(parent_NC, survivor_NK, 1)
        id_NK = jnp.take_along_axis(id_NC, survivor_NK, 1)
        finished = _keep_best(state.finished, Decoded(ended_NCG, score_NC))
        done_N |= is_settled(finished, sum_NK[:, 0])  # Sums only fall, so the next step would find the same.
        return _Beams(prefixes.reordered(parent_NK).extended(id_NK), cache, sum_NK, finished, done_N)

    nothing = Decoded(jnp.full((inputs, best, decoder.length), symbols.pad), jnp.full((inputs, best), -jnp.inf, "f4"))
    sum_NK = jnp.full((inputs, beams), -jnp.inf, "f4").at[:, 0].set(0)
    start = _Beams(decoder.begin(), decoder.cache, sum_NK, nothing, ~decoder.real_N)
    return decoder.loop(goes_on, advance, start).finished


def _keep_best(earlier: Decoded, new: Decoded) -> Decoded:
    """Return the best of both, as many as `earlier` has. In a tie, the earlier sequence stays."""
    ids_NPG = jnp.concatenate([earlier.ids_NKG, new.ids_NKG], 1)
    score_NP = jnp.concatenate([earlier.score_NK, new.score_NK], 1)
    score_NK, best_NK = jax.lax.top_k(score_NP, earlier.score_NK.shape[1])
    return Decoded(jnp.take_along_axis(ids_NPG, best_NK[:, :, None], 1), score_NK)
