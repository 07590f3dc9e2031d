"""Beam search. A finished sequence scores its summed log-probability over its length to the power `length_penalty`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vlp_jax.decoding.decoder import Decoded, Decoder, Prefixes, Shaping
from vlp_jax.nn.extremes import top_k


class _State(NamedTuple):
    prefixes: Prefixes
    cache: Any
    sum_NK: jax.Array  # -inf in a lane that holds no beam
    finished: Decoded  # the best first
    done_N: jax.Array


def beam_search(
    decoder: Decoder,
    shaping: Shaping,
    length_penalty: float = 1.0,
    best: int = 1,
    counted: Callable[[Any], Any] = lambda position: position,
) -> Decoded:
    """The `best` sequences of each input, with a beam in each lane.

    `counted` gives the length of a sequence that ends at a position, and must not fall as that rises.
    """
    inputs, beams, last, symbols = len(decoder.real_N), decoder.lanes, decoder.length - 1, decoder.symbols
    longest_N = counted(last if decoder.length_N is None else decoder.length_N - 1)

    def settled(finished: Decoded, best_sum_N: jax.Array) -> jax.Array:
        return finished.score_NK[:, -1] >= best_sum_N / longest_N**length_penalty

    def advance(state: _State) -> _State:
        prefixes, position = state.prefixes, state.prefixes.length
        logits_NKV, cache = decoder.step(state.cache, prefixes)
        sums_NKV = state.sum_NK[:, :, None] + shaping.log_probs(logits_NKV, prefixes.ids_NKG, position)
        # Of C = 2K candidates, K go on even if every beam's best is to end.
        sum_NC, flat_NC = top_k(sums_NKV.reshape(inputs, -1), 2 * beams)
        parent_NC, id_NC = jnp.divmod(flat_NC, sums_NKV.shape[2])
        done_N = state.done_N | settled(state.finished, sum_NC[:, 0])

        goes_on_NC = ~symbols.ends(id_NC) & (position < last)
        offered_NC = ~goes_on_NC & (goes_on_NC.cumsum(1) < beams) & ~done_N[:, None]
        ended_NCG = jnp.take_along_axis(prefixes.ids_NKG, parent_NC[:, :, None], 1).at[:, :, position].set(symbols.end)
        score_NC = jnp.where(offered_NC, sum_NC / jnp.float32(counted(position)) ** length_penalty, -jnp.inf)

        sum_NK, kept_NK = jax.lax.top_k(jnp.where(goes_on_NC, sum_NC, -jnp.inf), beams)
        parent_NK, id_NK = (jnp.take_along_axis(x_NC, kept_NK, 1) for x_NC in (parent_NC, id_NC))
        finished = _merged(state.finished, Decoded(ended_NCG, score_NC))
        done_N |= settled(finished, sum_NK[:, 0])  # Sums only fall, so the next step would find the same.
        return _State(prefixes.reordered(parent_NK).extended(id_NK), cache, sum_NK, finished, done_N)

    nothing = Decoded(jnp.full((inputs, best, decoder.length), symbols.pad), jnp.full((inputs, best), -jnp.inf, "f4"))
    sum_NK = jnp.full((inputs, beams), -jnp.inf, "f4").at[:, 0].set(0)
    state = _State(decoder.begin(), decoder.cache, sum_NK, nothing, ~decoder.real_N)
    return decoder.loop(lambda state: ~state.done_N.all() & (state.prefixes.length <= last), advance, state).finished


def _merged(earlier: Decoded, offered: Decoded) -> Decoded:
    """In a tie, the earlier sequence stays."""
    ids_NPG, score_NP = (jnp.concatenate(pair, 1) for pair in zip(earlier, offered, strict=True))
    score_NK, kept_NK = jax.lax.top_k(score_NP, earlier.score_NK.shape[1])
    return Decoded(jnp.take_along_axis(ids_NPG, kept_NK[:, :, None], 1), score_NK)
