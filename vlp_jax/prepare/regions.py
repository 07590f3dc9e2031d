"""Data sets of pictures with texts, and their regions.

The regions come from a `FeatureExtractor`, which reads either the pictures or the user's npz files. A data set of
captions also keeps its pictures, and with `--detector none` it keeps those alone.
"""

import abc
import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.cached import evenly_spaced
from vlp_jax.data.data_kind import DataKind, RegionKind
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.formats.entries import Annotations, ImageEntry, ImageFiles
from vlp_jax.data.formats.paths import files_below
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.regions import (
    NO_REGIONS,
    ORIGINAL_DETECTOR,
    UNNAMED_DETECTOR,
    FeatureInfo,
    Regions,
    width_and_classes,
)
from vlp_jax.errors import UserError, some
from vlp_jax.gpus import require_given_gpus
from vlp_jax.iterators import load_ahead
from vlp_jax.prepare.build import PayloadSource
from vlp_jax.prepare.detector import Detector, is_dual_encoder, recorded_features
from vlp_jax.prepare.extractor import FeatureExtractor
from vlp_jax.prepare.feature_files import FeatureFiles, features_or_reason, match_files
from vlp_jax.prepare.images import image_or_reason
from vlp_jax.prepare.input_files import archive_copies, file_copies, storable
from vlp_jax.prepare.options import BOX_OPTIONS, DETR, NO_DETECTOR, Options, RegionSettings
from vlp_jax.prepare.plan import NOT_FOUND, DatasetPlan, divide, has_splits, in_reading_order, writer_from

_GLANCE = 32  # Pixels, when the question is only whether a file can be read.
_SAMPLES = 15  # So many npz files decide the width, so that one stray file does not.
_TINY_SET = 50
_PICTURES_FOR_TAGS = 256  # So many training pictures tell what score is usual for each word.
_NO_IMAGES = PayloadSource(
    FeatureInfo("no images", 0, 0), lambda names: (), origin="", pictures=None, activity="Writing"
)

Copies = Mapping[str, Hashable]  # Images have the same key if their files are equal.


def plan_regions(kind: DataKind, source: RecordSource, options: Options) -> DatasetPlan:
    """Read a source of pictures with texts, and plan its data set."""
    assert isinstance(kind, RegionKind)
    options.check_regions(kind.region_count)
    annotations = kind.read(source, options.images)
    if (options.images or options.features) and not any(entry.has_image for entry in annotations.entries):
        raise UserError(
            f"No {kind.noun} in {source} names an image. "
            "Name their field with --image-column, or omit --images and --features."
        )
    return plan_annotations(kind, annotations, options)


def plan_annotations(kind: RegionKind, annotations: Annotations, options: Options) -> DatasetPlan:
    """Plan a data set of annotated pictures: find the usable files, and divide the entries into splits."""
    entries = annotations.entries
    inputs = image_inputs(kind, annotations, options)
    names, skipped = inputs.find(entries)
    copies = inputs.copies(names)

    def copy_keys(entry: ImageEntry) -> list[Hashable]:
        file_keys = [table[entry.name] for table in copies if entry.has_image]
        return file_keys + kind.copy_keys(entry)

    usable = set(names)
    members = [
        entry if entry.name in usable else dataclasses.replace(entry, has_image=False)
        for entry in entries
        if entry.name in usable or not kind.needs_payload
    ]
    splits = divide(kind, members, options.split_settings(), copy_keys, source_has_splits=has_splits(entries))
    splits = in_reading_order(splits, annotations.images)
    writer = writer_from(lambda: inputs.source(splits.get("train", [])))
    return DatasetPlan(kind, splits, skipped, writer, runs_network=inputs.runs_network)


def image_inputs(kind: RegionKind, annotations: Annotations, options: Options) -> "ImageInputs":
    """Return the files that the options choose for the regions: the pictures, the user's npz files, or none."""
    if options.no_images or not any(entry.has_image for entry in annotations.entries):
        return _NoImages()
    if options.features:
        settings = options.region_settings(kind.region_count)
        return _FeatureFolder(kind, annotations, options.features, options.features_name, settings)
    return _Pictures(kind, annotations, options)


def region_source(
    extractor: FeatureExtractor[Any],
    file: Callable[[str], File],
    origin: str,
    pictures: str | None,
    *,
    read: Callable[[str], object] | None = None,
) -> PayloadSource:
    """Return the source of the regions that `extractor` makes of each name's `file`.

    `read` replaces the extractor's own reading of that file. `PayloadSource` explains `origin` and `pictures`.
    """
    read_named = read or (lambda name: extractor.read(file(name)))

    def extract(names: Sequence[str]) -> Iterator[tuple[int, Regions | str]]:
        reasons = {}

        def readable() -> Iterator[tuple[int, object]]:
            for number, image in enumerate(load_ahead(read_named, names)):
                if isinstance(image, str):
                    reasons[number] = image
                else:
                    yield number, image

        yield from extractor.stream(readable())
        yield from reasons.items()

    at_once = extractor.images_at_once
    return PayloadSource(extractor.features, extract, origin, pictures, extractor.activity, file=file, at_once=at_once)


class ImageInputs(abc.ABC):
    """The files that an extractor will read for a source's images. Only `source` may load a network."""

    runs_network = False

    @abc.abstractmethod
    def find(self, entries: Sequence[ImageEntry]) -> tuple[list[str], dict[str, str]]:
        """Return the names of the entries whose files seem usable, and the reason for each of the others."""

    @abc.abstractmethod
    def glance(self, name: str) -> object:
        """Read an image's file as cheaply as shows that it is whole. If it is not, the result is the reason."""

    @abc.abstractmethod
    def copies(self, names: Sequence[str]) -> list[Copies]:
        """Return one table for each sort of file by which images can be told to be copies."""

    @abc.abstractmethod
    def source(self, training: Sequence[ImageEntry]) -> PayloadSource:
        """Return where the regions come from. A detector may learn from the entries of the `training` split."""


class _NoImages(ImageInputs):
    """The inputs of a data set that keeps only texts."""

    def find(self, entries: Sequence[ImageEntry]) -> tuple[list[str], dict[str, str]]:
        return [], {}

    def glance(self, name: str) -> object:
        return NOT_FOUND

    def copies(self, names: Sequence[str]) -> list[Copies]:
        return []

    def source(self, training: Sequence[ImageEntry]) -> PayloadSource:
        return _NO_IMAGES


class _Pictures(ImageInputs):
    """Picture files, for the detector that the options name, if any."""

    def __init__(self, kind: RegionKind, annotations: Annotations, options: Options) -> None:
        self._kind = kind
        self._images = annotations.images
        self._options = options
        self.runs_network = options.detector != NO_DETECTOR

    def find(self, entries: Sequence[ImageEntry]) -> tuple[list[str], dict[str, str]]:
        images = self._images
        names, skipped = _sift(entries, images.has, self.glance)
        if not names:
            first = _captioned(entries)[0]
            otherwise = "" if self._kind.needs_payload else ", or take the text alone with --no-images"
            raise UserError(
                f"None of the images can be read from {images}; the first is {first} "
                f"({skipped[first]}). Give the folder that the names start from with --images{otherwise}."
            )
        log.info("Found %d of the %d images in %s", len(names), sum(entry.has_image for entry in entries), images)
        return names, skipped

    def glance(self, name: str) -> object:
        return image_or_reason(self._images.file(name), _GLANCE)

    def copies(self, names: Sequence[str]) -> list[Copies]:
        return [file_copies(names, self._images.file)]

    def source(self, training: Sequence[ImageEntry]) -> PayloadSource:
        images = self._images
        if not self.runs_network:
            return PayloadSource(NO_REGIONS, None, str(images), str(images), "Storing", picture_file=images.file)
        if self._kind.version_without_regions:
            log.info("The clip config needs no regions: if you train only that, --detector none is far quicker.")
        return _with_pictures(self._kind, photo_source(images, self._detector(training)), images)

    def _detector(self, training: Sequence[ImageEntry]) -> Detector:
        from vlp_jax.prepare.detr import DetrDetector  # They import JAX, which a plan does without.
        from vlp_jax.prepare.grid import GridDetector

        require_given_gpus()
        options = self._options
        if options.like:
            return Detector.from_features(recorded_features(options.like))
        name = options.detector_name()
        log.info("Loading the detector %s", name)
        if not is_dual_encoder(name):
            if options.grid is not None:
                raise UserError(f"--grid is for a CLIP or SigLIP, and {name} is neither. Omit it, or --detector.")
            return DetrDetector(name, options.region_settings(self._kind.region_count))
        if options.sets_boxes():
            raise UserError(f"{name} gives a grid, and {BOX_OPTIONS} are for boxes. Omit them, or use {DETR}.")
        detector = GridDetector(name, options.grid_settings())
        pictured = sorted(entry.name for entry in training if entry.has_image)
        samples = [self._images.file(pictured[n]) for n in evenly_spaced(len(pictured), _PICTURES_FOR_TAGS)]
        detector.learn_words((caption for entry in training for caption in entry.captions.values()), samples)
        if not detector.features.has_tags:
            log.warning(
                "The images get no tags or classes, since those are words of the training captions. "
                "To take them from a model or another data set, name that with --like."
            )
        return detector


class _FeatureFolder(ImageInputs):
    """The npz files below `folder`, matched to the images by name. `detector` says what made them."""

    def __init__(
        self, kind: RegionKind, annotations: Annotations, folder: Path, detector: str | None, settings: RegionSettings
    ) -> None:
        self._kind = kind
        self._folder = folder
        self._names = _captioned(annotations.entries)
        npz_files = _npz_files_in(folder)
        self._matches = match_files(list(dict.fromkeys(self._names)), npz_files)

        def load(name: str) -> Regions | str:
            return self._read_match(name, lambda file: features_or_reason(file, settings))

        samples = _first_readable(self._names, load)
        if not samples:
            first = next((name for name in self._names if self._matches[name]), self._names[0])
            raise UserError(
                f"No image has usable features in {folder}, which holds {some(npz_files, 2)}; the first is {first} "
                f"({load(first)}). docs/data.md says how such files are named, and what they hold."
            )
        self._extractor = FeatureFiles(_describe(samples, detector, settings))
        has_pictures = any(map(annotations.images.has, self._names[:100]))
        self._pictures = annotations.images if has_pictures else None

    def find(self, entries: Sequence[ImageEntry]) -> tuple[list[str], dict[str, str]]:
        names, skipped = _sift(entries, lambda name: bool(self._matches[name]), self._read)
        log.info("Found features for %d of the %d images in %s", len(names), len(self._names), self._folder)
        return names, skipped

    def glance(self, name: str) -> object:
        return self._read(name)

    def copies(self, names: Sequence[str]) -> list[Copies]:
        tables: list[Copies] = [archive_copies(names, self._file)]
        if self._pictures is not None:  # A detector on a GPU need not give two copies of a picture the same bits.
            tables.append(file_copies(names, self._pictures.file))
        return tables

    def source(self, training: Sequence[ImageEntry]) -> PayloadSource:
        pictures = None if self._pictures is None else str(self._pictures)
        source = region_source(self._extractor, self._file, str(self._folder.resolve()), pictures, read=self._read)
        return _with_pictures(self._kind, source, self._pictures)

    def _file(self, name: str) -> Path:
        return self._folder / self._matches[name][0]

    def _read(self, name: str) -> Regions | str:
        return self._read_match(name, self._extractor.read)

    def _read_match(self, name: str, read: Callable[[Path], Regions | str]) -> Regions | str:
        """Read the one file that fits an image. A reason names that file."""
        fitting = self._matches[name]
        if len(fitting) != 1:
            return f"several files fit: {some(fitting, 3)}" if fitting else NOT_FOUND
        regions = read(self._file(name))
        return f"{fitting[0]}: {regions}" if isinstance(regions, str) else regions


def photo_source(images: ImageFiles, extractor: FeatureExtractor[Any]) -> PayloadSource:
    """Return the source of the regions that `extractor` makes of pictures."""
    return region_source(extractor, images.file, origin=str(images), pictures=str(images))


def _with_pictures(kind: DataKind, source: PayloadSource, images: ImageFiles | None) -> PayloadSource:
    """Return a source that also gives the pictures themselves, if there are some and the kind keeps them."""
    if images is None or not kind.keeps_pictures:
        return source
    return dataclasses.replace(source, picture_file=images.file)


def _captioned(entries: Sequence[ImageEntry]) -> list[str]:
    return [entry.name for entry in entries if entry.captions and entry.has_image]


def _sift(
    entries: Sequence[ImageEntry], exists: Callable[[str], bool], read: Callable[[str], object]
) -> tuple[list[str], dict[str, str]]:
    """Return the names of the usable images, and why the others are not. `read` returns the reason for a bad file."""
    names: list[str] = []
    skipped = {}
    # Opening the files of a tiny set now keeps a damaged one from being all that a split is given.
    tiny = len(entries) <= _TINY_SET
    for entry in entries:
        if not entry.has_image:
            continue
        if not entry.captions:
            skipped[entry.name] = "no caption"
        elif not exists(entry.name):
            skipped[entry.name] = NOT_FOUND
        elif (tiny or not names) and isinstance(reason := read(entry.name), str):
            skipped[entry.name] = reason
        else:
            names.append(entry.name)
    return names, skipped


def _npz_files_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give --features the folder that holds the npz files.")
    names, _ = storable(files_below(folder))
    npz_files = [name for name in names if name.lower().endswith(".npz")]
    if not npz_files:
        raise UserError(f"{folder} holds no .npz files. Give --features the folder that has one for each image.")
    return npz_files


def _first_readable(names: Sequence[str], read: Callable[[str], Regions | str]) -> list[Regions]:
    readable = (regions for regions in map(read, names) if isinstance(regions, Regions))
    return list(itertools.islice(readable, _SAMPLES))


def _describe(samples: Sequence[Regions], detector: str | None, settings: RegionSettings) -> FeatureInfo:
    """Describe the features that most of the samples have."""
    shape = collections.Counter(map(width_and_classes, samples)).most_common(1)[0][0]
    if not detector:
        # Only UNITER's extractor states the boxes' sizes, and it runs the detector of the originals' weights.
        detector = ORIGINAL_DETECTOR if all(sample.sizes_R2 is not None for sample in samples) else UNNAMED_DETECTOR
        log.info("Taking these for features from %s. --features-name says otherwise.", detector)
    box_settings = {"conf_th": settings.conf_th, "min_bb": settings.min_bb, "max_bb": settings.max_bb}
    alike = [sample for sample in samples if width_and_classes(sample) == shape]
    return FeatureInfo(detector, *shape, box_settings).with_means(alike)
