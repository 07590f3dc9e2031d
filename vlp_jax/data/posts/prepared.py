"""Posts in our data set format, where they are the captions of their picture."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlp_jax.data.posts.post import REGIONS, Post, Posts, PostSet, Span
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import Dataset, Split
from vlp_jax.errors import UserError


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
