"""Posts that are read where they lie and held in memory, with or without the original's region folders."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.posts.post import Post, Posts, PostSet
from vlp_jax.data.posts.region_folder import RegionFolder
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import require_known_split
from vlp_jax.errors import UserError


class InPlaceSet(PostSet):
    """`folders` has each split's regions, or is empty."""

    def __init__(self, root: Path, posts: Mapping[str, Sequence[Post]], folders: Mapping[str, RegionFolder]) -> None:
        self.root, self.splits = root, list(posts)
        self.posts, self.folders = posts, folders

    @functools.cached_property
    def features(self) -> FeatureInfo | None:
        named = [
            (folder, post.image) for name, folder in self.folders.items() for post in self.posts[name] if post.image
        ]
        for folder, image in named:
            if folder.has(image):
                return folder.describe(image)
        if named:
            raise _none_found(*named[0])
        return None

    def split(self, name: str) -> Posts:
        require_known_split(self.root, name, self.splits)
        return _InPlacePosts(self, name)


class _InPlacePosts(Posts):
    def __init__(self, source: InPlaceSet, name: str) -> None:
        self._source, self._name = source, name
        self._posts, self._folder = source.posts[name], source.folders.get(name)
        # Of the words, labels and images' names: the region files are out of bounds for a text-only run.
        self.fingerprint = hashlib.sha256(ascii(self._posts).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self._posts)

    def post(self, number: int) -> Post:
        return self._posts[number]

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        images = [post.image for post in self._posts]
        if not (folder := self._folder) or not (features := self._source.features):
            return np.zeros(len(self), np.int32)
        counts = folder.counts(images, features)
        if missing := [image for image, count in zip(images, counts, strict=True) if image and not count]:
            if not counts.any():
                raise _none_found(folder, missing[0])
            log.warning(
                "%d of the %d posts of %s have no regions, and count as having no image. The first lacks %s.",
                *(len(missing), len(self), self._name, folder.file(missing[0])),
            )
        return counts

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        image, features = self._posts[number].image, self._source.features
        if not (image and features and self._folder):
            raise ValueError(f"Post {number} has no regions.")
        return self._folder.regions(image, features.classes if class_probs else 0)


def _none_found(folder: RegionFolder, image: str) -> UserError:
    return UserError(
        f"No post has regions in {folder.root}; the first would be {folder.file(image)}. "
        "Correct img_region_dir in the info file, or train without images."
    )
