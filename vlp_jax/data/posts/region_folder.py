"""The original's folders of regions: `_att/<id>.npz` and, for pre-training, `_cls_again/<id>.npz`."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vlp_jax.data.annotations.folder import IMAGE_FILE
from vlp_jax.data.index import Index, stamp
from vlp_jax.data.posts.post import REGIONS
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo, Regions
from vlp_jax.errors import UserError

FEATURES, _CLASSES, _KEY = "_att", "_cls_again", "feat"


class RegionFolder:
    """Making one touches no file."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def file(self, image: str, part: str = FEATURES) -> Path:
        return self.root / part / f"{IMAGE_FILE.sub('', image)}.npz"

    def has(self, image: str) -> bool:
        return os.path.isfile(self.file(image))  # noqa: PTH113 - unlike Path's, it is False for an impossible name

    def describe(self, image: str) -> FeatureInfo:
        classes = _shape(self.file(image, _CLASSES))[1] if (self.root / _CLASSES).is_dir() else 0
        return FeatureInfo(ORIGINAL_DETECTOR, _shape(self.file(image))[1], classes)

    def counts(self, images: Sequence[str | None], features: FeatureInfo) -> np.ndarray:
        """0 for an image without a file."""
        paths = [self.file(image) if image and self.has(image) else None for image in images]

        def count(path: Path) -> int:
            rows, width = _shape(path)
            if width != features.width:
                raise UserError(f"{path} is {width} wide, and others are {features.width}. Make all with one detector.")
            return min(rows, REGIONS)

        def build() -> dict[str, np.ndarray]:
            return {"counts": np.array([count(path) if path else 0 for path in paths], np.int32)}

        return Index("post-regions", (features.width, [path and stamp(path) for path in paths]), build)["counts"]

    def regions(self, image: str, classes: int) -> Regions:
        """With no class probabilities if `classes` is 0. The original never uses its boxes, so they are zeros."""
        features_RD = _rows(self.file(image))
        count = len(features_RD)
        probs_RC = _rows(self.file(image, _CLASSES))[:count] if classes else None
        if probs_RC is not None and probs_RC.shape != (count, classes):
            raise UserError(
                f"{self.file(image, _CLASSES)} has the shape {list(probs_RC.shape)}, but there are {count} regions "
                f"and {classes} classes. Make it again with the features."
            )
        return Regions(features_RD, np.zeros((count, 4), np.float32), probs_RC)


def bare_regions(path: Path) -> Regions | None:
    """Of a file that holds features and nothing else, as those of `_att` do."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        if archive.namelist() != [f"{_KEY}.npy"]:
            return None
    return Regions(_rows(path), np.zeros((min(REGIONS, _shape(path)[0]), 4), np.float32))


def _shape(path: Path) -> tuple[int, int]:
    """From the array's header alone, which spares inflating gigabytes."""
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open(f"{_KEY}.npy") as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        shape, _, _ = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)
        if len(shape) != 2:
            raise ValueError(f"its shape is {list(shape)}")
        return shape[0], shape[1]


def _rows(path: Path) -> np.ndarray:
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        rows = archive[_KEY][:REGIONS].astype(np.float32, copy=False)
        if not np.isfinite(rows).all():
            raise ValueError("it has values that are NaN or infinite")
        return rows


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy and zipfile raise errors of many classes for a damaged file.
        raise UserError(
            f"{path} cannot be used ({getattr(error, 'strerror', None) or error}). "
            f'Copy it again, or save it with a row for each region under "{_KEY}".'
        ) from error
