"""One split's captions and images, with the lengths that planning needs."""

import abc
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from vlp_jax.data.cached import CachedArrays, digest
from vlp_jax.data.regions import Regions
from vlp_jax.data.splits import picked, renumbered
from vlp_jax.data.store import Split
from vlp_jax.data.texts import EncodedTexts, equal_text_index, final_mark_ids
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.metrics.relevance import Relevance


class Pairs(abc.ABC):
    """Captions and images are numbered from 0. A pickled copy carries neither the arrays nor an open file."""

    fingerprint: str  # changes when the data does, and not when it is moved

    @property
    @abc.abstractmethod
    def caption_images(self) -> np.ndarray:
        """The number of each caption's image."""

    @property
    @abc.abstractmethod
    def caption_lengths(self) -> np.ndarray:
        """In word pieces, without [CLS] and [SEP]."""

    @property
    @abc.abstractmethod
    def region_counts(self) -> np.ndarray:
        """For each image, the length of what `regions` returns."""

    @property
    def tag_lengths(self) -> np.ndarray:
        """For each image, the length of what `tags` returns."""
        return np.zeros(len(self.region_counts), np.int32)

    @abc.abstractmethod
    def pieces(self, caption: int) -> np.ndarray: ...

    def tags(self, image: int) -> np.ndarray:
        """The word pieces of all the image's tags, however few of its regions are kept, without [SEP]."""
        return np.zeros(0, np.int32)

    @abc.abstractmethod
    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        """Without `class_probs`, a reader may leave those out if that saves work."""

    @abc.abstractmethod
    def image_names(self) -> list[str]: ...

    @abc.abstractmethod
    def captions(self) -> Iterator[tuple[str, str]]:
        """Each caption's id and text, in order."""

    def relevance(self, tokenizer: WordPiece, longest: int) -> Relevance:
        """Return which captions are right for which images, for a model that reads `longest` pieces of a caption."""
        key, images = (tokenizer.fingerprint, longest), len(self.region_counts)
        if key not in self._equal_texts:
            read = min(longest, int(self.caption_lengths.max(initial=0)))  # Limits that cut nothing share an index.
            inputs = (self._cache_key, tokenizer.fingerprint, read)
            tokens = (self.pieces(caption)[:read] for caption in range(len(self.caption_images)))
            marks = final_mark_ids(tokenizer.vocab)
            self._equal_texts[key] = equal_text_index(inputs, tokens, marks, self.caption_images, images)
        return Relevance.of(self.caption_images, images, self._equal_texts[key])

    @functools.cached_property
    def _equal_texts(self) -> dict[tuple[str, int], CachedArrays]:
        return {}

    @property
    def _cache_key(self) -> str:
        """Changes with any caption. A fingerprint that only samples the captions will not do."""
        return self.fingerprint


class TextPairs(Pairs):
    """Captions and tags that are stored as text. `index` has `caption_images` and `region_counts`, and its name
    changes with the texts. Tags are tokenised only once they are asked for."""

    def __init__(self, index: CachedArrays, tokenizer: WordPiece, max_regions: int) -> None:
        self._index, self._tokenizer, self._max_regions = index, tokenizer, max_regions
        self._captions = EncodedTexts((index.name, "captions"), lambda: (t for _, t in self.captions()), tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "region_counts"}

    @abc.abstractmethod
    def _tag_texts(self) -> Iterable[str]:
        """For each image, its tags joined by spaces."""

    @property
    def _cache_key(self) -> str:
        return self._index.name

    @functools.cached_property
    def _tags(self) -> EncodedTexts:
        return EncodedTexts((self._index.name, "tags"), self._tag_texts, self._tokenizer)

    @property
    def caption_images(self) -> np.ndarray:
        return self._index["caption_images"]

    @property
    def caption_lengths(self) -> np.ndarray:
        return self._captions.lengths

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        return np.minimum(self._index["region_counts"], self._max_regions)

    @property
    def tag_lengths(self) -> np.ndarray:
        return self._tags.lengths

    def pieces(self, caption: int) -> np.ndarray:
        return self._captions[caption]

    def tags(self, image: int) -> np.ndarray:
        return self._tags[image]


class PreparedPairs(TextPairs):
    def __init__(self, split: Split, tokenizer: WordPiece, max_regions: int) -> None:
        self._split, self.fingerprint = split, split.fingerprint
        super().__init__(
            CachedArrays("prepared", split.fingerprint, lambda: _build_index(split)), tokenizer, max_regions
        )

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._split.regions(image).first(self._max_regions)

    def image_names(self) -> list[str]:
        return [listing.name for listing in self._split.listings()]

    def captions(self) -> Iterator[tuple[str, str]]:
        return self._split.captions()

    def _tag_texts(self) -> Iterable[str]:
        return (" ".join(self._split.regions(image).tags) for image in range(len(self._split)))


def _build_index(split: Split) -> dict[str, np.ndarray]:
    counts = ((len(listing.captions), listing.region_count) for listing in split.listings())
    captions, regions = np.fromiter(counts, (np.int32, 2)).T
    return {"caption_images": np.repeat(np.arange(len(split), dtype=np.int32), captions), "region_counts": regions}


class PairsPart(Pairs):
    """The pairs of some images of `whole`, which `images` names by their numbers in ascending order."""

    def __init__(self, whole: Pairs, images: np.ndarray) -> None:
        def build() -> dict[str, np.ndarray]:
            captions, caption_images = renumbered(whole.caption_images, images)
            return {"images": images, "captions": captions, "caption_images": caption_images}

        self._whole, self.fingerprint = whole, f"{whole.fingerprint}-{digest([images]).item()[:16]}"
        self._index = CachedArrays("pairs-part", self.fingerprint, build)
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
