"""Detectors, which are the feature extractors that run a network on pictures, and the choice among them."""

import abc
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from vlp_jax import files
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.errors import UserError
from vlp_jax.prepare.images import image_or_reason
from vlp_jax.prepare.options import GridSettings, RegionSettings


class Detector(abc.ABC):
    """A `FeatureExtractor` that reads pictures: a `GridDetector` or a `DetrDetector`."""

    features: FeatureInfo
    settings: GridSettings | RegionSettings
    activity: str
    images_at_once: int

    @staticmethod
    def from_features(features: FeatureInfo) -> "Detector":
        """Return the detector that made the regions of a data set, or those that a model was trained on."""
        from vlp_jax.prepare.detr import DetrDetector  # They import JAX, which a plan does without.
        from vlp_jax.prepare.grid import GridDetector
        from vlp_jax.prepare.tags import TagWords

        features.require_from_photos()
        detector: Detector
        if features.grid is None:
            detector = DetrDetector(features.kind, RegionSettings.of(features.settings))
        else:
            detector = GridDetector(features.kind, GridSettings(features.grid), TagWords.of(features.settings))
        if not detector.features.is_like(features):
            raise UserError(f"{features.kind} has changed since the features were made. Restore the earlier weights.")
        return detector

    @abc.abstractmethod
    def stream(self, images: Iterable[tuple[int, Image.Image]]) -> Iterator[tuple[int, Regions]]:
        """Yield the regions of each numbered image with its number, in any order."""

    def read(self, file: File) -> Image.Image | str:
        """Return a picture at the detector's size, or the reason why it cannot be read."""
        return image_or_reason(file, self.settings.size)

    def regions(self, images: Iterable[Image.Image]) -> list[Regions]:
        """Return the regions of each image, in order. They do not depend on the other images."""
        by_number = dict(self.stream(enumerate(images)))
        return [by_number[number] for number in range(len(by_number))]

    def warm_up(self) -> None:
        """Compile for every picture and for any number of them, by reading blank ones."""
        for count in {1, 2, self.images_at_once}:
            self.regions([Image.new("RGB", (1, 1))] * count)


def is_dual_encoder(name: str) -> bool:
    """Return whether `--detector` names a CLIP or SigLIP, or a run of ours. Anything else is opened as a DETR."""
    from vlp_jax.train.checkpoint.loading import split_checkpoint
    from vlp_jax.weights.folder import has_card
    from vlp_jax.weights.sources import CONFIG, file_finder

    if has_card(split_checkpoint(name)[0]):
        return True
    config = file_finder(name)(CONFIG)
    return config is not None and files.read_options(config).get("model_type") in ("clip", "siglip", "siglip2")


def recorded_features(name: str) -> FeatureInfo:
    """Return how the regions of a data set were made, or those that a model was trained on. `--like` names it."""
    from vlp_jax.data.store import Dataset, is_prepared
    from vlp_jax.train.checkpoint.loading import split_checkpoint
    from vlp_jax.weights.folder import has_card, read_card

    folder: Path = split_checkpoint(name)[0]
    features = None
    if has_card(folder):
        features = read_card(folder).features
    elif is_prepared(folder):
        features = Dataset(folder).features
    if features is None or not features.from_photos:
        raise UserError(
            f"--like is {name}, which has no regions that `vlp-jax prepare` made from pictures. "
            "Give such a data set, or a model that was trained on one."
        )
    return features
