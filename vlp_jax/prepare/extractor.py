"""Feature extractors, which turn pictures into regions, and the table of them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.prepare.feature_files import FeatureFiles
from vlp_jax.prepare.input_files import File
from vlp_jax.prepare.options import RegionSettings

if TYPE_CHECKING:
    from vlp_jax.prepare.detector import Detector

Loaded = TypeVar("Loaded")


class FeatureExtractor(Protocol[Loaded]):
    """What turns the file of each image into regions: a network such as `Detector`, or the user's `FeatureFiles`.

    It works in two steps, so that threads can read files while a network runs on batches.
    """

    features: FeatureInfo  # It describes the regions that the extractor makes.
    activity: str  # The label of the progress bar.

    def read(self, file: File) -> Loaded | str:
        """Return what `stream` needs of a file, or in a few words why it cannot be used. Threads call this."""

    def stream(self, images: Iterable[tuple[int, Loaded]]) -> Iterator[tuple[int, Regions]]:
        """Yield the regions of each numbered image with its number, in any order."""


def _networks() -> "list[type[Detector]]":
    """Return the extractors that run a network, in the order in which they are asked whether a model is theirs.

    Each has the constructor of `Detector`, and its class methods `accepts` and `from_features`.
    """
    from vlp_jax.prepare.detector import Detector  # It imports JAX, which a plan does without.

    return [Detector]


def load_extractor(name: str, settings: RegionSettings) -> FeatureExtractor[Any]:
    """Return the extractor that runs the model in the folder, or with the hub name, `name`."""
    return _network_for(name)(name, settings)


def extractor_for(features: FeatureInfo) -> FeatureExtractor[Any]:
    """Return the extractor of the regions that a data set holds, or that a model was trained on.

    It reads pictures if `features.from_photos`, and otherwise npz files.
    """
    if features.from_photos:
        return _network_for(features.kind).from_features(features)
    return FeatureFiles.from_features(features)


def _network_for(name: str) -> "type[Detector]":
    return next(network for network in _networks() if network.accepts(name))
