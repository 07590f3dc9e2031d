"""An image as a set of regions, and the description of how those were made."""

import dataclasses
from typing import Any

import numpy as np

from vlp_jax.console import log


@dataclasses.dataclass(frozen=True)
class Regions:
    features_RD: np.ndarray  # float16 in our own data sets
    boxes_R4: np.ndarray  # float32 x1, y1, x2, y2 as fractions of the image's width and height
    class_probs_RC: np.ndarray | None = None  # class 0 is the background
    tags: tuple[str, ...] = ()  # one per region, or none

    def __len__(self) -> int:
        return len(self.features_RD)

    @property
    def geometry_R7(self) -> np.ndarray:
        """UNITER's position input: the corners, then width, height and area."""
        size_R2 = self.boxes_R4[:, 2:] - self.boxes_R4[:, :2]
        return np.concatenate([self.boxes_R4, size_R2, size_R2[:, :1] * size_R2[:, 1:]], axis=1, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class FeatureInfo:
    """Travels from a data set to the models trained on it."""

    kind: str  # features of one kind are interchangeable: the detector's name
    width: int
    classes: int  # 0 if there are no class probabilities
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # what it takes to make the same features again

    def warn_if_unlike(self, given: "FeatureInfo", remedy: str) -> None:
        """For a model that was trained on these features and meets `given`."""
        if given.kind != self.kind:
            log.warning(
                f"The model was trained on features from {self.kind}, but this data has features from {given.kind}, "
                f"which mean nothing to it. {remedy}"
            )
