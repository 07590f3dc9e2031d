"""Some of a split's images with their captions, as a split of its own."""

import functools
from collections.abc import Iterator

import numpy as np

from vlp_jax.data.held_out import picked, renumbered
from vlp_jax.data.index import Index, digest
from vlp_jax.data.pairs import Pairs
from vlp_jax.data.regions import Regions


class PairsPart(Pairs):
    """The pairs of some images of `whole`, which `images` names by their numbers in ascending order."""

    def __init__(self, whole: Pairs, images: np.ndarray) -> None:
        def build() -> dict[str, np.ndarray]:
            captions, caption_images = renumbered(whole.caption_images, images)
            return {"images": images, "captions": captions, "caption_images": caption_images}

        self._whole, self.fingerprint = whole, f"{whole.fingerprint}-{digest([images]).item()[:16]}"
        self._index = Index("pairs-part", self.fingerprint, build)
        self._caption_lengths = whole.caption_lengths[self._index["captions"]]
        self._region_counts = whole.region_counts[images]

    @property
    def caption_images(self) -> np.ndarray:
        return self._index["caption_images"]

    @property
    def caption_lengths(self) -> np.ndarray:
        return self._caption_lengths

    @property
    def region_counts(self) -> np.ndarray:
        return self._region_counts

    @functools.cached_property
    def tag_lengths(self) -> np.ndarray:
        return self._whole.tag_lengths[self._index["images"]]

    def pieces(self, caption: int) -> np.ndarray:
        return self._whole.pieces(int(self._index["captions"][caption]))

    def tags(self, image: int) -> np.ndarray:
        return self._whole.tags(int(self._index["images"][image]))

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._whole.regions(int(self._index["images"][image]), class_probs=class_probs)

    def image_names(self) -> list[str]:
        return list(picked(iter(self._whole.image_names()), self._index["images"]))

    def captions(self) -> Iterator[tuple[str, str]]:
        return picked(self._whole.captions(), self._index["captions"])
