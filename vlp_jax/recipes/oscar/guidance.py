"""What steers a captioner's search beside the model: it avoids repeating itself, and favours the image's tags.

N counts images, K the lanes of each, G a caption's slots, and V the word pieces.
"""

import dataclasses

import jax
import jax.numpy as jnp

from vlp_jax.data.packing import Pack
from vlp_jax.decoding.decoder import Decoder, Prefixes
from vlp_jax.recipes.oscar.tasks import TAG

_REPEAT_PENALTY = 20.0  # It is finite, so that a search with nothing else to write still ends.


@dataclasses.dataclass(frozen=True)
class Guidance:
    """The changes to the scores in a search. The defaults change nothing."""

    no_repeat_ngram_size: int = 0
    tag_bonus: float = 0.0
    rescoring_weight: float = 0.0  # of the rescorer's cosine, which is added to a finished beam's score

    def steering(self, decoder: Decoder, pack: Pack) -> Decoder:
        """Return a decoder of the images in `pack` whose steps give the changed logits."""
        if not (self.no_repeat_ngram_size or self.tag_bonus):
            return decoder

        def step(cache: object, prefixes: Prefixes) -> tuple[jax.Array, object]:
            logits_NKV, cache = decoder.step(cache, prefixes)
            pieces = logits_NKV.shape[2]
            logits_NKV = logits_NKV.astype(jnp.float32)
            if self.tag_bonus:
                written_NKG = jnp.arange(decoder.length) < prefixes.length
                is_tag_N1V = _tag_pieces(pack, pieces).at[:, decoder.symbols.end].set(False)[:, None]
                logits_NKV += self.tag_bonus * (is_tag_N1V & ~_marked(prefixes.ids_NKG, written_NKG, pieces))
            if self.no_repeat_ngram_size:
                repeats_NKG = _follows_same_pieces(prefixes, self.no_repeat_ngram_size - 1)
                logits_NKV -= _REPEAT_PENALTY * _marked(prefixes.ids_NKG, repeats_NKG, pieces)
            return logits_NKV, cache

        return dataclasses.replace(decoder, step=step)


def _tag_pieces(pack: Pack, pieces: int) -> jax.Array:
    """Return [N, V]: whether a piece is in an image's tags."""
    stream = pack["joint"]
    is_tag_NV = jnp.zeros((1 + len(pack["real"]), pieces), bool)  # Row 0 takes the padding.
    return is_tag_NV.at[stream["segments"].ravel(), stream["ids"]].max(stream["parts"] == TAG)[1:]


def _follows_same_pieces(prefixes: Prefixes, count: int) -> jax.Array:
    """Return [N, K, G]: whether a written piece comes after the `count` pieces with which its sequence now ends."""
    ids_NKG = prefixes.ids_NKG
    position_G = jnp.arange(ids_NKG.shape[2])
    follows_NKG = jnp.broadcast_to((count <= position_G) & (position_G < prefixes.length), ids_NKG.shape)
    for back in range(1, count + 1):
        follows_NKG &= jnp.roll(ids_NKG, back, 2) == ids_NKG[:, :, prefixes.length - back, None]
    return follows_NKG


def _marked(ids_NKG: jax.Array, marks_NKG: jax.Array, pieces: int) -> jax.Array:
    """Return [N, K, V]: whether a piece stands at a marked position of its sequence."""
    image_N11, lane_1K1, _ = jnp.indices(ids_NKG.shape, sparse=True)
    nothing_NKV = jnp.zeros((*ids_NKG.shape[:2], pieces), bool)
    return nothing_NKV.at[image_N11, lane_1K1, ids_NKG].max(jnp.broadcast_to(marks_NKG, ids_NKG.shape))
