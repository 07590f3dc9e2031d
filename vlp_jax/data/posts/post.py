"""A post and its words, what every data set of posts offers, and how a prepared one stores them."""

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
from vlp_jax.data.store import Dataset, Payload, Split, StoredExample

POLARITIES = ("POS", "NEU", "NEG")
SENTIMENTS = ("negative", "neutral", "positive")
REGIONS = 36  # of an image, in the original
WITHOUT_REGIONS = "posts_without_regions"  # The count that a prepared split keeps.

_URL = re.compile(r"(?<![A-Za-z0-9])(?:https?://|www\.)[!-~]*[A-Za-z0-9/=]", re.IGNORECASE | re.ASCII)
# It reads the letters that `_character_class` gives.
# A word is a run of letters and digits, a flag, or one sign with all that is joined to it.
_WORD = re.compile(r"w[wmj]*|ff|[sf](?:m|js?)*")
_UNSPACED = ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH", "HIRAGANA LETTER")


class Span(NamedTuple):
    """A stretch of a post: the words `start` to `end - 1`."""

    start: int
    end: int
    polarity: str | None = None  # one of `POLARITIES`


@dataclasses.dataclass(frozen=True)
class Post:
    """A short text with its labels.

    A label that the source does not give is None. An empty tuple says that the post has no such span.
    """

    name: str  # its id, for messages and predictions
    words: tuple[str, ...]
    image: str | None = None  # the picture's name, as the source gives it
    aspects: tuple[Span, ...] | None = None  # in the source's order
    opinions: tuple[Span, ...] | None = None
    sentiment: int | None = None  # of the whole post: a place in `SENTIMENTS`
    pair: str | None = None  # an adjective and a noun that describe the image, with a space between
    text: str | None = None  # the raw text, if the words were cut from one by `word_spans`


def word_spans(text: str) -> list[tuple[int, int]]:
    """Return each word's start and end. "@jo's 2.5" has the words @ jo ' s 2 . 5, and a URL is one word."""
    classes = "".join(map(_character_class, text))
    spans = []
    start = 0
    for url in _URL.finditer(text):
        spans += [word.span() for word in _WORD.finditer(classes, start, url.start())]
        spans.append(url.span())
        start = url.end()
    return spans + [word.span() for word in _WORD.finditer(classes, start)]


@functools.lru_cache(4096)
def _character_class(character: str) -> str:
    """Return the letter that stands for a character in `_WORD`.

    w is part of a word, s stands alone, m marks the one before, j joins two, f is half a flag, and a space parts.
    """
    category = unicodedata.category(character)
    if character == "\u200d":
        return "j"
    if "\U0001f1e6" <= character <= "\U0001f1ff":
        return "f"
    skin_tone = "\U0001f3fb" <= character <= "\U0001f3ff"
    flag_tag = "\U000e0020" <= character <= "\U000e007f"
    if category[0] == "M" or skin_tone or flag_tag or character in "\u00ad\u200c":
        return "m"
    if category[0] == "Z" or category in ("Cc", "Cf", "Cs") or character == "_":  # The data has "@ mtn dew".
        return " "
    # Without spaces, a run would be a whole clause, and no span could point into it.
    return "w" if category[0] in "LN" and not unicodedata.name(character, "").startswith(_UNSPACED) else "s"


class Posts(abc.ABC):
    """The posts of one split, numbered from 0. It is pickled to workers, so it holds no open file."""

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
        """The number of regions that `regions` returns for each post, or 0 if it has no image."""

    @abc.abstractmethod
    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        """Return the regions of a post that has some. Without `class_probs`, a reader may leave those out."""


class PostSet(abc.ABC):
    """A data set of posts, however it is stored."""

    root: Path
    splits: list[str]  # of train, val and test; a source's dev is val

    @property
    @abc.abstractmethod
    def features(self) -> FeatureInfo | None:
        """How the regions were made, or None if no post has an image. A text-only run looks at neither."""

    @abc.abstractmethod
    def split(self, name: str) -> Posts: ...


def encode_posts(name: str, posts: Sequence[Post]) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """Return the posts that share the picture `name` as captions by id, and as plain fields."""
    texts = (post.text.split() if post.text else post.words for post in posts)
    captions = {f"{name}#{number}": " ".join(words) for number, words in enumerate(texts)}
    return captions, [dict(vars(post)) for post in posts]


def stored_posts(
    name: str, regions: Payload | None, captions: Mapping[str, str], fields: Sequence[Mapping[str, Any]]
) -> StoredExample:
    """Return what a data set keeps of a picture and its encoded posts. Their fields are its only detail."""
    counts = {WITHOUT_REGIONS: len(fields) if regions is None else 0}
    return StoredExample(name, regions, captions, details=[fields], counts=counts)


def _decode_post(fields: Mapping[str, Any]) -> Post:
    values = {**fields, "words": tuple(fields["words"])}
    for label in ("aspects", "opinions"):
        if fields[label] is not None:
            values[label] = tuple(Span(*span) for span in fields[label])
    return Post(**values)


class PreparedPostSet(PostSet):
    """A data set of posts that `vlp-jax prepare` wrote."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.root = dataset.root
        self.splits = list(dataset.splits)

    @property
    def features(self) -> FeatureInfo | None:
        splits = self._dataset.splits.values()
        has_regions = any(split.counts[WITHOUT_REGIONS] < split.caption_count for split in splits)
        return self._dataset.features if has_regions else None

    def split(self, name: str) -> Posts:
        return _PreparedPosts(self._dataset.split(name))


class _StoredPost(NamedTuple):
    post: Post
    picture: int  # The number of its example in the split.
    region_count: int


class _PreparedPosts(Posts):
    def __init__(self, split: Split) -> None:
        self._split = split
        self.fingerprint = split.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        return {"_split": self._split, "fingerprint": self.fingerprint}  # A worker reads the posts for itself.

    @functools.cached_property
    def _posts(self) -> list[_StoredPost]:
        posts = []
        for picture, listing in enumerate(self._split.listings()):
            (encoded,) = listing.details
            posts += [_StoredPost(_decode_post(fields), picture, listing.payload_length) for fields in encoded]
        return posts

    def __len__(self) -> int:
        return self._split.caption_count

    def post(self, number: int) -> Post:
        return self._posts[number].post

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        return np.array([min(post.region_count, REGIONS) for post in self._posts], np.int32)

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        post = self._posts[number]
        if not post.region_count:
            raise ValueError(f"Post {number} has no regions.")
        return Regions.decode(self._split.payload(post.picture)).first(REGIONS)
