"""Which captions are right for which images: an image's own, and all that equal one of its own.

A text is *shared* if several images have it as a caption. Shared texts are numbered from 1, and 0 stands for any other.
A clip of video counts as an image here.
"""

import dataclasses
from typing import Protocol

import numpy as np


class Arrays(Protocol):
    """Arrays by name, such as a dict or an index in the cache folder."""

    def __getitem__(self, name: str, /) -> np.ndarray: ...


def shared_text_arrays(content_N: np.ndarray, image_of_N: np.ndarray, images: int) -> dict[str, np.ndarray]:
    """Build the lookup tables of a `Relevance`. `content_N` has a number for each caption, the same for equal ones."""
    distinct, content_N = np.unique(content_N, return_inverse=True)
    content_P, image_P = np.divmod(np.unique(content_N.astype(np.int64) * images + image_of_N), images)
    is_shared = np.bincount(content_P, minlength=len(distinct)) > 1
    text_of_content = (is_shared.cumsum() * is_shared).astype(np.int32)

    # P now counts the pairs of a shared text and an image that has it, ordered by text and then by image.
    is_shared_P = is_shared[content_P]
    text_P = text_of_content[content_P[is_shared_P]]
    image_P = image_P[is_shared_P]
    key_P = text_P.astype(np.int64) * images + image_P
    text_starts = np.searchsorted(text_P, np.arange(is_shared.sum() + 2))
    by_image_P = np.argsort(image_P, kind="stable")
    image_starts = np.searchsorted(image_P[by_image_P], np.arange(images + 1))
    return {
        "caption_texts": text_of_content[content_N],
        "keys": key_P,  # each pair as one number, in ascending order
        "text_starts": text_starts,  # where each text's pairs begin in those
        # The keys again, with each image's number replaced by how many images before it lack the text.
        "gaps": key_P - (np.arange(len(key_P)) - text_starts[text_P]),
        "image_texts": text_P[by_image_P],  # the pairs' texts, ordered by image
        "image_starts": image_starts,  # where each image's begin in those
        "most_texts": np.array([np.diff(image_starts).max(initial=0)]),
    }


@dataclasses.dataclass(frozen=True)
class Relevance:
    """The rule that says whether a caption is right for an image, in training and in evaluation."""

    image_of_N: np.ndarray  # each caption's own image
    images: int
    shared: Arrays | None = None  # from `shared_text_arrays`; None if no text is shared

    @classmethod
    def of(cls, image_of_N: np.ndarray, images: int, shared: Arrays) -> "Relevance":
        """Make the rule from tables that may turn out to hold no shared text."""
        return cls(image_of_N, images, shared if len(shared["keys"]) else None)

    @property
    def repeats(self) -> bool:
        """Whether any text is shared."""
        return self.shared is not None

    @property
    def own_image_only(self) -> "Relevance":
        """The papers' relation, in which a caption is right for its own image alone."""
        return Relevance(self.image_of_N, self.images)

    @property
    def most_texts(self) -> int:
        """The most shared texts that one image has."""
        return 0 if self.shared is None else int(self.shared["most_texts"][0])

    def texts(self, caption: np.ndarray) -> np.ndarray:
        """Return each caption's shared text, or 0."""
        if self.shared is None:
            return np.zeros(np.shape(caption), np.int32)
        return self.shared["caption_texts"][caption]

    def image_texts(self, image_A: np.ndarray, width: int) -> np.ndarray:
        """Return a row for each image: its shared texts in ascending order, and then zeros."""
        if self.shared is None:
            return np.zeros((len(image_A), width), np.int32)
        starts = self.shared["image_starts"]
        place_AW = starts[image_A][:, None] + np.arange(width)
        inside_AW = place_AW < starts[image_A + 1][:, None]
        return np.where(inside_AW, self.shared["image_texts"].take(place_AW, mode="clip"), 0)

    def image_counts(self, caption: np.ndarray) -> np.ndarray:
        """Return the number of images that each caption is right for."""
        if self.shared is None:
            return np.ones(np.shape(caption), int)
        text = self.texts(caption)
        starts = self.shared["text_starts"]
        return np.maximum(1, starts[text + 1] - starts[text])

    @property
    def has_negatives(self) -> bool:
        """Whether any caption is wrong for any image."""
        return bool((self.image_counts(np.arange(len(self.image_of_N))) < self.images).any())

    def nth_wrong_image(self, caption_A: np.ndarray, number_A: np.ndarray) -> np.ndarray:
        """Return the image at the given place, from 0, among those that each caption is not right for."""
        after_own_A = number_A + (number_A >= self.image_of_N[caption_A])
        if self.shared is None:
            return after_own_A
        text_A = self.texts(caption_A).astype(np.int64)
        end_A = np.searchsorted(self.shared["gaps"], text_A * self.images + number_A, side="right")
        return np.where(text_A > 0, number_A + end_A - self.shared["text_starts"][text_A], after_own_A)

    def by_equal_text(self, caption: np.ndarray, image: np.ndarray) -> np.ndarray:
        """Return which pairs are right although the caption is another image's. The arguments are broadcast."""
        caption, image = np.broadcast_arrays(caption, image)
        is_right = np.zeros(caption.shape, bool)
        if self.shared is None:
            return is_right
        text = self.texts(caption)
        keys = self.shared["keys"]
        possible = (text > 0) & (self.image_of_N[caption] != image)
        key = text[possible].astype(np.int64) * self.images + image[possible]
        is_right[possible] = keys.take(np.searchsorted(keys, key), mode="clip") == key
        return is_right

    def right(self, caption: np.ndarray, image: np.ndarray) -> np.ndarray:
        """Return which pairs are right. The arguments are broadcast."""
        return (self.image_of_N[caption] == image) | self.by_equal_text(caption, image)

    def grid(self, caption_A: np.ndarray, image_B: np.ndarray) -> np.ndarray:
        """Return `right` for every caption with every image, without a search for each pair."""
        own_AB = self.image_of_N[caption_A][:, None] == image_B
        if self.shared is None:
            return own_AB
        text_T, row_A = np.unique(self.texts(caption_A), return_inverse=True)
        image_U, column_B = np.unique(image_B, return_inverse=True)
        text_P, image_P = np.divmod(self.shared["keys"], self.images)
        inside_P = np.isin(text_P, text_T) & np.isin(image_P, image_U)
        has_TU = np.zeros((len(text_T), len(image_U)), bool)
        has_TU[np.searchsorted(text_T, text_P[inside_P]), np.searchsorted(image_U, image_P[inside_P])] = True
        return own_AB | has_TU[row_A][:, column_B]
