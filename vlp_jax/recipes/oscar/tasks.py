"""The examples of Oscar's objectives."""

import dataclasses
import functools

import numpy as np

from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.layout import Pack, places_in_groups
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.oscar.views import QueriedView
from vlp_jax.regiontext.tasks import PairTask, other_captions, other_images, with_wrong_pairs


def caption_numbers(pairs: Pairs) -> np.ndarray:
    """Each caption's place among those of its image."""
    return places_in_groups(pairs.caption_images)


@dataclasses.dataclass
class CaptionTask(PairTask):
    mask_prob: float
    most_masked: int

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        drawn = super().draw(examples, rng)
        slots = 2 + np.minimum(self.pairs.caption_lengths[drawn["item"]], self.data.longest_caption)
        wanted = np.clip(np.round(self.mask_prob * slots), 1, self.most_masked).astype(int)
        count = slots - 1 if isinstance(self.view, QueriedView) else np.minimum(wanted, slots - 1)
        return drawn | {"masked": count, "scored": count}


@dataclasses.dataclass
class ImageTask(PairTask):
    """Images to decode. A place in a pack costs as much empty as taken, and far more than its tags and regions."""

    slack = 1.25

    def most_examples(self, mean: int) -> int:
        return mean


@dataclasses.dataclass
class RewardedTask(ImageTask):
    """The images that have a reference. `dataset` tells the host, through the pack, where to find it."""

    dataset: int = 0

    @functools.cached_property
    def items(self) -> np.ndarray:
        return np.unique(self.pairs.caption_images[self.pairs.caption_lengths > 0]).astype(np.int32)

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return super().load(plan, rng) | {"dataset": np.array(self.dataset, np.int32)}


@dataclasses.dataclass
class MatchTask(PairTask):
    """A pair, and the same with either a wrong caption or a wrong image."""

    captions_per_image: int | None
    recombines = True

    @functools.cached_property
    def items(self) -> np.ndarray:
        first = caption_numbers(self.pairs) < (self.captions_per_image or np.inf)
        return np.flatnonzero(first & (self.pairs.caption_lengths > 0)).astype(np.int32)

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        caption_N, image_N = super().choose(examples, rng)
        keeps_image_N = rng.random(len(examples)) < 0.5
        wrong_caption_N = np.where(keeps_image_N, other_captions(self, image_N, 1, rng)[:, 0], caption_N)
        wrong_image_N = np.where(keeps_image_N, image_N, other_images(self, caption_N, 1, rng)[:, 0])
        wrong_caption_N, wrong_image_N = with_wrong_pairs(self, wrong_caption_N, wrong_image_N, rng)
        return np.column_stack([caption_N, wrong_caption_N]), np.column_stack([image_N, wrong_image_N])

    def most_examples(self, mean: int) -> int:
        return mean + max(1, mean // 10)
