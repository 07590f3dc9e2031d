"""One split's captions and images, with the lengths that planning needs."""

import abc
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from vlp_jax.data.cached import CachedArrays, evenly_spaced
from vlp_jax.data.data_kind import DataKind
from vlp_jax.data.held_out import Subset
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.regions import Regions
from vlp_jax.data.splits import items_at
from vlp_jax.data.store import Split
from vlp_jax.data.texts import EncodedTexts, equal_text_index, final_mark_ids
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.metrics.relevance import Relevance


class Pairs(abc.ABC):
    """The captions and images of one split, each numbered from 0.

    A pickled copy carries neither the arrays nor an open file.
    """

    fingerprint: str  # changes when the data does, and not when it is moved

    @property
    @abc.abstractmethod
    def caption_images(self) -> np.ndarray:
        """The number of each caption's image."""

    @property
    @abc.abstractmethod
    def caption_lengths(self) -> np.ndarray:
        """Each caption's length in word pieces, without [CLS] and [SEP]."""

    @property
    @abc.abstractmethod
    def region_counts(self) -> np.ndarray:
        """The number of regions that `regions` returns for each image."""

    @property
    def tag_lengths(self) -> np.ndarray:
        """The number of word pieces that `tags` returns for each image."""
        return np.zeros(len(self.region_counts), np.int32)

    @property
    def second_text_lengths(self) -> np.ndarray:
        """The number of word pieces that `second_text` returns for each caption. Each use makes the array anew."""
        return self.tag_lengths[self.caption_images]

    @abc.abstractmethod
    def pieces(self, caption: int) -> np.ndarray:
        """Return a caption's word pieces, without [CLS] and [SEP]."""

    def tags(self, image: int) -> np.ndarray:
        """Return the word pieces of all the image's tags, however few of its regions are kept, without [SEP]."""
        return np.zeros(0, np.int32)

    def second_text(self, caption: int) -> np.ndarray:
        """Return the word pieces that Oscar's pre-training reads after a caption, without [SEP].

        They are the image's tags, unless the data has another text for the caption, such as a question's answer.
        """
        return self.tags(int(self.caption_images[caption]))

    @abc.abstractmethod
    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        """Return an image's regions. Without `class_probs`, a reader may leave those out if that saves work."""

    @abc.abstractmethod
    def image_names(self) -> list[str]: ...

    @abc.abstractmethod
    def captions(self) -> Iterator[tuple[str, str]]:
        """Yield each caption's id and text, in order."""

    def labels(self) -> Iterator[Label]:
        """Yield each caption's answers, in order. Call it only if the corpus `has_labels`."""
        raise NotImplementedError

    @property
    def labels_fingerprint(self) -> str:
        """A fingerprint that also changes with the labels."""
        return self.fingerprint

    def captioned_sample(self, most: int) -> np.ndarray:
        """Return the numbers of at most so many evenly spaced images that have a caption."""
        captioned = np.unique(self.caption_images)
        return captioned[evenly_spaced(len(captioned), most)]

    def relevance(self, tokenizer: TextTokenizer, longest: int) -> Relevance:
        """Return which captions are right for which images, for a model that reads `longest` pieces of a caption."""
        key = (tokenizer.fingerprint, longest)
        images = len(self.region_counts)
        if key not in self._equal_texts:
            read = min(longest, int(self.caption_lengths.max(initial=0)))  # Limits that cut nothing share an index.
            inputs = (self._cache_key, tokenizer.fingerprint, read)
            tokens = (self.pieces(caption)[:read] for caption in range(len(self.caption_images)))
            # XLM-R has the space before a full stop as a piece of its own, whose text is empty.
            marks = final_mark_ids([tokenizer.piece_text(number) or "." for number in range(len(tokenizer))])
            self._equal_texts[key] = equal_text_index(inputs, tokens, marks, self.caption_images, images)
        return Relevance.of(self.caption_images, images, self._equal_texts[key])

    @functools.cached_property
    def _equal_texts(self) -> dict[tuple[str, int], CachedArrays]:
        return {}

    @property
    def _cache_key(self) -> str:
        """A key that changes with any caption. A fingerprint that only samples the captions will not do."""
        return self.fingerprint


class IndexedPairs(Pairs):
    """Pairs with an `index` that has `caption_images` and `region_counts`, and whose name changes with the texts."""

    def __init__(self, index: CachedArrays, max_regions: int) -> None:
        self._index = index
        self._max_regions = max_regions

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "region_counts"}

    @property
    def _cache_key(self) -> str:
        return self._index.name

    @property
    def caption_images(self) -> np.ndarray:
        return self._index["caption_images"]

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        return np.minimum(self._index["region_counts"], self._max_regions)

    def _spot_check(self) -> None:
        """Read a few images, so that damaged data fails now and not in training."""
        for image in evenly_spaced(len(self.region_counts)):
            self.regions(image)


class TextPairs(IndexedPairs):
    """Pairs whose captions and tags are stored as text. Tags are tokenised only once they are asked for."""

    def __init__(self, index: CachedArrays, tokenizer: TextTokenizer, max_regions: int) -> None:
        super().__init__(index, max_regions)
        self._tokenizer = tokenizer
        self._captions = EncodedTexts((index.name, "captions"), lambda: (t for _, t in self.captions()), tokenizer)

    @abc.abstractmethod
    def _tag_texts(self) -> Iterable[str]:
        """Return each image's tags, joined by spaces."""

    @functools.cached_property
    def _tags(self) -> EncodedTexts:
        return EncodedTexts((self._index.name, "tags"), self._tag_texts, self._tokenizer)

    @property
    def caption_lengths(self) -> np.ndarray:
        return self._captions.lengths

    @property
    def tag_lengths(self) -> np.ndarray:
        return self._tags.lengths

    def pieces(self, caption: int) -> np.ndarray:
        return self._captions[caption]

    def tags(self, image: int) -> np.ndarray:
        return self._tags[image]


class PreparedPairs(TextPairs):
    """The pairs of a split that `vlp-jax prepare` wrote."""

    def __init__(self, kind: DataKind, split: Split, tokenizer: TextTokenizer, max_regions: int) -> None:
        self._kind = kind
        self._split = split
        self.fingerprint = split.fingerprint
        index = CachedArrays("prepared", split.fingerprint, lambda: _build_index(split))
        super().__init__(index, tokenizer, max_regions)

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return Regions.decode(self._split.payload(image)).first(self._max_regions)

    def image_names(self) -> list[str]:
        return [listing.name for listing in self._split.listings()]

    def captions(self) -> Iterator[tuple[str, str]]:
        return self._split.captions()

    def labels(self) -> Iterator[Label]:
        return self._kind.labels(self._split)

    def _tag_texts(self) -> Iterable[str]:
        return (" ".join(Regions.decode(self._split.payload(image)).tags) for image in range(len(self._split)))


class PairsPart(Pairs):
    """The pairs of some images of `whole`, which `images` names by their numbers in ascending order."""

    def __init__(self, whole: Pairs, images: np.ndarray) -> None:
        self._whole = whole
        self._subset = Subset(whole.fingerprint, whole.caption_images, images)
        self.fingerprint = self._subset.fingerprint
        self._caption_lengths = whole.caption_lengths[self._subset.captions]
        self._region_counts = whole.region_counts[images]

    @property
    def caption_images(self) -> np.ndarray:
        return self._subset.caption_owners

    @property
    def caption_lengths(self) -> np.ndarray:
        return self._caption_lengths

    @property
    def region_counts(self) -> np.ndarray:
        return self._region_counts

    @functools.cached_property
    def tag_lengths(self) -> np.ndarray:
        return self._whole.tag_lengths[self._subset.members]

    @property
    def second_text_lengths(self) -> np.ndarray:
        return self._whole.second_text_lengths[self._subset.captions]

    def pieces(self, caption: int) -> np.ndarray:
        return self._whole.pieces(int(self._subset.captions[caption]))

    def tags(self, image: int) -> np.ndarray:
        return self._whole.tags(int(self._subset.members[image]))

    def second_text(self, caption: int) -> np.ndarray:
        return self._whole.second_text(int(self._subset.captions[caption]))

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._whole.regions(int(self._subset.members[image]), class_probs=class_probs)

    def image_names(self) -> list[str]:
        return list(items_at(iter(self._whole.image_names()), self._subset.members))

    def captions(self) -> Iterator[tuple[str, str]]:
        return items_at(self._whole.captions(), self._subset.captions)

    @property
    def labels_fingerprint(self) -> str:
        return self._whole.labels_fingerprint + self.fingerprint.removeprefix(self._whole.fingerprint)

    def labels(self) -> Iterator[Label]:
        """Yield each caption's answers, in order. The part must have the second image of each caption with one."""
        numbers = {image: number for number, image in enumerate(self._subset.members.tolist())}
        for label in items_at(self._whole.labels(), self._subset.captions):
            yield label if label.second_image is None else label._replace(second_image=numbers[label.second_image])


def _build_index(split: Split) -> dict[str, np.ndarray]:
    counts = ((len(listing.captions), listing.payload_length) for listing in split.listings())
    captions, regions = np.fromiter(counts, (np.int32, 2)).T
    return {"caption_images": np.repeat(np.arange(len(split), dtype=np.int32), captions), "region_counts": regions}
