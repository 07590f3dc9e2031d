"""What the encoder and the decoder read of one post under each objective. Random choices come as arguments."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vlp_jax.data.posts.post import POLARITIES, Post, Span
from vlp_jax.data.regions import Regions
from vlp_jax.data.tokenizers.byte_pairs import END, START
from vlp_jax.recipes.mabsa.inputs import Text
from vlp_jax.recipes.mabsa.model import MabsaConfig
from vlp_jax.recipes.mabsa.tokens import CLOSE, FIRST_POINTER, FIRST_TAG, PREFIX, Tokens

_SEPARATOR = FIRST_TAG  # the one tag of pre-training


@dataclasses.dataclass(frozen=True)
class EncoderInput:
    """The encoder's side. A post without an image has no slot for one."""

    ids: np.ndarray
    positions: np.ndarray
    features_RF: np.ndarray | None

    @property
    def region_count(self) -> int:
        return 0 if self.features_RF is None else len(self.features_RF)

    @property
    def text_slot(self) -> int:
        return image_slots(self.region_count)


@dataclasses.dataclass(frozen=True)
class Target:
    """The decoder's side."""

    ids: np.ndarray
    scored: np.ndarray  # positions
    labels: np.ndarray  # of each: a class, or a row of probabilities


def image_slots(regions: Any) -> Any:
    """Of a count, or of an array of them."""
    return (regions > 0) * (regions + 2)


def reading(
    config: MabsaConfig, pieces: np.ndarray, regions: Regions | None, hidden: Sequence[int] = ()
) -> EncoderInput:
    """Fewer regions leave a gap in the positions, so that the text has those it was trained with."""
    count = len(regions or ())
    before, positions = _frame(config.tokens, config.text_start, count, len(pieces))
    ids, features_RF = _joined(before, pieces, [END]), regions.features_RD if regions else None
    if len(hidden) and features_RF is not None:
        features_RF, hidden_H = features_RF.copy(), np.array(hidden)
        features_RF[hidden_H], ids[1 + hidden_H] = 0, config.tokens["cls"]
    return EncoderInput(ids, positions, features_RF)


@functools.lru_cache(4096)
def _frame(tokens: Tokens, text_start: int, regions: int, pieces: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids before the text's pieces, and all positions. Posts of one size share them, so they are not written to."""
    positions = text_start + np.arange(pieces + 2)
    if not regions:
        return np.array([START]), positions
    ids = _joined([tokens["img"]], _region_ids(tokens, regions, ()), [tokens["/img"], START])
    return ids, _joined(np.arange(1 + regions), [text_start - 1], positions)


def words_target(prompt: int, pieces: np.ndarray) -> Target:
    """Masked words are trained as the original does it: the decoder writes the whole text, masked or not."""
    return Target(_joined([START, prompt], pieces), np.arange(1, len(pieces) + 2), _joined(pieces, [END]))


def sentiment_target(tokens: Tokens, sentiment: int) -> Target:
    return Target(np.array([START, tokens["senti"]]), np.array([1]), np.array([sentiment]))


def regions_target(tokens: Tokens, hidden: Sequence[int], probs_RC: np.ndarray) -> Target:
    """It ends with the last hidden region, since nothing after that is read."""
    ids = _joined([START, tokens["mrm"]], _region_ids(tokens, max(hidden, default=-1) + 1, hidden))
    return Target(ids, np.array(hidden, int) + 2, probs_RC[list(hidden)])


def pointer_target(config: MabsaConfig, post: Post, text: Text) -> Target:
    classes = body(config.task, text, text.within(post.aspects), text.within(post.opinions))
    labels = np.array(classes if config.task == "masc" else [*classes, CLOSE], int)
    tokens = np.array([*config.tokens.classes(config.task).fed, START, *text.pieces])
    return Target(tokens[[*PREFIX, *classes]], len(PREFIX) - 1 + np.arange(len(labels)), labels)


def body(task: str, text: Text, aspects: Sequence[Span], opinions: Sequence[Span] = ()) -> list[int]:
    """The classes between the prefix and the end. Both ends of a span point at the first piece of a word."""

    def ends(spans: Sequence[Span], first_pointer: int = FIRST_POINTER) -> list[int]:
        return [first_pointer + int(text.firsts[word]) for span in spans for word in (span.start, span.end - 1)]

    if task == "pretraining":
        return [*ends(aspects, _SEPARATOR + 1), _SEPARATOR, *ends(opinions, _SEPARATOR + 1)]
    if task == "mate":
        return ends(aspects)
    tags = {polarity: FIRST_TAG + place for place, polarity in enumerate(POLARITIES)}
    ordered = sorted(aspects, key=lambda span: span[:2])
    return [value for span in ordered for value in (*ends([span]), tags.get(span.polarity or "", FIRST_TAG))]


def _joined(*parts: ArrayLike) -> np.ndarray:
    return np.concatenate(parts, dtype=int, casting="unsafe")  # An empty list would make floats.


def _region_ids(tokens: Tokens, count: int, hidden: Sequence[int]) -> np.ndarray:
    ids = np.full(count, tokens["img_feat"])
    ids[list(hidden)] = tokens["cls"]
    return ids
