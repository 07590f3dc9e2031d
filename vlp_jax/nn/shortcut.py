"""A linear way from a model's inputs to its score, beside the deep one.

A new model on strong features would otherwise have to learn again what they know. The shortcut is fitted in closed
form before the first step, the deep part starts at zero, and training goes on from there.

A stream has T slots and N examples, K counts prototypes, and P is a vector's width.
"""

import dataclasses
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp

from vlp_jax.nn.layers import unit_length
from vlp_jax.nn.products import score_dense

SUMMARY_LENGTH = 20.0  # of each part of a summary, so that its elements are about 1
_PAIR_SCALE = 25.0  # It turns the cosine of a cross-encoder's shortcut into a logit.
_HUBNESS_WEIGHT = 0.75
_USUAL_HUBNESS = 7.0  # of a pair. It stands in where none is measured, so that a logit of 0 means much the same.

Stream = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class ShortcutConfig:
    """The sizes of a shortcut, and the space that it was fitted to."""

    width: int
    pieces: tuple[int, ...]  # The ids of the common word pieces, each of which has a vector of its own.
    teacher: str = ""  # The identity of the dual encoder whose centred vectors it imitates, if it does.
    pools_regions: bool = False  # An image's summary is the mean of its regions, and not a grid's first one.
    prototypes: int = 0  # How many typical captions and images a ranker measures hubness with.


class Shortcut(nn.Module):
    """Two affine maps into one space: of a caption's summary, and of an image's."""

    config: ShortcutConfig

    def setup(self) -> None:
        self.text = score_dense(self.config.width, 0.02, jnp.float32)
        self.regions = score_dense(self.config.width, 0.02, jnp.float32)
        if self.config.prototypes:
            shape = (self.config.prototypes, self.config.width)
            self.typical_text_KP = self.param("text_prototypes", nn.initializers.normal(1), shape)
            self.typical_image_KP = self.param("regions_prototypes", nn.initializers.normal(1), shape)

    def __call__(self, side: str, summary_ND: jax.Array) -> jax.Array:
        """Return the vectors of the summaries of one `side`, "text" or "regions". Their length is not 1."""
        return self.text(summary_ND) if side == "text" else self.regions(summary_ND)

    def summaries(self, side: str, stream: Stream, words_VD: jax.Array, states_TD: jax.Array | None) -> jax.Array:
        """Return what the shortcut reads of each example.

        Of an image, that is a grid's region of the whole picture, or else the mean of its regions.
        Of a caption, it is which common pieces it has, its mean word vector, and the mean of any `states_TD`.
        """
        if side == "regions":
            return image_summaries(stream, pooled=self.config.pools_regions)
        is_caption_T = caption_slots(stream)
        is_piece_TW = stream["ids"][:, None] == jnp.array(self.config.pieces, jnp.int32)
        by_slot = [is_piece_TW, words_VD[stream["ids"]], *([] if states_TD is None else [states_TD])]
        count_NW, *sums = (example_sums(x_TD, is_caption_T, stream["first"]) for x_TD in by_slot)
        return SUMMARY_LENGTH * jnp.concatenate([unit_length(part) for part in (count_NW.clip(max=1), *sums)], axis=1)

    def pair_logits(self, stream: Stream, words_VD: jax.Array) -> jax.Array:
        """Return what the shortcut adds to the score of each pair of a cross-encoder's stream.

        That is their scaled cosine, less the hubness of both. A hub is a caption or an image that is near to many of
        the other kind, and so would often displace the right answer. A cosine alone cannot allow for that.
        """
        summaries = {side: self.summaries(side, stream, words_VD, None) for side in ("text", "regions")}
        text_NP, image_NP = (unit_length(self(side, summary_ND)) for side, summary_ND in summaries.items())
        logit_N = _PAIR_SCALE * jnp.sum(text_NP * image_NP, axis=1)
        is_training = self.has_rng("dropout")
        if is_training or not self.config.prototypes:  # A training pair has shaped the prototypes, and seems a hub.
            return logit_N - _HUBNESS_WEIGHT * _USUAL_HUBNESS
        hubness_N = _hubness(text_NP, self.typical_image_KP) + _hubness(image_NP, self.typical_text_KP)
        return logit_N - _HUBNESS_WEIGHT * hubness_N

    def probe(self, dense_width: int, feature_width: int) -> jax.Array:
        """Run both maps. `dense_width` is that of a caption's summary without its common pieces."""
        text_1D = jnp.ones((1, len(self.config.pieces) + dense_width))
        return self.text(text_1D) + self.regions(jnp.ones((1, feature_width)))


class WithPairShortcut(nn.Module):
    """The base of a cross-encoder with a `trunk` that may have a `shortcut`, which reads captions and images apart.

    A caption's summary has no states, because here they depend on the image.
    """

    def summaries(self, pack: Mapping[str, Stream], side: str) -> jax.Array:
        """Return the shortcut's inputs for the examples of the stream "text" or "regions"."""
        return self.shortcut.summaries(side, pack[side], self.trunk.embeddings.words, None)

    def shortcut_logits(self, stream: Stream) -> jax.Array:
        """Return what the shortcut adds to the score of each pair of the stream "joint"."""
        return self.shortcut.pair_logits(stream, self.trunk.embeddings.words)

    def vectors(self, pack: Mapping[str, Stream], side: str) -> jax.Array:
        """Return the shortcut's unit vectors for those examples."""
        return unit_length(self.shortcut(side, self.summaries(pack, side)))


def caption_slots(stream: Stream) -> jax.Array:
    """Return which slots hold a caption's pieces, [CLS] and [SEP] included."""
    is_caption_T = stream["segments"].ravel() > 0
    if "is_region" in stream:
        is_caption_T &= ~stream["is_region"]
    if "parts" in stream:  # Oscar's tags are another part of the text.
        is_caption_T &= stream["parts"] == 0
    return is_caption_T


def image_summaries(stream: Stream, *, pooled: bool) -> jax.Array:
    """Return each example's first region, or with `pooled` the mean of its regions, at the length of a summary."""
    counted_T = stream["is_region"]
    if not pooled:
        counted_T = counted_T & ~jnp.roll(counted_T, 1)
    return SUMMARY_LENGTH * unit_length(example_sums(stream["features"], counted_T, stream["first"]))


def _hubness(vector_NP: jax.Array, prototype_KP: jax.Array) -> jax.Array:
    """Return a soft maximum of each unit vector's logits with the prototypes: the logarithm of their mean odds."""
    logit_NK = _PAIR_SCALE * vector_NP @ unit_length(prototype_KP).T
    return jax.nn.logsumexp(logit_NK, axis=1, b=1 / len(prototype_KP))


def example_sums(x_TD: jax.Array, counted_T: jax.Array, first_N: jax.Array) -> jax.Array:
    """Return the sum of each example's counted slots. An example reaches from its first slot to the next one's."""
    counted_TD = jnp.where(counted_T[:, None], x_TD.astype(jnp.float32), 0)
    if len(first_N) == 1:  # An export has one example, whose length is left open.
        return counted_TD.sum(0, keepdims=True)
    slots = len(x_TD)
    own_first_T = jax.lax.cummax(jnp.zeros(slots, jnp.int32).at[first_N].set(first_N))
    return jax.ops.segment_sum(counted_TD, own_first_T, slots)[first_N]
