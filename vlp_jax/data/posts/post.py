"""A post, a split of posts, and a data set of them."""

import abc
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlp_jax.data.regions import FeatureInfo, Regions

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
