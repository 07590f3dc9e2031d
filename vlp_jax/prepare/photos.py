"""Data sets from pictures, through the detector."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from vlp_jax.console import log
from vlp_jax.data.formats.entries import Annotations, ImageEntry, ImageFiles
from vlp_jax.data.formats.folder import IMAGE_FILE, ImageFolder, files_below
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare.build import FeatureSource, load_ahead, write_dataset
from vlp_jax.prepare.images import UnreadableImageError, read_image
from vlp_jax.prepare.input_files import file_copies, pick_files, storable
from vlp_jax.prepare.options import RegionSettings, SplitSettings
from vlp_jax.prepare.plan import DatasetPlan, divide_images, kind_of, sift, writer_from

if TYPE_CHECKING:
    from vlp_jax.prepare.detector import Detector  # It imports JAX, which a plan does without.

ALL = "all"  # the one split of a data set without captions
_GLANCE = 32  # pixels, when the question is only whether a file can be read


def plan_photos(
    annotations: Annotations, detector_name: str, settings: RegionSettings, splitting: SplitSettings
) -> DatasetPlan:
    """Plans a data set of captions or posts whose pictures go through the detector."""
    entries, images = annotations.entries, annotations.images
    present, skipped = sift(entries, images.has, functools.partial(_load, images, _GLANCE))
    if not present:
        first = next(entry for entry in entries if entry.captions and entry.has_image)
        otherwise = ", or take the text alone with --no-images" if first.posts else ""
        raise UserError(
            f"None of the images can be read from {images}; the first is {first.name} "
            f"({skipped[first.name]}). Give the folder that the names start from with --images{otherwise}."
        )
    log.info("Found %d of the %d images in %s", len(present), sum(entry.has_image for entry in entries), images)
    copies = file_copies((entry.name for entry in present), images.file)
    splits = divide_images(present, entries, splitting, [copies])

    def source() -> FeatureSource:
        from vlp_jax.prepare.detector import Detector

        log.info("Loading the detector %s", detector_name)
        return photo_source(images, Detector(detector_name, settings))

    return DatasetPlan(kind_of(entries), splits, skipped, writer_from(source))


def prepare_photos(folder: Path, out: Path, features: FeatureInfo, max_regions: int) -> Dataset:
    """Every picture below `folder`, with features of the given kind and no captions, in the split `ALL`."""
    from vlp_jax.prepare.detector import Detector

    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the pictures.")
    images = ImageFolder(folder)
    names, skipped = storable(pick_files(folder, files_below(folder), IMAGE_FILE, "pictures"))
    if not names:
        raise UserError(f"{folder} holds no pictures, such as .jpg or .png files, at any depth. Give another folder.")
    if all(isinstance(_load(images, _GLANCE, name), str) for name in names):
        raise UserError(
            f"None of the pictures in {folder} can be read; the first is {names[0]} "
            f"({_load(images, _GLANCE, names[0])}). Convert them to JPEG or PNG."
        )
    log.info("Found %d pictures in %s. Loading the detector %s", len(names), folder, features.kind)
    source = photo_source(images, Detector.from_features(features), max_regions)
    return write_dataset({ALL: [ImageEntry(name, ALL, {}) for name in names]}, skipped, source, out)


def photo_source(images: ImageFiles, detector: "Detector", max_regions: int | None = None) -> FeatureSource:
    def regions(names: Sequence[str]) -> Iterator[tuple[int, Regions | str]]:
        unreadable = {}

        def readable() -> Iterator[tuple[int, Image.Image]]:
            for number, image in enumerate(load_ahead(functools.partial(_load, images, detector.settings.size), names)):
                if isinstance(image, str):
                    unreadable[number] = image
                else:
                    yield number, image

        for number, found in detector.stream(readable()):
            yield number, found.first(max_regions or len(found))
        yield from unreadable.items()

    origin = f"{images}, {max_regions} regions" if max_regions else str(images)
    return FeatureSource(
        detector.features, regions, origin, pictures=str(images), activity="Detecting", file=images.file
    )


def _load(images: ImageFiles, size: int, name: str) -> Image.Image | str:
    """The picture, or the reason why it cannot be had."""
    try:
        return read_image(images.file(name), size)
    except UnreadableImageError as error:
        return str(error)
