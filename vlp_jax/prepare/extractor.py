"""Feature extractors, which turn pictures into regions."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

from vlp_jax.data.formats.embedded import File
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.feature_files import FeatureFiles

Loaded = TypeVar("Loaded")


class FeatureExtractor(Protocol[Loaded]):
    """What turns the file of each image into regions: a `Detector`, or the user's `FeatureFiles`.

    It works in two steps, so that threads can read files while a network runs on batches.
    """

    features: FeatureInfo  # It describes the regions that the extractor makes.
    activity: str  # The label of the progress bar.
    images_at_once: int  # So many give every device a batch.

    def read(self, file: File) -> Loaded | str:
        """Return what `stream` needs of a file, or in a few words why it cannot be used. Threads call this."""

    def stream(self, images: Iterable[tuple[int, Loaded]]) -> Iterator[tuple[int, Regions]]:
        """Yield the regions of each numbered image with its number, in any order."""


def extractor_for(features: FeatureInfo) -> FeatureExtractor[Any]:
    """Return the extractor of the regions that a data set holds, or that a model was trained on.

    It reads pictures if `features.from_photos`, and otherwise npz files.
    """
    return Detector.from_features(features) if features.from_photos else FeatureFiles.from_features(features)
