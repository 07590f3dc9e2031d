"""Posts as a model reads them: in pieces, cut to a limit, and with their sizes known before they are loaded."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.posts.post import REGIONS, Post, Posts, PostSet, Span
from vlp_jax.data.regions import Regions
from vlp_jax.data.splits import copy_groups, needs_validation
from vlp_jax.data.tokenizers.byte_pairs import WORD_FORM, BytePairs
from vlp_jax.recipes.mabsa.model import MabsaConfig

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
class Inputs:
    """A split's posts as a model reads them: in pieces, cut to a limit, and with sizes known before they are loaded."""

    posts: Posts
    tokenizer: BytePairs
    config: MabsaConfig
    limit: int  # pieces of a text
    images: bool  # whether regions are read

    def text(self, post: Post) -> TokenizedPost:
        pieces, firsts = self.tokenizer.encode_words(post.words)
        return TokenizedPost(pieces[: self.limit], firsts + 1, len(pieces))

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
        """The sizes of all posts. They are cached on disk, unless the posts have no fingerprint, like a caller's."""
        if not self.posts.fingerprint:
            return PostSizes(*self._measure())
        key = (self.posts.fingerprint, self.tokenizer.fingerprint, self.limit, WORD_FORM)
        return PostSizes(*CachedArrays("posts", key, lambda: {"sizes": self._measure()})["sizes"])

    def _measure(self) -> np.ndarray:
        def sizes_of(post: Post) -> list[int]:
            text = self.text(post)
            return [
                text.uncut,
                UNLABELLED if post.aspects is None else len(text.within(post.aspects)),
                UNLABELLED if post.opinions is None else len(text.within(post.opinions)),
                len(self.pair(post)) if post.pair else UNLABELLED,
                UNLABELLED if post.sentiment is None else post.sentiment,
                0 if post.aspects is not None and all(span.polarity for span in post.aspects) else UNLABELLED,
            ]

        return np.array([sizes_of(post) for post in self.posts], np.int32).reshape(-1, len(PostSizes._fields)).T.copy()


def splits_of(data: PostSet, held_out: float, with_copies: bool = True) -> dict[str, Posts]:
    """Return the splits. Data without one for validation, such as MVSA, gives up the same posts in every run."""
    splits = {name: data.split(name) for name in data.splits}
    if not needs_validation(splits, held_out) or len(splits["train"]) < 2:
        return splits
    whole = splits["train"]
    count = max(1, int(held_out * len(whole)))
    drawn = np.random.default_rng(0).permutation(len(whole))[:count]
    val = _with_copies(whole, drawn) if with_copies else np.sort(drawn)
    if not len(val):
        return splits
    parts = {"train": np.setdiff1d(np.arange(len(whole)), val), "val": val}
    mark = "" if np.array_equal(val, np.sort(drawn)) else "+copies"
    return splits | {name: _PostSubset(whole, numbers, name + mark) for name, numbers in parts.items()}


def _with_copies(posts: Posts, drawn: np.ndarray) -> np.ndarray:
    """Return about as many posts as `drawn`, in whole groups that share a text or a picture. Some stay behind."""
    contents = [[" ".join(post.words).casefold(), *([(post.image,)] if post.image else [])] for post in posts]
    groups = {number: group for group in copy_groups(contents) for number in group}
    taken: set[int] = set()
    for number in drawn.tolist():
        if len(taken) < len(drawn) and len(taken) + len(groups[number]) <= len(posts) // 2:
            taken.update(groups[number])
    return np.array(sorted(taken), np.int64)


class _PostSubset(Posts):
    def __init__(self, whole: Posts, numbers: np.ndarray, name: str) -> None:
        self._whole = whole
        self._numbers = numbers
        self.fingerprint = f"{whole.fingerprint}-{name}-{len(numbers)}"

    def __len__(self) -> int:
        return len(self._numbers)

    def post(self, number: int) -> Post:
        return self._whole.post(int(self._numbers[number]))

    @property
    def region_counts(self) -> np.ndarray:
        return self._whole.region_counts[self._numbers]

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        return self._whole.regions(int(self._numbers[number]), class_probs=class_probs)
