"""The dual encoder protocol, and the one builder that writes an index with any dual encoder.

The model says what a source holds, as `IndexContents` whose vectors are computed while they are written. So memory
does not grow with the vectors. The builder does the rest: checks, the files, and publishing all or nothing.
"""

import abc
import dataclasses
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from vlp_jax import outputs
from vlp_jax.console import log
from vlp_jax.data.clips.original import Channels
from vlp_jax.data.formats.reading import read_sentences
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import partial_folder
from vlp_jax.errors import UserError
from vlp_jax.inference import storage
from vlp_jax.inference.index import Index
from vlp_jax.inference.predictor import Predictor, checked_texts
from vlp_jax.inference.storage import IndexedSplit, IndexManifest, VectorBatch, VectorTable
from vlp_jax.weights.folder import save_model


@dataclasses.dataclass(frozen=True)
class IndexRequest:
    """What a caller wants indexed."""

    source: str  # a folder or a data set
    out: Path
    splits: Sequence[str]  # of a data set; none stands for all
    sentences: Sequence[str]  # further captions, which belong to no image
    channels: Channels | None  # the colour order of pickled clips

    def work_folder(self) -> Path:
        """Return the place for slow work on photos. It is apart from the index's draft, so it outlasts a failure."""
        begun = Path(f"{self.out.resolve()}.photos")
        return begun if partial_folder(begun).exists() else outputs.work_folder(self.out, ".photos")


@dataclasses.dataclass(frozen=True)
class TableContents:
    """The vectors and records of the images, or of the captions. Each is read once, the vectors first."""

    vectors: Iterable[VectorBatch]  # in any order
    records: Iterable[Any]  # in the order of the rows: an image's name, or a caption's text and its image's name

    @classmethod
    def streamed(cls, rows: Iterable[tuple[Any, np.ndarray]]) -> Self:
        """Return the contents for pairs of a record and its vector, whose number need not be known beforehand."""
        records = []

        def vectors() -> Iterator[VectorBatch]:
            for number, (record, vector_D) in enumerate(rows):
                records.append(record)
                yield [number], vector_D[None]

        return cls(vectors(), records)


@dataclasses.dataclass(frozen=True)
class IndexContents:
    """What a dual encoder makes of a source."""

    images: TableContents
    captions: TableContents
    features: FeatureInfo  # how the images were read
    pictures: Path | None  # the folder of their files
    # The rest is for re-ranking, which reads the images' regions again.
    splits: Sequence[IndexedSplit] = ()
    data: str | None = None  # the data set that has the regions, or else
    regions: Path | None = None  # the request's work folder, which moves into the index


class DualEncoder(Predictor):
    """A model that gives vectors for texts, and for pictures or clips. Their inner product is their score."""

    reads_clips: ClassVar[bool] = False
    width: int  # of a vector

    @abc.abstractmethod
    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Return a float32 vector for each text."""

    @abc.abstractmethod
    def embed_media(self, media: Iterable[Any], /) -> np.ndarray:
        """Return a float32 vector for each picture, or for each clip if the model reads those."""

    @abc.abstractmethod
    def index_contents(self, request: IndexRequest) -> IndexContents:
        """Open and check a source, and return what its index is to hold."""

    def index(
        self,
        source: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        splits: Sequence[str] = (),
        captions: str | os.PathLike[str] | Sequence[str] = (),
        approximate: bool = False,
        channels: Channels | None = None,
    ) -> Index:
        """Index a folder, or a data set with its captions. `captions` adds sentences, or a file of them."""
        if not isinstance(source, str | os.PathLike):
            raise UserError(f"The source is a {type(source).__name__}. Give the path of a folder or a data set.")
        if channels and not self.reads_clips:
            raise UserError(f"--channels is for clips, and {self.name} reads photos. Remove it.")
        folder = Path(out).expanduser()
        outputs.require_vacant(folder)
        if approximate:
            storage.require_faiss()
        if isinstance(splits, str):
            splits = [splits]
        if isinstance(captions, str | os.PathLike):
            captions = read_sentences(Path(captions))
        request = IndexRequest(os.fspath(source), folder, splits, checked_texts(captions), channels)
        _write_index(self, request, approximate=approximate)
        return Index(folder)


def _write_index(encoder: DualEncoder, request: IndexRequest, *, approximate: bool) -> None:
    contents = encoder.index_contents(request)
    with outputs.staged(request.out) as draft:
        save_model(encoder.model, draft / storage.MODEL)  # First, to learn early whether it can be written.
        images = _write_table(encoder, draft, storage.IMAGES, contents.images)
        if not images.count:
            noun, example = ("video", "MP4s") if encoder.reads_clips else ("picture", "JPEGs")
            raise UserError(f"No {noun} in {request.source} can be read. Give files such as {example}.")
        captions = _write_table(encoder, draft, storage.CAPTIONS, contents.captions)
        for table in (images, captions):
            if approximate and table.count:
                storage.write_graph(table)
        IndexManifest(
            width=encoder.width,
            images=images.count,
            captions=captions.count,
            data=contents.data,
            splits=list(contents.splits),
            features=contents.features,
            pictures=str(contents.pictures) if contents.pictures else None,
        ).save(draft)
        if contents.regions:
            _link_folder(contents.regions, draft / storage.PHOTOS)
    if contents.regions:  # Only now, so that no failure costs the detector's work.
        shutil.rmtree(contents.regions)
    noun = "clips" if encoder.reads_clips else "images"
    log.info(f"Wrote {request.out}: {images.count:,} {noun} and {captions.count:,} captions.")


def _write_table(encoder: DualEncoder, folder: Path, name: str, contents: TableContents) -> VectorTable:
    def finite_vectors() -> Iterator[VectorBatch]:
        for numbers, vectors_ND in contents.vectors:
            if not np.isfinite(vectors_ND).all():
                raise UserError(f"{encoder.name} gives NaN for some {name}. Check its weights and the data.")
            yield numbers, vectors_ND

    table = VectorTable(folder, name, count=0, width=encoder.width)
    table.write_vectors(finite_vectors())
    table.write_records(contents.records)
    return table


def _link_folder(source: Path, target: Path) -> None:
    """Copy a folder, without using more space if the file system has hard links."""
    for folder, _, names in os.walk(source):
        copy = target / Path(folder).relative_to(source)
        copy.mkdir()
        for name in names:
            try:
                os.link(Path(folder, name), copy / name)
            except OSError:
                shutil.copyfile(Path(folder, name), copy / name)
