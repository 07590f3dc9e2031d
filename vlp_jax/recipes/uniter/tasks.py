"""The examples of UNITER's objectives that need more than a caption with its own image.

Retrieval's negatives are drawn with replacement. If a caption suits every image, or an image suits every caption,
another wrong pair of the split stands in. For hard negatives, a pack has room for the longest possible pool, and holds
a copy of the features for each pair, so about half of it is padding. For `mrm_nce`, a pack has room for the outside
regions of `neg_size` average images.
"""

import dataclasses
import functools

import numpy as np

from vlp_jax.data import packing
from vlp_jax.data.packing import Pack, round_up
from vlp_jax.data.streams import PackPlan
from vlp_jax.regiontext.tasks import GroupTask, PairTask, other_captions, other_images, with_wrong_pairs

# As with BERT's words, 80% of the regions that mrm_nce scores are hidden, 10% stay and 10% are swapped.
_HIDDEN_BELOW = 0.8
_SWAPPED_FROM = 0.9


@dataclasses.dataclass
class ItmTask(PairTask):
    """Captions for image-text matching, some of which come with a wrong image."""

    negative_rate: float
    recombines = True

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        caption_N, image_N = super().choose(examples, rng)
        wrong_N = rng.random(len(examples)) < self.negative_rate
        image_N = np.where(wrong_N, other_images(self, caption_N, 1, rng)[:, 0], image_N)
        return with_wrong_pairs(self, caption_N, image_N, rng)


@dataclasses.dataclass
class RankTask(GroupTask):
    """A pair, its caption with wrong images, and its image with wrong captions.

    If the hardest are to be picked, the pair stands before each of the two lists, which makes two equal pools.
    """

    negatives: int
    pooled: bool

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        caption_N, image_N = super().choose(examples, rng)
        image_NK = other_images(self, caption_N, self.negatives, rng)
        caption_NK = other_captions(self, image_N, self.negatives, rng)
        repeats = self.negatives + 1 if self.pooled else self.negatives
        captions = [caption_N, *[caption_N] * repeats, caption_NK]
        images = [image_N, image_NK, *[image_N] * repeats]
        return with_wrong_pairs(self, np.column_stack(captions), np.column_stack(images), rng)

    def most_examples(self, mean: int) -> int:
        # Picked pairs are trained in padded rows, of which a spare group would cost many.
        return mean if self.pooled else super().most_examples(mean)


@dataclasses.dataclass
class NceTask(PairTask):
    """Masked regions, and the regions of other images to tell them from."""

    negative_images: int

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        pack = super().load(plan, rng)
        fate_M = rng.random(pack["scored"]["real"].sum())
        negatives_KF = self._negatives(plan.drawn["image"], pack["joint"]["features"], rng)
        return with_nce_targets(pack, fate_M < _HIDDEN_BELOW, fate_M >= _SWAPPED_FROM, negatives_KF, self._capacity)

    @functools.cached_property
    def _capacity(self) -> int:
        counts = self.pairs.region_counts
        return round_up(max(1, min(self.negative_images, len(counts)) * counts.mean()))

    def _negatives(self, inside: np.ndarray, like_TF: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the features of random images other than those `inside` the pack."""
        images = len(self.pairs.region_counts)
        drawn = rng.choice(images, min(images, self.negative_images + len(inside)), replace=False)
        outside = drawn[~np.isin(drawn, inside)][: self.negative_images].tolist()
        features = [self.pairs.regions(image, class_probs=False).features_RD for image in outside]
        return np.concatenate([like_TF[:0], *features])[: self._capacity]


def with_nce_targets(
    pack: Pack, hidden_M: np.ndarray, swapped_M: np.ndarray, negatives_KF: np.ndarray, capacity: int
) -> Pack:
    """Add `nce`, the keys of the contrastive loss, to a pack.

    Only some scored regions stay hidden, and some show the next negative in place of their own features.
    """
    stream = pack["joint"]
    slot_M = stream["scored"][: len(hidden_M)]
    targets = {
        "targets": stream["features"][stream["scored"]],
        "unscored": stream["is_region"] & ~stream["hidden"],
        "negatives": packing.pad(negatives_KF, capacity, stream["features"].dtype),
        "real_negatives": np.arange(capacity) < len(negatives_KF),
    }
    stream["hidden"][slot_M[~hidden_M]] = False
    swapped = slot_M[swapped_M][: len(negatives_KF)]
    stream["features"][swapped] = negatives_KF[: len(swapped)]
    return pack | {"nce": targets}
