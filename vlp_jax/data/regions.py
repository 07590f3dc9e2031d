"""An image as a set of regions, and the description of how those were made."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from vlp_jax.errors import UserError

ORIGINAL_DETECTOR = "bottom-up-attention"  # the kind of the features that the originals' data and weights go with
UNNAMED_DETECTOR = "an unnamed detector"  # the kind of a user's own features, unless they are given a name
_MEANS, _TAGS = "means", "tags"  # optional keys of `FeatureInfo.settings`
_FEWEST_IMAGES, _FEWEST_COLUMNS, _MOST_COLUMNS = 8, 64, 1024  # for means that tell detectors apart


@dataclasses.dataclass(frozen=True)
class Regions:
    """An image as a model reads it: R boxes, each with a feature vector. It is the payload of a stored picture."""

    features_RD: np.ndarray  # float16 in our own data sets
    boxes_R4: np.ndarray  # float32 x1, y1, x2, y2 as fractions of the image's width and height
    class_probs_RC: np.ndarray | None = None  # class 0 is the background
    tags: tuple[str, ...] = ()  # words for what the image shows, such as each region's class
    sizes_R2: np.ndarray | None = None  # width and height, where the source rounded them apart from the corners

    def __len__(self) -> int:
        return len(self.features_RD)

    def first(self, count: int) -> "Regions":
        """Return the first `count` regions, with all tags."""
        if count >= len(self):
            return self
        probs_RC = None if self.class_probs_RC is None else self.class_probs_RC[:count]
        sizes_R2 = None if self.sizes_R2 is None else self.sizes_R2[:count]
        return Regions(self.features_RD[:count], self.boxes_R4[:count], probs_RC, self.tags, sizes_R2)

    @property
    def geometry_R7(self) -> np.ndarray:
        """UNITER's position input: the corners, then width, height and area."""
        if self.sizes_R2 is None:
            size_R2 = self.boxes_R4[:, 2:] - self.boxes_R4[:, :2]
        else:
            size_R2 = self.sizes_R2.astype(np.float32)
        return np.concatenate([self.boxes_R4, size_R2, size_R2[:, :1] * size_R2[:, 1:]], axis=1, dtype=np.float32)

    def encode(self) -> bytes:
        """Return the record that a data set stores."""
        fields = {
            "count": len(self),
            "features": self.features_RD.astype("<f2").tobytes(),
            "boxes": self.boxes_R4.astype("<f4").tobytes(),
            "class_probs": None if self.class_probs_RC is None else self.class_probs_RC.astype("<f2").tobytes(),
            "tags": list(self.tags),
        }
        if self.sizes_R2 is not None:
            fields["sizes"] = self.sizes_R2.astype("<f4").tobytes()
        return msgpack.packb(fields)

    @classmethod
    def decode(cls, record: bytes) -> "Regions":
        """Return the regions that `encode` made the record of."""
        fields = msgpack.unpackb(record)

        def table(name: str, dtype: str) -> np.ndarray:
            return np.frombuffer(fields[name], dtype).reshape(fields["count"], -1)

        probs_RC = None if fields["class_probs"] is None else table("class_probs", "<f2")
        sizes_R2 = table("sizes", "<f4") if "sizes" in fields else None
        return cls(table("features", "<f2"), table("boxes", "<f4"), probs_RC, tuple(fields["tags"]), sizes_R2)


@dataclasses.dataclass(frozen=True)
class FeatureInfo:
    """How a data set's regions or frames were made. It travels from the data set to the models trained on it."""

    kind: str  # the detector's name
    width: int
    classes: int  # 0 if there are no class probabilities
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # what it takes to make the same features again

    def __str__(self) -> str:
        if self.grid is not None:
            return f"{self.kind} with --grid {self.grid}"
        return f"{self.kind} at {self.settings['size']} pixels" if "size" in self.settings else self.kind

    @property
    def from_photos(self) -> bool:
        """Whether our own detector made them, and so can make more."""
        return "weights_sha256" in self.settings

    @property
    def grid(self) -> int | None:
        """The cells on each side, if a CLIP or SigLIP made them. The first region is then its vector of the picture."""
        return self.settings.get("grid")

    @property
    def words(self) -> list[str]:
        """The words that a CLIP or SigLIP has chosen its tags from, which are also the classes after the first."""
        return self.settings.get("words", [])

    @property
    def has_tags(self) -> bool:
        """Whether the images are known to come with tags. Our own detectors give them with their classes."""
        return (self.from_photos and self.classes > 0) or self.settings.get(_TAGS, False)

    def with_tags(self) -> "FeatureInfo":
        """Record that the images come with tags."""
        return self if self.has_tags else dataclasses.replace(self, settings=self.settings | {_TAGS: True})

    def with_means(self, samples: Sequence[Regions]) -> "FeatureInfo":
        """Record each feature's mean over some images, by which a detector without a name is known again."""
        means = _feature_means(samples)
        return self if means is None else dataclasses.replace(self, settings=self.settings | {_MEANS: means})

    def is_like(self, other: "FeatureInfo") -> bool:
        """Return whether one detector made both.

        Ours is known by its weights, another by its name, or else by its means.
        """
        if self._identity != other._identity:
            return False
        return self.kind != UNNAMED_DETECTOR or not _unrelated(self.settings.get(_MEANS), other.settings.get(_MEANS))

    @property
    def _identity(self) -> tuple[str, int | None, int | None]:
        return self.settings.get("weights_sha256", self.kind), self.settings.get("size"), self.grid

    def require_from_photos(self) -> None:
        """Refuse features that our own detector did not make."""
        if not self.from_photos:
            raise UserError(
                f"Features of the kind {self.kind} were not made by `vlp-jax prepare` from pictures. "
                "Run their detector yourself, and give its files to `vlp-jax prepare --features`."
            )

    def require_like(self, other: "FeatureInfo", model: object, data: object) -> None:
        """Refuse to run a model that was trained on these features on `data`, if that has others."""
        if self.is_like(other):
            return
        source = f"from {other}" if str(other) != str(self) else "from another one"
        if self.from_photos:
            remedy = "Prepare the photos with the model's detector, as `vlp-jax prepare --like MODEL` does"
        elif self.kind != other.kind and not other.from_photos:
            remedy = (
                f"If one detector made both, prepare the data with --features-name '{self.kind}'. Otherwise use its own"
            )
        else:
            remedy = "Make the features as those of its training data were made"
        raise UserError(
            f"{model} reads features from {self}, but {data} has features {source}. "
            f"{remedy}, or fine-tune the model on these first (--config.init=MODEL)."
        )

    def could_have_made(self, images: Sequence[Regions]) -> bool:
        """Return whether feature files, which name no detector, may be of this kind."""
        if self.from_photos:  # Only the extractor of the originals states the boxes' sizes.
            return all(regions.sizes_R2 is None for regions in images)
        return not _unrelated(self.settings.get(_MEANS), _feature_means(images))


NO_REGIONS = FeatureInfo("no regions", 0, 0)  # those of a data set that keeps pictures and captions alone


def _feature_means(images: Sequence[Regions]) -> list[float] | None:
    """Return each feature's mean, or None if there are too few values, or if the means differ only by chance."""
    means_ND = np.array([image.features_RD[:, :_MOST_COLUMNS].mean(0, dtype=float) for image in images if len(image)])
    if len(means_ND) < _FEWEST_IMAGES or means_ND.shape[1] < _FEWEST_COLUMNS:
        return None
    mean_D = means_ND.mean(0)
    sampling_variance = means_ND.var(0).mean() / len(means_ND)
    return [float(f"{mean:.3g}") for mean in mean_D] if mean_D.var() > 3 * sampling_variance else None


def _unrelated(first: Sequence[float] | None, second: Sequence[float] | None) -> bool:
    """Return whether two lists of means come from different networks.

    Two networks order their features at random, so their means are uncorrelated. One's are not, on any pictures.
    """
    if first is None or second is None or len(first) != len(second):
        return False
    return bool(np.corrcoef(first, second)[0, 1] < min(0.2, 3 / np.sqrt(len(first))))


def confident_count(confidence_R: np.ndarray, conf_th: float, min_bb: int, max_bb: int) -> int:
    """Return how many boxes to keep: those above the threshold, within the bounds. It is UNITER's `compute_num_bb`."""
    return min(len(confidence_R), max_bb, max(min_bb, int((confidence_R > conf_th).sum())))


def width_and_classes(regions: Regions) -> tuple[int, int]:
    """Return what `FeatureInfo` calls the `width` and the `classes` of regions."""
    classes = 0 if regions.class_probs_RC is None else regions.class_probs_RC.shape[1]
    return regions.features_RD.shape[1], classes
