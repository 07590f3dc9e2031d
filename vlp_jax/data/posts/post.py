"""A post, a split of posts, and a data set of them."""

import abc
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import Dataset, Split
from vlp_jax.errors import UserError

POLARITIES = ("POS", "NEU", "NEG")
SENTIMENTS = ("negative", "neutral", "positive")
REGIONS = 36  # of an image, in the original


class Span(NamedTuple):
    """The words `start` to `end - 1`."""

    start: int
    end: int
    polarity: str | None = None  # one of `POLARITIES`


@dataclasses.dataclass(frozen=True)
class Post:
    """A label that the source does not give is None. An empty tuple says that the post has no such span."""

    name: str  # its id, for messages and predictions
    words: tuple[str, ...]
    image: str | None = None  # the picture's name, as the source gives it
    aspects: tuple[Span, ...] | None = None  # in the source's order
    opinions: tuple[Span, ...] | None = None
    sentiment: int | None = None  # of the whole post: a place in `SENTIMENTS`
    pair: str | None = None  # an adjective and a noun that describe the image, with a space between
    text: str | None = None  # the raw text, if the words were cut from one by `word_spans`


class Posts(abc.ABC):
    """One split, numbered from 0. It is pickled to workers, so it holds no open file."""

    fingerprint: str  # changes when the data does, and not when it is moved

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def post(self, number: int) -> Post: ...

    def __iter__(self) -> Iterator[Post]:
        return map(self.post, range(len(self)))

    @property
    @abc.abstractmethod
    def region_counts(self) -> np.ndarray:
        """For each post, the length of what `regions` returns, or 0 if it has no image."""

    @abc.abstractmethod
    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        """Of a post that has some. Without `class_probs`, a reader may leave those out if that saves work."""


class PostSet(abc.ABC):
    """What `data.path` names."""

    root: Path
    splits: list[str]  # of train, val and test; a source's dev is val

    @property
    @abc.abstractmethod
    def features(self) -> FeatureInfo | None:
        """None if no post has an image. Neither this nor a split's regions are looked at in a text-only run."""

    @abc.abstractmethod
    def split(self, name: str) -> Posts: ...


_URL = re.compile(r"(?<![A-Za-z0-9])(?:https?://|www\.)[!-~]*[A-Za-z0-9/=]", re.IGNORECASE | re.ASCII)
# Over the letters that `_kind` gives: a run of letters and digits, a flag, or one sign with all that is joined to it.
_WORD = re.compile(r"w[wmj]*|ff|[sf](?:m|js?)*")
_UNSPACED = ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH", "HIRAGANA LETTER")


def word_spans(text: str) -> list[tuple[int, int]]:
    """Each word's start and end. "@jo's 2.5" has the words @ jo ' s 2 . 5, and a URL is one word."""
    kinds = "".join(map(_kind, text))
    spans, start = [], 0
    for url in _URL.finditer(text):
        spans += [word.span() for word in _WORD.finditer(kinds, start, url.start())]
        spans.append(url.span())
        start = url.end()
    return spans + [word.span() for word in _WORD.finditer(kinds, start)]


@functools.lru_cache(4096)
def _kind(character: str) -> str:
    """w is part of a word, s stands alone, m marks the one before, j joins two, f is half a flag, and a space parts."""
    category = unicodedata.category(character)
    if character == "\u200d":
        return "j"
    if "\U0001f1e6" <= character <= "\U0001f1ff":
        return "f"
    skin_tone, flag_tag = "\U0001f3fb" <= character <= "\U0001f3ff", "\U000e0020" <= character <= "\U000e007f"
    if category[0] == "M" or skin_tone or flag_tag or character in "\u00ad\u200c":
        return "m"
    if category[0] == "Z" or category in ("Cc", "Cf", "Cs") or character == "_":  # The data has "@ mtn dew".
        return " "
    # Without spaces, a run would be a whole clause, and no span could point into it.
    return "w" if category[0] in "LN" and not unicodedata.name(character, "").startswith(_UNSPACED) else "s"


def stored(name: str, posts: Sequence[Post]) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """The `captions` and `posts` that the store keeps for the picture of that name."""
    texts = (post.text.split() if post.text else post.words for post in posts)
    captions = {f"{name}#{number}": " ".join(words) for number, words in enumerate(texts)}
    return captions, [dict(vars(post)) for post in posts]


def _restored(fields: Mapping[str, Any]) -> Post:
    spans: dict[str, Any] = {
        key: tuple(Span(*span) for span in fields[key]) for key in ("aspects", "opinions") if fields[key] is not None
    }
    return Post(**{**fields, **spans, "words": tuple(fields["words"])})


class PreparedSet(PostSet):
    def __init__(self, dataset: Dataset) -> None:
        dataset.require_images()
        if not all(split.holds_posts for split in dataset.splits.values()):
            raise UserError(
                f"{dataset.root} is a data set of captions, not of posts. "
                "Make one of posts with `vlp-jax prepare --kind posts`."
            )
        self._dataset, self.root, self.splits = dataset, dataset.root, list(dataset.splits)

    @property
    def features(self) -> FeatureInfo | None:
        has_regions = any(split.posts_without_regions < split.caption_count for split in self._dataset.splits.values())
        return self._dataset.features if has_regions else None

    def split(self, name: str) -> Posts:
        return _PreparedPosts(self._dataset.split(name))


class _Located(NamedTuple):
    post: Post
    picture: int
    region_count: int


class _PreparedPosts(Posts):
    def __init__(self, split: Split) -> None:
        self._split, self.fingerprint = split, split.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        return {"_split": self._split, "fingerprint": self.fingerprint}  # A worker reads the posts for itself.

    @functools.cached_property
    def _located(self) -> list[_Located]:
        pictures = enumerate(self._split.listings())
        return [_Located(_restored(post), n, listing.region_count) for n, listing in pictures for post in listing.posts]

    def __len__(self) -> int:
        return self._split.caption_count

    def post(self, number: int) -> Post:
        return self._located[number].post

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        return np.array([min(located.region_count, REGIONS) for located in self._located], np.int32)

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        if not self._located[number].region_count:
            raise ValueError(f"Post {number} has no regions.")
        return self._split.regions(self._located[number].picture).first(REGIONS)
