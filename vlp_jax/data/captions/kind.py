"""The data kind of pictures with captions. `data/corpus.py` opens it, and `data/demo.py` is its synthetic data."""

from pathlib import Path

from vlp_jax.data import demo as shapes
from vlp_jax.data.captions.reading import read_captions
from vlp_jax.data.data_kind import RegionKind
from vlp_jax.data.formats.entries import Annotations
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.store import FIRST_VERSION, Dataset


class CaptionKind(RegionKind):
    """Pictures with captions. An example has regions and no details."""

    name = "captions"
    contents = "captions"
    noun = "image"
    version = FIRST_VERSION
    config = "pretrain"
    demo = shapes.SHAPES
    demo_folder = "shapes-1"

    def read(self, source: RecordSource, images: Path | None) -> Annotations:
        return read_captions(source, images)

    def training_flags(self, dataset: Dataset) -> list[str]:
        return [] if dataset.features.classes else ["--config.tasks.mrckl=0"]

    def write_demo(self, out: Path) -> None:
        self.write(out, shapes.FEATURES, shapes.invent_splits(), job=self.demo)


KIND = CaptionKind()
