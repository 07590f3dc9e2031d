"""The search for pointer sequences. A post is encoded once, and all its beams share that and the prefix.

Shapes: N posts, K beams, G positions of the search, C classes, J text tokens of a post, S spans or cache slots.
"""

from typing import Any

import jax
import jax.numpy as jnp

from vlp_jax.data.packing import Pack
from vlp_jax.decoding import cache as caches
from vlp_jax.decoding.cache import store_kernels_transposed
from vlp_jax.decoding.decoder import Decoded, Decoder, Prefixes, Shaping, Symbols
from vlp_jax.decoding.strategies import beam_search, choose_greedily, draw_sequences
from vlp_jax.nn.attention import CrossRows, Memory
from vlp_jax.nn.losses import mask_scores
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.recipes.mabsa.model import Mabsa
from vlp_jax.recipes.mabsa.tokens import (
    ANY_POLARITY,
    END_CLASS,
    FIRST_POINTER,
    FIRST_TAG,
    FREE,
    PREFIX,
    SHARED_POSITIONS,
)

_INITIAL_ROOM = 17  # positions, which hold five aspects. Each step reads the whole cache, so it begins with no more.
_SYMBOLS = Symbols(start=PREFIX[-1], end=END_CLASS, pad=END_CLASS)


def search(model: Mabsa, beams: int, constrained: bool, params: Params, pack: Pack) -> Decoded:
    """Decode a pack of `DecodingTask`: greedily with one beam, and otherwise by beam search."""
    decoder = _decoder(model, params, pack, beams, constrained)
    if beams == 1:
        return draw_sequences(decoder, choose_greedily, Shaping()).closed(_SYMBOLS)
    # The original counts the end in the length of a sequence that has nothing else, and not in that of any other.
    return beam_search(decoder, Shaping(), counted=lambda position: jnp.maximum(position, 2) + SHARED_POSITIONS)


def _decoder(model: Mabsa, params: Params, pack: Pack, lanes: int, constrained: bool) -> Decoder:
    """Encode the posts and read their prefixes, and return the decoder that goes on from there."""
    posts, template_NG = pack["posts"], pack["template"]
    count, length = template_NG.shape
    seen_N1K = posts["seen"][:, None]
    weights = store_kernels_transposed(params)
    fed_C = jnp.array(model.config.tokens.classes(model.config.task).fed)
    token_NC = jnp.concatenate([jnp.tile(fed_C, (count, 1)), pack["encoder"]["ids"][posts["text"]]], 1)
    length_N = 1 + (template_NG == END_CLASS).argmax(1)

    def prime(mabsa: Mabsa) -> tuple[jax.Array, jax.Array]:
        encoded, words_UD = mabsa.encode(pack, token_NC[:, PREFIX[:SHARED_POSITIONS]].ravel())
        earlier_NPP = jnp.tril(jnp.ones((count, SHARED_POSITIONS, SHARED_POSITIONS), bool))
        memory = Memory(encoded.states_TD, seen_N1K, CrossRows(posts["keys"]))
        mabsa.trunk.decoder(words_UD, jnp.tile(jnp.arange(SHARED_POSITIONS), count), earlier_NPP, memory)
        return mabsa.pointer_targets(encoded)

    primed: Any = model.apply(variables(params), method=prime, mutable=["cache", "memory"])
    (tags_CD, targets_TD), state = primed
    targets_NCD = jnp.concatenate([jnp.tile(tags_CD, (count, 1, 1)), targets_TD[posts["text"]]], 1)

    def states(mabsa: Mabsa, prefixes: Prefixes, slots: int) -> jax.Array:
        (words_UD,) = mabsa.trunk.look_up(jnp.take_along_axis(token_NC, prefixes.last_NK, 1).ravel())
        visible_NKS = jnp.pad(
            prefixes.visible(prefixes.length - 1), ((0, 0), (0, 0), (SHARED_POSITIONS, 0)), constant_values=1
        )
        position_U = jnp.full(len(words_UD), SHARED_POSITIONS + prefixes.length - 1)
        states_UD = mabsa.trunk.decoder(words_UD, position_U, visible_NKS[:, :, :slots], Memory(None, seen_N1K))
        return states_UD.reshape(count, lanes, -1)

    def step(cache: Any, prefixes: Prefixes) -> tuple[jax.Array, Any]:
        cache_at_step = caches.writing_at(cache, SHARED_POSITIONS + (prefixes.length - 1) * lanes)
        collections = variables(weights()) | {"cache": cache_at_step, "memory": state["memory"]}
        stepped: Any = model.apply(collections, prefixes, caches.slot_count(cache), method=states, mutable="cache")
        states_NKD, updated = stepped
        scores_NKC = jnp.einsum("nkd,ncd->nkc", states_NKD, targets_NCD, preferred_element_type=jnp.float32)
        tags_NKC, pointers_NKJ = jnp.split(scores_NKC, [FIRST_POINTER], 2)
        logits_NKC = model.class_logits(tags_NKC, pointers_NKJ, posts["pointable"][:, None])

        class_C = jnp.arange(logits_NKC.shape[2])
        template_N11 = template_NG[:, prefixes.length, None, None]
        free_NKC = _well_formed(model.config.task, prefixes, pack["word_starts"], length_N) if constrained else True
        fixed_N1C = jnp.where(template_N11 == ANY_POLARITY, _is_polarity(class_C), class_C == template_N11)
        return mask_scores(logits_NKC, jnp.where(template_N11 == FREE, free_NKC, fixed_N1C)), updated["cache"]

    room = _INITIAL_ROOM if length > 2 * _INITIAL_ROOM else length
    cache = caches.with_room(state["cache"], room * lanes)
    return Decoder(step, cache, posts["seen"][:, 0], lanes, length, _SYMBOLS, length_N, room)


def _well_formed(task: str, prefixes: Prefixes, word_start_NJ: jax.Array, length_N: jax.Array) -> jax.Array:
    """Return which classes may come next.

    A span points at words, runs forwards, overlaps no other, and begins only if it has room to end.
    """
    word_N1C = jnp.pad(word_start_NJ, ((0, 0), (FIRST_POINTER, 0)))[:, None]
    class_C = jnp.arange(word_N1C.shape[2])
    size = 2 if task == "mate" else 3  # classes of a span
    # Positions that are still to be written hold the end, so an unfinished span takes nothing.
    first_NKS1, last_NKS1 = prefixes.ids_NKG[:, :, 1:-1:size, None], prefixes.ids_NKG[:, :, 2::size, None]
    taken_NKC = ((first_NKS1 <= class_C) & (class_C <= last_NKS1)).any(2)
    may_start_NKC = (class_C == END_CLASS) | (
        word_N1C & ~taken_NKC & (prefixes.length + size < length_N)[:, None, None]
    )
    ahead_NKC = class_C >= prefixes.last_NK[:, :, None]
    may_end_NKC = word_N1C & ahead_NKC & ((taken_NKC & ahead_NKC).cumsum(2) == 0)
    place = (prefixes.length - 1) % size
    return jnp.where(place == 0, may_start_NKC, jnp.where(place == 1, may_end_NKC, _is_polarity(class_C)))


def _is_polarity(class_C: jax.Array) -> jax.Array:
    return (class_C >= FIRST_TAG) & (class_C < FIRST_POINTER)
