"""From a post to an example: its pieces and sizes, and what the encoder and the decoder read of it.

Nothing here is random: what is masked comes as an argument.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.posts.post import POLARITIES, REGIONS, Post, Posts, Span
from vlp_jax.data.regions import Regions
from vlp_jax.data.tokenizers.byte_pairs import END, START, WORD_FORM, BytePairs
from vlp_jax.recipes.mabsa.model import MabsaConfig
from vlp_jax.recipes.mabsa.tokens import END_CLASS, FIRST_POINTER, FIRST_TAG, PREFIX, SEPARATOR, AddedTokens

UNLABELLED = -1


class PostSizes(NamedTuple):
    """The sizes and labels of a split's posts, with an entry for each post. A missing label is `UNLABELLED`."""

    pieces: np.ndarray  # before the cut
    aspects: np.ndarray  # that lie before the cut
    opinions: np.ndarray
    pair: np.ndarray  # the pieces of the adjective-noun pair
    sentiment: np.ndarray
    polarities: np.ndarray  # 0 if every aspect has one


@dataclasses.dataclass(frozen=True)
class TokenizedPost:
    """A post's text in pieces."""

    pieces: np.ndarray  # after the cut
    firsts: np.ndarray  # the place of each word's first piece; <s> is place 0
    uncut: int  # the number of pieces before the cut

    def within(self, spans: Sequence[Span] | None) -> list[Span]:
        """Return the spans whose last word begins before the cut."""
        return [span for span in spans or () if self.firsts[span.end - 1] <= len(self.pieces)]


@dataclasses.dataclass
class PostInputs:
    """A split's posts as a model reads them: in pieces, cut to a limit, and with sizes known before they are loaded."""

    posts: Posts
    tokenizer: BytePairs
    config: MabsaConfig
    limit: int  # pieces of a text
    images: bool  # whether regions are read

    def text(self, post: Post) -> TokenizedPost:
        pieces, firsts = self.tokenizer.encode_words(post.words)
        return TokenizedPost(pieces[: self.limit], firsts + 1, len(pieces))

    def text_at(self, number: int) -> TokenizedPost:
        """Return a post's `text`, without tokenising it again. Do not write to its arrays."""
        start, middle, end = self._table["bounds"][2 * number : 2 * number + 3].tolist()
        texts = self._table["texts"]
        return TokenizedPost(texts[start:middle], texts[middle:end], int(self.sizes.pieces[number]))

    def pair(self, post: Post) -> np.ndarray:
        """Return the pieces of the adjective-noun pair that describes the post's image."""
        return self.tokenizer.encode_words((post.pair or "").split())[0][: self.limit]

    def regions(self, number: int, class_probs: bool = False) -> Regions | None:
        if not self.region_counts[number]:
            return None
        return self.posts.regions(number, class_probs=class_probs).first(REGIONS)

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        return np.minimum(self.posts.region_counts, REGIONS) if self.images else np.zeros(len(self.posts), np.int32)

    @functools.cached_property
    def feature_type(self) -> np.dtype:
        """The type that features are stored in, which they keep until they reach the device."""
        regions = self.regions(int(self.region_counts.argmax()))
        return regions.features_RD.dtype if regions else np.dtype(np.float32)

    @functools.cached_property
    def sizes(self) -> PostSizes:
        """The sizes of all posts."""
        return PostSizes(*self._table["sizes"])

    @functools.cached_property
    def _table(self) -> CachedArrays | dict[str, np.ndarray]:
        """All posts' sizes and texts. They are cached on disk, unless they are a caller's, with no fingerprint."""
        if not self.posts.fingerprint:
            return self._tokenize_all()
        key = (self.posts.fingerprint, self.tokenizer.fingerprint, self.limit, WORD_FORM)
        return CachedArrays("post-pieces", key, self._tokenize_all)

    def _tokenize_all(self) -> dict[str, np.ndarray]:
        """Return the sizes, and all texts end to end: for each post its pieces, and then its `firsts`."""
        sizes, parts = [], []
        for post in self.posts:
            text = self.text(post)
            sizes.append(self._sizes_of(post, text))
            parts += [text.pieces, text.firsts]
        return {
            "sizes": np.array(sizes, np.int32).reshape(-1, len(PostSizes._fields)).T.copy(),
            "texts": np.concatenate([np.zeros(0, np.int32), *parts], dtype=np.int32),
            "bounds": np.cumsum([0, *map(len, parts)]),
        }

    def _sizes_of(self, post: Post, text: TokenizedPost) -> list[int]:
        return [
            text.uncut,
            UNLABELLED if post.aspects is None else len(text.within(post.aspects)),
            UNLABELLED if post.opinions is None else len(text.within(post.opinions)),
            len(self.pair(post)) if post.pair else UNLABELLED,
            UNLABELLED if post.sentiment is None else post.sentiment,
            0 if post.aspects is not None and all(span.polarity for span in post.aspects) else UNLABELLED,
        ]


@dataclasses.dataclass(frozen=True)
class EncoderInput:
    """What the encoder reads of a post: <img> regions </img> <s> text </s>, or without an image, just the text."""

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
class DecoderTarget:
    """What the decoder reads of a post, and what it should predict."""

    ids: np.ndarray
    scored: np.ndarray  # positions
    labels: np.ndarray  # at each scored position: a class, or a row of probabilities


def image_slots(regions: Any) -> Any:
    """Return the encoder's slots for an image of so many regions, given as a count or as an array of counts."""
    return (regions > 0) * (regions + 2)


def encoder_input(
    config: MabsaConfig, pieces: np.ndarray, regions: Regions | None, hidden: Sequence[int] = ()
) -> EncoderInput:
    """Return what the encoder reads of a text and its image, with the `hidden` regions masked."""
    before, positions = _encoder_frame(config.tokens, config.text_start, len(regions or ()), len(pieces))
    ids = _join_ids(before, pieces, [END])
    features_RF = regions.features_RD if regions else None
    if len(hidden) and features_RF is not None:
        features_RF = features_RF.copy()
        features_RF[list(hidden)] = 0
        ids[1 + np.array(hidden)] = config.tokens["cls"]
    return EncoderInput(ids, positions, features_RF)


@functools.lru_cache(4096)
def _encoder_frame(tokens: AddedTokens, text_start: int, regions: int, pieces: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids before the text's pieces, and all positions. Posts of one size share them: do not write to them.

    Fewer regions leave a gap in the positions, so that the text has those it was trained with.
    """
    positions = text_start + np.arange(pieces + 2)
    if not regions:
        return np.array([START]), positions
    ids = _join_ids([tokens["img"]], _region_ids(tokens, regions, hidden=()), [tokens["/img"], START])
    return ids, _join_ids(np.arange(1 + regions), [text_start - 1], positions)


def words_target(prompt: int, pieces: np.ndarray) -> DecoderTarget:
    """Return the target that writes `pieces`. As in the original, a masked text is written whole, not just its gaps."""
    return DecoderTarget(_join_ids([START, prompt], pieces), np.arange(1, len(pieces) + 2), _join_ids(pieces, [END]))


def sentiment_target(tokens: AddedTokens, sentiment: int) -> DecoderTarget:
    return DecoderTarget(np.array([START, tokens["senti"]]), np.array([1]), np.array([sentiment]))


def regions_target(tokens: AddedTokens, hidden: Sequence[int], probs_RC: np.ndarray) -> DecoderTarget:
    """Return the target of the hidden regions' classes. It ends with the last of them, since nothing later is read."""
    ids = _join_ids([START, tokens["mrm"]], _region_ids(tokens, max(hidden, default=-1) + 1, hidden))
    return DecoderTarget(ids, np.array(hidden, int) + 2, probs_RC[list(hidden)])


def pointer_target(config: MabsaConfig, post: Post, text: TokenizedPost) -> DecoderTarget:
    """Return the target that points at the post's spans."""
    classes = pointer_classes(config.task, text, text.within(post.aspects), text.within(post.opinions))
    labels = np.array(classes if config.task == "masc" else [*classes, END_CLASS], int)
    tokens = np.array([*config.tokens.classes(config.task).fed, START, *text.pieces])
    return DecoderTarget(tokens[[*PREFIX, *classes]], len(PREFIX) - 1 + np.arange(len(labels)), labels)


def pointer_classes(
    task: str, text: TokenizedPost, aspects: Sequence[Span], opinions: Sequence[Span] = ()
) -> list[int]:
    """Return the classes between the prefix and the end. Both ends of a span point at the first piece of a word."""

    def ends(spans: Sequence[Span], first_pointer: int = FIRST_POINTER) -> list[int]:
        return [first_pointer + int(text.firsts[word]) for span in spans for word in (span.start, span.end - 1)]

    if task == "pretraining":
        return [*ends(aspects, SEPARATOR + 1), SEPARATOR, *ends(opinions, SEPARATOR + 1)]
    if task == "mate":
        return ends(aspects)
    tags = {polarity: FIRST_TAG + place for place, polarity in enumerate(POLARITIES)}
    ordered = sorted(aspects, key=lambda span: span[:2])
    return [value for span in ordered for value in (*ends([span]), tags.get(span.polarity or "", FIRST_TAG))]


def _join_ids(*parts: ArrayLike) -> np.ndarray:
    return np.concatenate(parts, dtype=int, casting="unsafe")  # An empty list would make floats.


def _region_ids(tokens: AddedTokens, count: int, hidden: Sequence[int]) -> np.ndarray:
    ids = np.full(count, tokens["img_feat"])
    ids[list(hidden)] = tokens["cls"]
    return ids
