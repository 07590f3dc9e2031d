"""Captions from a pack of `ContextView`.

Tags and regions never see the caption, so they are encoded once. An image's row of the cache has their C slots, and
after them the caption slots of all its lanes.
"""

import dataclasses
import unicodedata
from typing import Any

import jax
import jax.numpy as jnp

from vlp_jax.data.layout import Pack
from vlp_jax.data.tokenizers.spacing import close_up_chinese
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.decoding import cache as caches
from vlp_jax.decoding.beam import beam_search
from vlp_jax.decoding.cache import by_output
from vlp_jax.decoding.decoder import Decoded, Decoder, Prefixes, Shaping, Symbols
from vlp_jax.decoding.sampling import at_random, draw, likeliest
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.recipes.oscar.model import Oscar
from vlp_jax.recipes.oscar.settings import CaptionDecodingSettings

_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " do not", " 's", " 've", " 're")


@dataclasses.dataclass(frozen=True)
class Generator:
    """Methods that take a `key` run with dropout if it is given."""

    model: Oscar
    tokenizer: WordPiece
    length: int  # G

    @property
    def symbols(self) -> Symbols:
        start, end, pad = (self.tokenizer.ids[name] for name in ("[CLS]", "[SEP]", "[PAD]"))
        return Symbols(start, end, pad, (pad,) if self.model.config.head == "2020" else ())

    def search(self, settings: CaptionDecodingSettings, params: Params, pack: Pack) -> Decoded:
        decoder, shaping = self.decoder(params, pack, settings.num_beams), Shaping(settings.repetition_penalty)
        if settings.num_beams == 1:
            return draw(decoder, likeliest, shaping).closed(self.symbols)
        return beam_search(decoder, shaping, settings.length_penalty, settings.num_keep_best)

    def sample(self, shaping: Shaping, count: int, params: Params, pack: Pack) -> Decoded:
        """`pack["seeds"]` has the data of a random key for each image."""
        key_N = jax.random.wrap_key_data(pack["seeds"], impl="threefry2x32")
        return draw(self.decoder(params, pack, count), at_random(key_N), shaping).closed(self.symbols)

    def decoder(self, params: Params, pack: Pack, lanes: int, key: jax.Array | None = None) -> Decoder:
        cache, context_NC = self._context(params, pack, self.length * lanes, key)
        slots, weights = context_NC.shape[1], by_output(params)

        def step(cache: Any, prefixes: Prefixes) -> tuple[jax.Array, Any]:
            """Encodes each lane's last token, and a [MASK] at the next position, whose slot the next step reuses."""
            position = prefixes.length
            cache = caches.writing_at(cache, slots + (position - 1) * lanes)
            position_Q = jnp.repeat(jnp.stack([position - 1, position]), lanes)
            history_NQS = jnp.concatenate([prefixes.visible(position - 1), prefixes.visible(position)], 1)
            return self._logits(
                weights(), cache, prefixes.last_NK, position_Q, context_NC, history_NQS, _folded(key, position)
            )

        return Decoder(step, cache, pack["real"], lanes, self.length, self.symbols)

    def all_logits(self, params: Params, pack: Pack, ids_NKG: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """[N, K, G - 1, V]: what the decoder's steps give along these sequences, in one pass."""
        (images, lanes, _), steps = ids_NKG.shape, self.length - 1
        cache, context_NC = self._context(params, pack, 2 * lanes * steps, key)
        is_mask_Q, lane_Q, position_Q = jnp.indices((2, lanes, steps)).reshape(3, -1)
        position_Q += is_mask_Q
        earlier_QQ = (lane_Q[:, None] == lane_Q) & (position_Q[:, None] > position_Q) & (is_mask_Q == 0)
        history_NQQ = jnp.tile(earlier_QQ | jnp.eye(len(lane_Q), dtype=bool), (images, 1, 1))
        words_NW = ids_NKG[:, :, :-1].reshape(images, -1)
        logits_NWV, _ = self._logits(params, cache, words_NW, position_Q, context_NC, history_NQQ, _folded(key, 1))
        return logits_NWV.reshape(images, lanes, steps, -1)

    def text(self, ids: Any) -> str:
        """Join a caption's pieces with the spacing that the model has learnt, or else as the original does."""
        vocab, specials = self.tokenizer.vocab, self.tokenizer.special_ids
        written = [number for number in ids if number < len(vocab) and number not in specials]
        if self.tokenizer.spacing is not None:
            return self.tokenizer.decode(written)
        text = " ".join(vocab[number] for number in written).replace(" ##", "").strip()
        for apart in _JOINED:
            text = text.replace(apart, " don't" if apart == " do not" else apart.strip())
        return unicodedata.normalize("NFC", close_up_chinese(text))

    def _context(self, params: Params, pack: Pack, room: int, key: jax.Array | None) -> tuple[Any, jax.Array]:
        """The cache, and which of an image's C slots are real."""
        stream = pack["joint"]
        _, state = self._apply(variables(params), "caption_states", _folded(key, 0), stream, None)
        real_NC = jnp.concatenate([pack["has_tokens"][:, 1:], pack["has_regions"]], 1)
        slot_NC = stream["first"][:, None] + real_NC.cumsum(1)
        return caches.by_input(state["cache"], slot_NC, room), real_NC

    def _logits(
        self,
        params: Params,
        cache: Any,
        words_NW: jax.Array,
        position_Q: jax.Array,
        context_NC: jax.Array,
        history_NQS: jax.Array,
        key: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """An image's Q queries are W words and then W [MASK]s, at which the head reads."""
        images, words = words_NW.shape
        ids_NQ = jnp.concatenate([words_NW, jnp.full_like(words_NW, self.tokenizer.ids["[MASK]"])], 1)
        visible_NQS = jnp.concatenate([context_NC[:, None].repeat(2 * words, 1), history_NQS], 2)
        read_M = jnp.arange(ids_NQ.size).reshape(ids_NQ.shape)[:, words:].ravel()
        inputs = (ids_NQ.ravel(), jnp.tile(position_Q, images), visible_NQS, read_M)
        logits_MV, state = self._apply(variables(params) | {"cache": cache}, "cached_logits", key, *inputs)
        return logits_MV.reshape(images, words, -1), state["cache"]

    def _apply(self, given: dict[str, Any], method: str, key: jax.Array | None, *inputs: Any) -> Any:
        rngs = {} if key is None else {"dropout": key}
        return self.model.apply(given, *inputs, method=method, rngs=rngs, mutable="cache")


def _folded(key: jax.Array | None, number: jax.Array | int) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, number)
