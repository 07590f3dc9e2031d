"""An index on disk: its manifest, and a table each of images and of captions.

An index of version 1 holds these files. Its HNSW graphs have 32 links.

- `index.json`: `format` (`vlp_jax.index`), `version`, `width`, the numbers of `images` and `captions`, `features` (as
  in a data set), `pictures` (their folder), `data` (the data set's path or null), and its `splits`, each with `name`,
  `images` and `fingerprint`.
- `model/`: A model folder.
- `images.f32`, `captions.f32`: Little-endian float32 rows, without a header. The second exists only if there are
  captions.
- `images.array_record`, `captions.array_record`: In the same order, in msgpack: an image's name; a caption's text and
  its image's name or nil.
- `photos/`: For an index of photos, their regions as a data set with the one split `all`.
- `images.faiss`, `captions.faiss`: The graphs of `--approximate`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import msgpack
import numpy as np
import pydantic
from array_record.python.array_record_module import ArrayRecordReader

from vlp_jax import files
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import write_records
from vlp_jax.errors import UserError
from vlp_jax.metrics.retrieval import nearest

FORMAT_VERSION = 1
MANIFEST, MODEL, PHOTOS = "index.json", "model", "photos"
IMAGES, CAPTIONS = "images", "captions"
ALL_REGIONS = 1000  # Fingerprints are taken with this limit, so that they do not depend on a model's.
_RECORDS_AT_ONCE = 65536
_LINKS, _EF_CONSTRUCTION, _EF_SEARCH = 32, 200, 128  # of the HNSW graph for approximate search

VectorBatch = tuple[Iterable[int], np.ndarray]  # row numbers, and a vector for each


@dataclasses.dataclass(frozen=True)
class IndexedSplit:
    """A split of the indexed data set. Its fingerprint tells whether that data has changed since."""

    name: str
    images: int
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class IndexManifest:
    """The contents of index.json."""

    width: int
    images: int
    captions: int
    data: str | None  # where the images' regions are; None for the index's own folder of them
    splits: list[IndexedSplit]  # in the order of the vectors
    features: FeatureInfo
    pictures: str | None

    def save(self, folder: Path) -> None:
        files.write_json(folder / MANIFEST, files.format_stamp("index", FORMAT_VERSION) | dataclasses.asdict(self))


def read_manifest(folder: Path) -> IndexManifest:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not an index: it has no {MANIFEST}. Make one with `vlp-jax index`.")
    fields = files.read_json_object(folder / MANIFEST)
    files.check_format(fields, "index", FORMAT_VERSION, folder / MANIFEST)
    try:
        return pydantic.TypeAdapter(IndexManifest).validate_python(fields)
    except pydantic.ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise _damaged(folder / MANIFEST, f"at {place}") from error


@dataclasses.dataclass
class VectorTable:
    """The table of an index's images, or of its captions: a vector and a record for each."""

    folder: Path
    name: str
    count: int  # It grows as vectors are written.
    width: int

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.name}.{suffix}"

    def write_vectors(self, batches: Iterable[VectorBatch]) -> None:
        """Write vectors to their rows, in any order. A table without any has no file of them.

        They are not written through a memory map, which would die of SIGBUS on a full disk.
        """
        with self.file("f32").open("wb") as file:
            for numbers, vectors_ND in batches:
                for number, vector_D in zip(map(int, numbers), np.asarray(vectors_ND, "<f4"), strict=True):
                    file.seek(4 * self.width * number)
                    file.write(vector_D.tobytes())
                    self.count = max(self.count, number + 1)
        if not self.count:
            self.file("f32").unlink()

    def write_records(self, records: Iterable[Any]) -> None:
        write_records(self.file("array_record"), map(msgpack.packb, records), group_size=256)

    @functools.cached_property
    def vectors(self) -> np.ndarray:
        """All vectors, mapped from their file."""
        path = self.file("f32")
        size = 4 * self.count * self.width
        if not path.is_file() or path.stat().st_size != size:
            raise _damaged(path, f"it should have {size:,} bytes")
        return np.asarray(np.memmap(path, "<f4", "r", shape=(self.count, self.width)))

    def records(self, numbers: Sequence[int]) -> list[Any]:
        try:
            return [msgpack.unpackb(record) for record in self._reader.read(list(numbers))] if numbers else []
        except (RuntimeError, IndexError, ValueError) as error:
            raise _damaged(self.file("array_record"), str(error)) from error

    def all_records(self) -> Iterator[Any]:
        for start in range(0, self.count, _RECORDS_AT_ONCE):
            yield from self.records(range(start, min(self.count, start + _RECORDS_AT_ONCE)))

    def nearest(self, query_D: np.ndarray, count: int, *, approximate: bool) -> tuple[list[int], list[float]]:
        """Return the numbers and scores of the rows with the largest inner products, the best first."""
        if not approximate:
            number_K, score_K = nearest(query_D, self.vectors, count)
            return number_K.tolist(), score_K.tolist()
        self._graph.hnsw.efSearch = max(_EF_SEARCH, 2 * count)
        score_1K, number_1K = self._graph.search(query_D[None], count)
        filled_1K = number_1K >= 0
        return number_1K[filled_1K].tolist(), score_1K[filled_1K].tolist()

    @functools.cached_property
    def _reader(self) -> ArrayRecordReader:
        return ArrayRecordReader(bytes(self.file("array_record")), "readahead_buffer_size:0,max_parallelism:0")

    @functools.cached_property
    def _graph(self) -> Any:
        path = self.file("faiss")
        if not path.is_file():
            raise UserError(f"{self.folder} has no graph for approximate search. Index again with --approximate.")
        try:
            return require_faiss().read_index(str(path))
        except RuntimeError as error:
            raise UserError(f"{path} is damaged. Copy the index again, or search exactly.") from error


def write_graph(table: VectorTable) -> None:
    """Build and write the graph for approximate search among a table's vectors."""
    faiss = require_faiss()
    graph = faiss.IndexHNSWFlat(table.width, _LINKS, faiss.METRIC_INNER_PRODUCT)
    graph.hnsw.efConstruction = _EF_CONSTRUCTION
    graph.add(table.vectors)
    with table.file("faiss").open("wb") as file:  # Given a path, FAISS would not raise an OSError for a full disk.
        faiss.write_index(graph, faiss.PyCallbackIOWriter(file.write))


def require_faiss() -> ModuleType:
    try:
        import faiss
    except ImportError as error:
        raise UserError("Approximate search needs the faiss extra. Run pip install '.[faiss]'.") from error
    return faiss


def _damaged(path: Path, reason: str) -> UserError:
    return UserError(f"{path} is missing or damaged ({reason}). Copy the index again, or make it again.")
