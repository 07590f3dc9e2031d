"""An image as a set of regions, and the description of how those were made."""

import dataclasses
from typing import Any

import numpy as np

from vlp_jax.console import log

ORIGINAL_DETECTOR = "bottom-up-attention"  # the kind of the features that the originals' data and weights go with


@dataclasses.dataclass(frozen=True)
class Regions:
    features_RD: np.ndarray  # float16 in our own data sets
    boxes_R4: np.ndarray  # float32 x1, y1, x2, y2 as fractions of the image's width and height
    class_probs_RC: np.ndarray | None = None  # class 0 is the background
    tags: tuple[str, ...] = ()  # one per region, or none
    sizes_R2: np.ndarray | None = None  # width and height, where the source rounded them apart from the corners

    def __len__(self) -> int:
        return len(self.features_RD)

    def first(self, count: int) -> "Regions":
        if count >= len(self):
            return self
        probs_RC, sizes_R2 = (None if rows is None else rows[:count] for rows in (self.class_probs_RC, self.sizes_R2))
        return Regions(self.features_RD[:count], self.boxes_R4[:count], probs_RC, self.tags[:count], sizes_R2)

    @property
    def geometry_R7(self) -> np.ndarray:
        """UNITER's position input: the corners, then width, height and area."""
        stated_R2 = self.sizes_R2
        size_R2 = self.boxes_R4[:, 2:] - self.boxes_R4[:, :2] if stated_R2 is None else stated_R2.astype(np.float32)
        return np.concatenate([self.boxes_R4, size_R2, size_R2[:, :1] * size_R2[:, 1:]], axis=1, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class FeatureInfo:
    """Travels from a data set to the models trained on it."""

    kind: str  # the detector's name
    width: int
    classes: int  # 0 if there are no class probabilities
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # what it takes to make the same features again

    def __str__(self) -> str:
        return self.kind + (f" at {self.settings['size']} pixels" if "size" in self.settings else "")

    @property
    def from_photos(self) -> bool:
        """Whether our own detector made them, and so can make more."""
        return "weights_sha256" in self.settings

    def warn_if_unlike(self, given: "FeatureInfo", remedy: str) -> None:
        """For a model that was trained on these features and meets `given`. A detector is known by its weights."""
        ours, theirs = ((f.settings.get("weights_sha256", f.kind), f.settings.get("size")) for f in (self, given))
        if ours != theirs:
            log.warning(
                f"The model was trained on features from {self}, but this data has features from {given}. {remedy}"
            )


def confident_count(confidence_R: np.ndarray, conf_th: float, min_bb: int, max_bb: int) -> int:
    """How many boxes to keep: those above the threshold, within the bounds. UNITER's `compute_num_bb`."""
    return min(len(confidence_R), max_bb, max(min_bb, int((confidence_R > conf_th).sum())))
