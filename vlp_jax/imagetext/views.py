"""What a model reads of a split, and how one example is made of it."""

import dataclasses

import numpy as np

from vlp_jax.data import masking
from vlp_jax.data.pairs import Pairs
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.imagetext.packs import Example

BOTH = ("text", "regions")


@dataclasses.dataclass(frozen=True)
class Selection:
    """A split, as a model can read it."""

    pairs: Pairs
    tokenizer: WordPiece
    longest_caption: int  # in pieces
    cut_captions: bool  # A longer caption is cut to that length, or else left out.
    split: str = ""
    prefix: str = ""  # of the names of its predictions, in a data set other than the main one

    def pieces(self, caption: int) -> np.ndarray:
        return self.pairs.pieces(caption)[: self.longest_caption]


@dataclasses.dataclass(frozen=True)
class View:
    """What an objective needs of the data."""

    towers: tuple[str, ...] = ()  # the streams that are encoded apart
    joint: tuple[str, ...] = ()  # what a cross-encoder reads together
    masked: str | None = None  # "text" or "regions"
    per_image: bool = False  # an example is an image, not a caption
    class_probs: bool = False
    padded: bool = False  # the loss also gathers examples into padded rows

    @property
    def streams(self) -> tuple[str, ...]:
        return (*self.towers, "joint") if self.joint else self.towers

    def reads(self, part: str) -> bool:
        return part in self.towers or part in self.joint

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        """How many ids `completed` gives each example."""
        if not self.reads("text"):
            return np.zeros_like(item)
        return 2 + np.minimum(data.pairs.caption_lengths[item], data.longest_caption)

    def completed(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        """From one that has its image and regions. `count` words or regions are to be masked."""
        ids = scored = labels = described = None
        if self.reads("text"):
            described, seen = int(data.pairs.caption_images[item]), data.pieces(item)
            if self.masked == "text":
                corrupted, positions = masking.mask_words(seen, count, data.tokenizer, rng)
                seen, scored, labels = corrupted, positions + 1, seen[positions]
            ids = np.concatenate([[data.tokenizer.ids["[CLS]"]], seen, [data.tokenizer.ids["[SEP]"]]])
        if self.masked == "regions":
            scored = masking.mask_regions(example.region_count, count, rng)
        return Example(example.image, ids, example.regions, scored, labels, described)


def masked_view(objective: str) -> View:
    """Of a cross-encoder. A variant such as mlm_blind or mrfr_only_i reads the masked kind of token alone."""
    task, _, variant = objective.partition("_")
    masked = "text" if task == "mlm" else "regions"
    return View((), (masked,) if variant else BOTH, masked, variant == "only_i", task in ("mrc", "mrckl"))
