"""The npz files of someone else's detector: reading one, and matching them to images.

docs/data.md lists the arrays' names.

Numbered names match too: `7765.jpg` finds UNITER's `flickr30k_000000007765.npz`, and
`val2014/COCO_val2014_000000000042.jpg` finds `coco_val2014_000000000042.npz` or `42.npz`.

UNITER's `norm_bb` is n x 6: corners, width and height, as fractions.
"""

import collections
import dataclasses
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from vlp_jax.data import MAX_RECORD_BYTES, MAX_REGIONS, OVERSIZED
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.formats.paths import IMAGE_FILE, loose_name
from vlp_jax.data.regions import FeatureInfo, Regions, confident_count, width_and_classes
from vlp_jax.errors import UserError, some
from vlp_jax.prepare.options import RegionSettings

_FEATURES = ("features", "x", "feat", "feats")
_UNITER_BOXES = "norm_bb"
_BOXES = (_UNITER_BOXES, "boxes", "bbox", "bboxes")
_CONFIDENCES = ("conf", "confidences", "scores", "objects_conf")
_PROBABILITIES = ("soft_labels", "cls_prob", "class_probs")
_SIDES = ("image_w", "img_w", "image_width", "width"), ("image_h", "img_h", "image_height", "height")
_OVERHANG = 0.25  # of an image's side. Boxes that were not clipped stick out a little, but not more.
# NumPy reads a member's header as Python source, and asks for whatever memory that states.
_DAMAGE = (EOFError, MemoryError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)
_NUMBERED = re.compile(r".+_(\d{12})")  # as UNITER names its files: flickr30k_000000007765

_Archive = Mapping[str, np.ndarray]


class FeatureFiles:
    """A `FeatureExtractor` for regions that the user's own detector has found, and saved as an npz file for each image.

    It refuses a file whose regions are not like `features`.
    """

    activity = "Reading"
    images_at_once = 1

    def __init__(self, features: FeatureInfo, *, drop_classes: bool = False) -> None:
        self.features = dataclasses.replace(features, classes=0) if drop_classes else features
        self._settings = RegionSettings.of(features.settings)
        self._drop_classes = drop_classes

    @classmethod
    def from_features(cls, features: FeatureInfo) -> Self:
        """Return the reader of files for a trained model, which needs no class probabilities."""
        return cls(features, drop_classes=True)

    def read(self, file: File) -> Regions | str:
        """Return a file's regions, or the reason why they cannot be used."""
        assert isinstance(file, Path)
        regions = features_or_reason(file, self._settings)
        if isinstance(regions, str):
            return regions
        width, classes = width_and_classes(regions)
        if self._drop_classes:
            if width != self.features.width:
                return f"{width} wide, not {self.features.width}"
            return dataclasses.replace(regions, class_probs_RC=None)
        if (width, classes) != (self.features.width, self.features.classes):
            return f"{width} wide with {classes} classes, not {self.features.width} with {self.features.classes}"
        return regions

    def stream(self, images: Iterable[tuple[int, Regions]]) -> Iterator[tuple[int, Regions]]:
        """Yield the numbered regions as they were read."""
        yield from images


def read_features(path: Path, settings: RegionSettings | None = None) -> Regions:
    """Return the regions in an npz file. If it has confidences, `settings` or the defaults choose among its boxes."""
    regions = features_or_reason(path, settings or RegionSettings())
    if isinstance(regions, str):
        raise UserError(f"{path} cannot be used: {regions}. docs/data.md describes a file of features.")
    return regions


def features_or_reason(path: Path, settings: RegionSettings) -> Regions | str:
    """Return the regions in an npz file, or in a few words why it cannot be used."""
    try:
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                return "not an npz file"
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_RECORD_BYTES:
                return f"it unpacks to {OVERSIZED}"
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return _regions(archive, settings)
    except _BadArraysError as error:
        return str(error)
    except (*_DAMAGE, OSError, ValueError) as error:
        return getattr(error, "strerror", None) or f"damaged ({error})"


class _BadArraysError(Exception):
    """A fault in the arrays of an npz file. Its message is the reason, in a few words."""


def _regions(archive: _Archive, settings: RegionSettings) -> Regions:
    boxes_R4, sizes_R2 = _boxes(archive)
    count = len(boxes_R4)
    regions = Regions(_features(archive, count), boxes_R4, _probabilities(archive, count), _tags(archive, count))
    rows = np.arange(count)
    if name := _spelling(archive, _CONFIDENCES):
        confidence_R = _numbers(archive, name).ravel()
        _require_rows(name, confidence_R, count, dimensions=1)
        if sizes_R2 is None:  # UNITER reads its own files' first rows, whatever their order.
            rows = np.argsort(-confidence_R.astype(np.float64), kind="stable")
        rows = rows[: max(1, confident_count(confidence_R, settings.conf_th, settings.min_bb, settings.max_bb))]
    if len(rows) > MAX_REGIONS:
        raise _BadArraysError(f"it has {count:,} boxes, over the limit of {MAX_REGIONS:,}, and no conf to choose by")
    return _select(dataclasses.replace(regions, sizes_R2=sizes_R2), rows)


def _select(regions: Regions, rows: np.ndarray) -> Regions:
    probs_RC = None if regions.class_probs_RC is None else regions.class_probs_RC[rows]
    sizes_R2 = None if regions.sizes_R2 is None else regions.sizes_R2[rows]
    tags = tuple(regions.tags[row] for row in rows) if regions.tags else ()
    return Regions(regions.features_RD[rows], regions.boxes_R4[rows], probs_RC, tags, sizes_R2)


def _boxes(archive: _Archive) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the corners as fractions, and the sizes if the file is UNITER's, which states them."""
    name = _required(archive, _BOXES)
    boxes = _numbers(archive, name).astype(np.float32)
    if not boxes.size:
        raise _BadArraysError("it has no boxes")
    if boxes.ndim != 2 or boxes.shape[1] not in ((4, 6) if name == _UNITER_BOXES else (4,)):
        raise _BadArraysError(f"{name} has the shape {list(boxes.shape)}, not a row of x1, y1, x2, y2 for each box")
    corners_R4 = boxes[:, :4]
    if corners_R4.max() > 1 + _OVERHANG:
        corners_R4 = corners_R4 / np.tile(_image_size(archive, name), 2)
    if corners_R4.max() > 1 + _OVERHANG or corners_R4.min() < -_OVERHANG:
        raise _BadArraysError(f"{name} reaches far outside the image")
    if (corners_R4[:, 2:] < corners_R4[:, :2]).any():
        raise _BadArraysError(f"{name} is not x1, y1, x2, y2: a box ends before it starts")
    if boxes.shape[1] == 4:
        return corners_R4.clip(0, 1), None
    if boxes.max() > 1 + _OVERHANG:
        raise _BadArraysError(f"{name} is not in fractions of the image")
    return corners_R4, boxes[:, 4:]


def _image_size(archive: _Archive, boxes_name: str) -> np.ndarray:
    names = [_spelling(archive, spellings) for spellings in _SIDES]
    sides = [_numbers(archive, name) for name in names if name]
    if len(sides) < 2 or any(side.size != 1 or side.item() <= 0 for side in sides):
        raise _BadArraysError(f"{boxes_name} is in pixels, which needs a positive image_w and image_h")
    return np.array([side.item() for side in sides], np.float32)


def _features(archive: _Archive, count: int) -> np.ndarray:
    name = _required(archive, _FEATURES)
    features = _numbers(archive, name)
    if features.ndim == 2 and len(features) != count == features.shape[1]:
        features = features.T  # Some conversions of the bottom-up-attention release have a column for each box.
    _require_rows(name, features, count, dimensions=2)
    largest = max(float(features.max()), -float(features.min()))
    if largest > float(np.finfo(np.float16).max):
        raise _BadArraysError(f"{name} reaches {largest:.3g}, beyond float16's 65,504; scale it down")
    return features.astype(np.float16)


def _probabilities(archive: _Archive, count: int) -> np.ndarray | None:
    name = _spelling(archive, _PROBABILITIES)
    if not name:
        return None
    probs_RC = _numbers(archive, name)
    _require_rows(name, probs_RC, count, dimensions=2)
    if probs_RC.min() < 0 or probs_RC.max() > 1.001:
        raise _BadArraysError(f"{name} has values outside 0 to 1; save probabilities, not logits")
    return probs_RC.astype(np.float16)


def _tags(archive: _Archive, count: int) -> tuple[str, ...]:
    if "tags" not in archive:
        return ()
    tags_R = _member(archive, "tags")
    if tags_R.dtype.kind not in "SU":
        raise _BadArraysError("tags does not hold text")
    _require_rows("tags", tags_R, count, dimensions=1)
    encoded = (tag if isinstance(tag, bytes) else tag.encode(errors="replace") for tag in tags_R.tolist())
    return tuple(tag.decode(errors="replace") for tag in encoded)


def _spelling(archive: _Archive, names: Sequence[str]) -> str | None:
    """Return the first of the `names` that the archive has."""
    present = list(archive)
    return next((name for name in names if name in present), None)


def _required(archive: _Archive, names: Sequence[str]) -> str:
    name = _spelling(archive, names)
    if not name:
        raise _BadArraysError(f"it has none of {', '.join(names)}, only {some(list(archive), 8) or 'nothing'}")
    return name


def _member(archive: _Archive, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise _BadArraysError(f"{name} holds pickled objects; save it as a plain array") from error
        raise


def _numbers(archive: _Archive, name: str) -> np.ndarray:
    array = _member(archive, name)
    if array.dtype.kind not in "fiu":
        raise _BadArraysError(f"{name} does not hold numbers")
    if not np.isfinite(array).all():
        raise _BadArraysError(f"{name} has values that are NaN or infinite")
    return array


def _require_rows(name: str, array: np.ndarray, count: int, dimensions: int) -> None:
    if array.ndim != dimensions or len(array) != count or not array.size:
        raise _BadArraysError(f"{name} has the shape {list(array.shape)}, but there are {count} boxes")


def match_files(images: Iterable[str], files: Iterable[str]) -> dict[str, list[str]]:
    """Return for each image those of the files that fit it best. Both are named from their own folder."""
    by_stem, by_number = collections.defaultdict(list), collections.defaultdict(list)
    for file in files:
        name = _parse(file[: -len(".npz")])
        by_stem[name.stem].append((file, name))
        if name.number is not None:
            by_number[name.number].append((file, name))

    matches, closeness = {}, {}
    for image in images:
        name = _parse(image)
        numbered = by_number.get(name.stem, []) if name.number is None else by_stem.get(name.number, [])
        closeness[image], matches[image] = _closest(image, name, by_stem.get(name.stem) or numbered)
    # A file serves one image: dogs/1.jpg must not get the features of cats/1.jpg from a lone 1.npz.
    claims = collections.defaultdict(list)
    for image, fitting in matches.items():
        if len(fitting) == 1:
            claims[fitting[0]].append(image)
    for rivals in claims.values():
        best = max(closeness[image] for image in rivals)
        winners = [image for image in rivals if closeness[image] == best]
        matches |= {image: [] for image in rivals if [image] != winners}
    return matches


class _LooseName(NamedTuple):
    """The name of an image or an npz file, without its suffix and in loose spelling."""

    folders: tuple[str, ...]
    stem: str

    @property
    def number(self) -> str | None:
        """The image's number, if it is named as UNITER names files."""
        match = _NUMBERED.fullmatch(self.stem)
        return loose_name(match[1]) if match else None


def _closest(image: str, name: _LooseName, candidates: Sequence[tuple[str, _LooseName]]) -> tuple[int, list[str]]:
    """Return the best score among the candidates, and the files that have it. The image's exact name scores 3."""
    scores = {file: 3 if file[: -len(".npz")] == image else _fit(name, other) for file, other in candidates}
    best = max(scores.values(), default=0)
    return best, [file for file, score in scores.items() if score == best > 0]


def _fit(image: _LooseName, file: _LooseName) -> int:
    """Score a file: 2 in the same folders, 1 if either leaves out outer ones or the name is unique, and else 0."""
    if image.folders == file.folders:
        return 2
    inner = zip(reversed(image.folders), reversed(file.folders), strict=False)
    return int(file.number is not None or all(first == second for first, second in inner))


def _parse(name: str) -> _LooseName:
    *folders, stem = map(loose_name, IMAGE_FILE.sub("", name).split("/"))
    return _LooseName(tuple(folders), stem)
