"""The data kind of pictures with captions.

`data/corpus.py` opens its regions and `pictures.py` its pictures. `data/demo.py` is its synthetic data.
"""

from collections.abc import Iterable
from pathlib import Path

from vlp_jax.data import demo as shapes
from vlp_jax.data.captions.reading import read_captions
from vlp_jax.data.data_kind import OptionGroup, RegionKind
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.store import FIRST_VERSION, Dataset


class CaptionKind(RegionKind):
    """Pictures with captions. An example has its picture, its regions or both, and no details."""

    name = "captions"
    contents = "captions"
    noun = "image"
    option_groups: tuple[OptionGroup, ...] = (*RegionKind.option_groups, "no_detector")
    version = FIRST_VERSION
    version_without_regions = 5
    keeps_pictures = True
    config = "pretrain"
    demo = shapes.SHAPES
    demo_folder = "shapes-1"

    def read(self, source: RecordSource, images: Path | None) -> Annotations:
        return read_captions(source, images)

    def config_for(self, dataset: Dataset, entries: Iterable[ImageEntry]) -> str:
        return "clip" if _has_pictures(dataset) else self.config

    def training_flags(self, dataset: Dataset) -> list[str]:
        return [] if _has_pictures(dataset) or dataset.features.classes else ["--config.tasks.mrckl=0"]

    def write_demo(self, out: Path, path: str) -> None:
        self.write(out, shapes.FEATURES, shapes.invent_splits(), job=path)


KIND = CaptionKind()


def _has_pictures(dataset: Dataset) -> bool:
    """Return whether most examples of each split have their picture. With `--features`, some may lack it."""
    return all(2 * split.picture_count > len(split) for split in dataset.splits.values())
