"""Packs of pictures, of texts, or of pictures with their captions."""

import dataclasses
import functools
import math

import numpy as np

from vlp_jax.data.packing import Pack, PackShape, Rows, pad
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.clip.inputs import SplitInputs
from vlp_jax.recipes.clip.settings import PictureData


@dataclasses.dataclass(frozen=True)
class PictureTask:
    """A split's pictures, without their captions."""

    inputs: SplitInputs
    size: int  # of a pack

    @functools.cached_property
    def shape(self) -> PackShape:
        return PackShape(self.size, {"inputs": Rows(1, self.size)})

    @property
    def fingerprint(self) -> str:
        return self.inputs.pictures.fingerprint

    def __len__(self) -> int:
        return len(self.inputs.pictures)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"example": examples, "inputs": np.ones_like(examples)}

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return self.inputs.picture_arrays(plan.drawn["example"], self.size)


@dataclasses.dataclass(frozen=True)
class TextTask(PictureTask):
    """A split's distinct texts, without their pictures."""

    def __len__(self) -> int:
        return len(self.inputs.tokens["ids"])

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return self.inputs.text_arrays(plan.drawn["example"], self.size)


@dataclasses.dataclass(frozen=True)
class CaptionedPictureTask(PictureTask):
    """The task of training, whose example is a picture with some of its captions. The picture is encoded once."""

    settings: PictureData
    patches: int  # of a picture

    @functools.cached_property
    def shape(self) -> PackShape:
        counts = self._caption_counts(np.arange(len(self)))
        captions = max(int(counts.max()), math.ceil(self.size * counts.mean()))
        return PackShape(self.size, {"pictures": Rows(1, self.size), "captions": Rows(1, captions)})

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"example": examples, "pictures": np.ones_like(examples), "captions": self._caption_counts(examples)}

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        inputs, settings = self.inputs, self.settings
        picture_B, count_B = plan.drawn["example"], plan.drawn["captions"]
        capacity = self.shape.streams["captions"].slots
        ranges = zip(self._first_captions[picture_B], self._first_captions[picture_B + 1], count_B, strict=True)
        caption_T = np.concatenate([first + rng.permutation(end - first)[:count] for first, end, count in ranges])
        id_B = inputs.pictures.copies[picture_B] + 1  # A copy of a picture counts as that picture, and 0 is padding.
        pack = inputs.text_arrays(inputs.caption_texts[caption_T], capacity) | {
            "picture": pad(id_B, self.size, np.int32),
            "owner": pad(id_B.repeat(count_B), capacity, np.int32),
            "owner_place": pad(np.arange(len(picture_B)).repeat(count_B), capacity, np.int32),
        }
        if settings.augments:
            pack |= inputs.augmented_arrays(picture_B, self.size, settings, rng)
        else:
            pack |= inputs.picture_arrays(picture_B, self.size)
        if settings.patch_share < 1:
            seen = math.ceil(settings.patch_share * self.patches)
            pack["seen_patches"] = pad([rng.permutation(self.patches)[:seen] for _ in picture_B], self.size, np.int32)
        relevance = inputs.relevance
        if relevance.repeats:
            pack["caption_text"] = pad(relevance.texts(caption_T), capacity, np.int32)
            pack["image_texts"] = pad(relevance.image_texts(picture_B, relevance.most_texts), self.size, np.int32)
        return pack

    @functools.cached_property
    def _first_captions(self) -> np.ndarray:
        """The number of each picture's first caption, and then the number of all captions."""
        return np.searchsorted(self.inputs.pictures.caption_images, np.arange(len(self) + 1))

    def _caption_counts(self, picture_N: np.ndarray) -> np.ndarray:
        counts = self._first_captions[picture_N + 1] - self._first_captions[picture_N]
        return np.minimum(counts, self.settings.captions_per_picture)
