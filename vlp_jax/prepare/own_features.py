"""A data set from the npz files of the user's own detector."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.folder import files_below
from vlp_jax.data.regions import ORIGINAL_DETECTOR, UNNAMED_DETECTOR, FeatureInfo, Regions
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError, some
from vlp_jax.prepare.build import FeatureSource, load_ahead, write_dataset
from vlp_jax.prepare.feature_files import BadFeaturesError, load_features, match_files
from vlp_jax.prepare.input_files import FEATURE_FILE, archive_copies, file_copies, pick_files, storable
from vlp_jax.prepare.options import RegionSettings, SplitSettings
from vlp_jax.prepare.photos import ALL
from vlp_jax.prepare.plan import NOT_FOUND, DatasetPlan, divide_images, kind_of, sift, writer_from

_VOTERS = 15  # files that decide the width, so that one stray file does not


def plan_features(
    annotations: Annotations, folder: Path, kind: str | None, settings: RegionSettings, splitting: SplitSettings
) -> DatasetPlan:
    """Plans a data set of captions or posts whose regions are in the npz files below `folder`."""
    entries = annotations.entries
    names = [entry.name for entry in entries if entry.captions and entry.has_image]
    if not (npz_files := [name for name in _files_in(folder) if name.lower().endswith(".npz")]):
        raise UserError(f"{folder} holds no .npz files. Give --features the folder that has one for each image.")
    matches = match_files(list(dict.fromkeys(names)), npz_files)

    def load(name: str) -> Regions | str:
        if len(fitting := matches[name]) != 1:
            return f"several files fit: {some(fitting, 3)}" if fitting else NOT_FOUND
        try:
            return load_features(folder / fitting[0], settings)
        except BadFeaturesError as error:
            return f"{fitting[0]}: {error}"

    if not (samples := _first_readable(names, load)):
        first = next((name for name in names if matches[name]), names[0])
        raise UserError(
            f"No image has usable features in {folder}, which holds {some(npz_files, 2)}; the first is {first} "
            f"({load(first)}). docs/data.md says how such files are named, and what they hold."
        )
    features = _describe(samples, kind, settings)

    def load_alike(name: str) -> Regions | str:
        if isinstance(regions := load(name), str) or _shape(regions) == (features.width, features.classes):
            return regions
        width, classes = _shape(regions)
        return f"{matches[name][0]}: {width} wide with {classes} classes, not {features.width} with {features.classes}"

    present, skipped = sift(entries, lambda name: bool(matches[name]), load_alike)
    log.info("Found features for %d of the %d images in %s", len(present), len(names), folder)
    source = FeatureSource(
        features,
        lambda names: enumerate(load_ahead(load_alike, names)),
        origin=str(folder.resolve()),
        pictures=str(annotations.images) if any(map(annotations.images.has, names[:100])) else None,
        activity="Reading",
        file=lambda name: folder / matches[name][0],
    )
    copies = [archive_copies((entry.name for entry in present), lambda name: folder / matches[name][0])]
    if source.pictures:  # A detector on a GPU need not give two copies of a picture the same bits.
        copies.append(file_copies((entry.name for entry in present), annotations.images.file))
    splits = divide_images(present, entries, splitting, copies)
    return DatasetPlan(kind_of(entries), splits, skipped, writer_from(lambda: source))


def prepare_feature_files(folder: Path, out: Path, features: FeatureInfo) -> Dataset:
    """Every npz file below `folder`, taken to be of the given kind, with no captions, in the split `ALL`."""
    settings = RegionSettings.of(features.settings)
    names, skipped = storable(pick_files(folder, files_below(folder), FEATURE_FILE, "npz files"))

    def load(name: str) -> Regions | str:
        try:
            regions = load_features(folder / name, settings)
        except BadFeaturesError as error:
            return str(error)
        width = _shape(regions)[0]
        if width != features.width:
            return f"{width} wide, not {features.width}"
        return dataclasses.replace(regions, class_probs_RC=None)

    if not (samples := _first_readable(names, load)):
        first = f"; the first is {names[0]} ({load(names[0])})" if names else ""
        raise UserError(f"{folder} has no usable npz file{first}. docs/data.md says what such files hold.")
    if not features.could_have_made(samples):
        raise UserError(
            f"The model reads features from {features}, and the npz files in {folder} are from another detector. "
            "Give images as its training data had them, or fine-tune the model on these first (--config.init=MODEL)."
        )
    without_classes = dataclasses.replace(features, classes=0)
    source = FeatureSource(
        without_classes,
        lambda names: enumerate(load_ahead(load, names)),
        origin=str(folder.resolve()),
        pictures=None,
        activity="Reading",
        file=lambda name: folder / name,
    )
    return write_dataset({ALL: [ImageEntry(name, ALL, {}) for name in names]}, skipped, source, out)


def _files_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give --features the folder that holds the npz files.")
    return [name for name in files_below(folder) if name.encode(errors="replace").decode() == name]


def _first_readable(names: Sequence[str], load: Callable[[str], Regions | str]) -> list[Regions]:
    return list(itertools.islice((found for found in map(load, names) if isinstance(found, Regions)), _VOTERS))


def _describe(samples: Sequence[Regions], kind: str | None, settings: RegionSettings) -> FeatureInfo:
    ((width, classes), _), *_ = collections.Counter(map(_shape, samples)).most_common()
    if not kind:
        # Only UNITER's extractor states the boxes' sizes, and it runs the detector of the originals' weights.
        kind = ORIGINAL_DETECTOR if all(sample.sizes_R2 is not None for sample in samples) else UNNAMED_DETECTOR
        log.info("Taking these for features from %s. --features-name says otherwise.", kind)
    chosen = {key: getattr(settings, key) for key in ("conf_th", "min_bb", "max_bb")}
    alike = [sample for sample in samples if _shape(sample) == (width, classes)]
    return FeatureInfo(kind, width, classes, chosen).with_means(alike)


def _shape(regions: Regions) -> tuple[int, int]:
    return regions.features_RD.shape[1], 0 if regions.class_probs_RC is None else regions.class_probs_RC.shape[1]
