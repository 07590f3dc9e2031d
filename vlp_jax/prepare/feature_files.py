"""One image's regions from the npz file of someone else's detector. docs/data.md lists the spellings."""

import collections
import dataclasses
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlp_jax.data.formats.folder import IMAGE_FILE, loose_name
from vlp_jax.data.limits import MAX_RECORD_BYTES, MAX_REGIONS, OVERSIZED
from vlp_jax.data.regions import Regions, confident_count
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

_Archive = Mapping[str, np.ndarray]


class BadFeaturesError(Exception):
    """Its message is the reason, in a few words."""


def read_features(path: Path, settings: RegionSettings | None = None) -> Regions:
    """Where the file has confidences, `settings` (or else the defaults) choose among its boxes."""
    try:
        return load_features(path, settings or RegionSettings())
    except BadFeaturesError as error:
        raise UserError(f"{path} cannot be used: {error}. docs/data.md describes a file of features.") from error


def load_features(path: Path, settings: RegionSettings) -> Regions:
    try:
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise BadFeaturesError("not an npz file")
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_RECORD_BYTES:
                raise BadFeaturesError(f"it unpacks to {OVERSIZED}")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return _regions(archive, settings)
    except (*_DAMAGE, OSError, ValueError) as error:
        raise BadFeaturesError(getattr(error, "strerror", None) or f"damaged ({error})") from error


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
        raise BadFeaturesError(f"it has {count:,} boxes, over the limit of {MAX_REGIONS:,}, and no conf to choose by")
    return _select(dataclasses.replace(regions, sizes_R2=sizes_R2), rows)


def _select(regions: Regions, rows: np.ndarray) -> Regions:
    probs_RC, sizes_R2 = (None if part is None else part[rows] for part in (regions.class_probs_RC, regions.sizes_R2))
    tags = tuple(regions.tags[row] for row in rows) if regions.tags else ()
    return Regions(regions.features_RD[rows], regions.boxes_R4[rows], probs_RC, tags, sizes_R2)


def _boxes(archive: _Archive) -> tuple[np.ndarray, np.ndarray | None]:
    """The corners as fractions, and the sizes if the file is UNITER's, which states them."""
    name = _required(archive, _BOXES)
    boxes = _numbers(archive, name).astype(np.float32)
    if not boxes.size:
        raise BadFeaturesError("it has no boxes")
    if boxes.ndim != 2 or boxes.shape[1] not in ((4, 6) if name == _UNITER_BOXES else (4,)):
        raise BadFeaturesError(f"{name} has the shape {list(boxes.shape)}, not a row of x1, y1, x2, y2 for each box")
    corners_R4 = boxes[:, :4]
    if corners_R4.max() > 1 + _OVERHANG:
        corners_R4 = corners_R4 / np.tile(_image_size(archive, name), 2)
    if corners_R4.max() > 1 + _OVERHANG or corners_R4.min() < -_OVERHANG:
        raise BadFeaturesError(f"{name} reaches far outside the image")
    if (corners_R4[:, 2:] < corners_R4[:, :2]).any():
        raise BadFeaturesError(f"{name} is not x1, y1, x2, y2: a box ends before it starts")
    if boxes.shape[1] == 4:
        return corners_R4.clip(0, 1), None
    if boxes.max() > 1 + _OVERHANG:
        raise BadFeaturesError(f"{name} is not in fractions of the image")
    return corners_R4, boxes[:, 4:]


def _image_size(archive: _Archive, boxes_name: str) -> np.ndarray:
    sides = [_numbers(archive, name) for names in _SIDES if (name := _spelling(archive, names))]
    if len(sides) < 2 or any(side.size != 1 or side.item() <= 0 for side in sides):
        raise BadFeaturesError(f"{boxes_name} is in pixels, which needs a positive image_w and image_h")
    return np.array([side.item() for side in sides], np.float32)


def _features(archive: _Archive, count: int) -> np.ndarray:
    name = _required(archive, _FEATURES)
    features = _numbers(archive, name)
    if features.ndim == 2 and len(features) != count == features.shape[1]:
        features = features.T  # Some conversions of the bottom-up-attention release have a column for each box.
    _require_rows(name, features, count, dimensions=2)
    if (largest := max(float(features.max()), -float(features.min()))) > float(np.finfo(np.float16).max):
        raise BadFeaturesError(f"{name} reaches {largest:.3g}, beyond float16's 65,504; scale it down")
    return features.astype(np.float16)


def _probabilities(archive: _Archive, count: int) -> np.ndarray | None:
    if not (name := _spelling(archive, _PROBABILITIES)):
        return None
    probs_RC = _numbers(archive, name)
    _require_rows(name, probs_RC, count, dimensions=2)
    if probs_RC.min() < 0 or probs_RC.max() > 1.001:
        raise BadFeaturesError(f"{name} has values outside 0 to 1; save probabilities, not logits")
    return probs_RC.astype(np.float16)


def _tags(archive: _Archive, count: int) -> tuple[str, ...]:
    if "tags" not in archive:
        return ()
    tags_R = _member(archive, "tags")
    if tags_R.dtype.kind not in "SU":
        raise BadFeaturesError("tags does not hold text")
    _require_rows("tags", tags_R, count, dimensions=1)
    encoded = (tag if isinstance(tag, bytes) else tag.encode(errors="replace") for tag in tags_R.tolist())
    return tuple(tag.decode(errors="replace") for tag in encoded)


def _spelling(archive: _Archive, names: Sequence[str]) -> str | None:
    present = list(archive)
    return next((name for name in names if name in present), None)


def _required(archive: _Archive, names: Sequence[str]) -> str:
    if not (name := _spelling(archive, names)):
        raise BadFeaturesError(f"it has none of {', '.join(names)}, only {some(list(archive), 8) or 'nothing'}")
    return name


def _member(archive: _Archive, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise BadFeaturesError(f"{name} holds pickled objects; save it as a plain array") from error
        raise


def _numbers(archive: _Archive, name: str) -> np.ndarray:
    array = _member(archive, name)
    if array.dtype.kind not in "fiu":
        raise BadFeaturesError(f"{name} does not hold numbers")
    if not np.isfinite(array).all():
        raise BadFeaturesError(f"{name} has values that are NaN or infinite")
    return array


def _require_rows(name: str, array: np.ndarray, count: int, dimensions: int) -> None:
    if array.ndim != dimensions or len(array) != count or not array.size:
        raise BadFeaturesError(f"{name} has the shape {list(array.shape)}, but there are {count} boxes")


_NUMBERED = re.compile(r".+_(\d{12})")  # as UNITER names its files: flickr30k_000000007765


class _Name(NamedTuple):
    folders: tuple[str, ...]
    stem: str

    @property
    def number(self) -> str | None:
        return loose_name(match[1]) if (match := _NUMBERED.fullmatch(self.stem)) else None


def match_files(images: Iterable[str], files: Iterable[str]) -> dict[str, list[str]]:
    """For each image, those of the files that fit it best. Both are named from their own folder."""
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


def _closest(image: str, name: _Name, candidates: Sequence[tuple[str, _Name]]) -> tuple[int, list[str]]:
    scores = {file: 3 if file[: -len(".npz")] == image else _fit(name, other) for file, other in candidates}
    best = max(scores.values(), default=0)
    return best, [file for file, score in scores.items() if score == best > 0]


def _fit(image: _Name, file: _Name) -> int:
    """2 in the same folders, 1 if either leaves out the outer ones, and 0 in others, unless the name is unique."""
    if image.folders == file.folders:
        return 2
    inner = zip(reversed(image.folders), reversed(file.folders), strict=False)
    return int(file.number is not None or all(ours == theirs for ours, theirs in inner))


def _parse(name: str) -> _Name:
    *folders, stem = map(loose_name, IMAGE_FILE.sub("", name).split("/"))
    return _Name(tuple(folders), stem)
