"""An index on disk: its manifest, and a table each of images and of captions.

An index of version 2 holds these files. An update writes a table that changes under a new name, such as `images-3`,
and then replaces the manifest. So the manifest always names whole tables.

- `index.json`: `format` (`vlp_jax.index`), `version`, and the fields of `IndexManifest`.
- `model/`: A model folder, unless the manifest names a hub model.
- `TABLE.f32`: Little-endian float32 rows, without a header. A table without rows has no files.
- `TABLE.array_record`: In the same order, in msgpack: an image's name; a caption's text and its image's name or nil.
- `TABLE.faiss`: The HNSW graph of `--approximate`, with 32 links.
- `images-N.items`: In msgpack, a list of the fields of each `Item`. Only an update reads it.
- `images-N.regions`: If a model on regions has indexed a folder, an ArrayRecord file of each row's regions.
- `skipped.csv`: What could not be read, and why.
- `.lock`: An empty file, which a writer locks.

Version 1 has the tables `images` and `captions` without items, and always a `model/`. Its `index.json` has `width`, the
numbers of `images` and `captions`, `features`, `pictures`, `data` (the data set's path) and `splits`. If `data` is
null, the regions are in `photos/`, as a data set with the one split `all`.
"""

import contextlib
import dataclasses
import functools
import json
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, NamedTuple

import msgpack
import numpy as np
import pydantic
from array_record.python.array_record_module import ArrayRecordReader

from vlp_jax import extras, files, outputs
from vlp_jax.data.clips.frames import FRAME_FEATURES
from vlp_jax.data.clips.original import Channels
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import write_records
from vlp_jax.errors import UserError
from vlp_jax.metrics.retrieval import nearest

FORMAT_VERSION = 2
MANIFEST, MODEL, LOCK = "index.json", "model", ".lock"
IMAGES, CAPTIONS = "images", "captions"
ALL_REGIONS = 1000  # Fingerprints are taken with this limit, so that they do not depend on a model's.
_TABLE_FILE = re.compile(r"((?:images|captions)-\d+)\.(f32|array_record|faiss|items|regions)")
_RECORDS_AT_ONCE = 65536
_LINKS, _EF_CONSTRUCTION, _EF_SEARCH = 32, 200, 128  # of the HNSW graph for approximate search

Medium = Literal["pictures", "videos", "npz files"]


@dataclasses.dataclass(frozen=True)
class IndexedSplit:
    """A split of the indexed data set. Its fingerprint tells whether that data has changed since."""

    name: str
    images: int
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class SourceInfo:
    """What an index records of the folder or data set that it was made from."""

    location: str  # an absolute path, or a demo's name
    is_data_set: bool
    media: list[Medium]  # what the model reads of it
    pictures: str | None  # the folder that the images' names start from
    features: FeatureInfo | None = None  # how the regions were made, for a model that reads those
    clip_seconds: float | None = None  # the length that videos are cut to
    chosen_splits: list[str] = dataclasses.field(default_factory=list)  # by --split; none stands for all
    channels: Channels | None = None
    region_splits: list[IndexedSplit] = dataclasses.field(default_factory=list)  # in the order of the rows


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """The name of a table's files, and its number of rows."""

    name: Annotated[str, pydantic.Field(pattern=r"^(images|captions)(-[0-9]+)?$")]
    count: pydantic.NonNegativeInt = 0


@dataclasses.dataclass(frozen=True)
class IndexManifest:
    """The contents of index.json."""

    width: pydantic.PositiveInt
    hub_model: str | None  # as NAME@COMMIT; None if the index has a copy of its model
    model_id: str  # the model's `identity`
    source: SourceInfo
    images: TableInfo = TableInfo(IMAGES)
    captions: TableInfo = TableInfo(CAPTIONS)
    has_regions: bool = False
    approximate: bool = False  # whether the tables have graphs
    updates: int = 0  # how often it has been written, which numbers the new tables
    model_kind: str = ""  # the model's family, where it is known, with which a search starts sooner
    version: int = FORMAT_VERSION

    def model_name(self, folder: Path) -> str:
        """Return the name that loads the model of the index in `folder`."""
        return self.hub_model or str(folder / MODEL)

    def save(self, folder: Path) -> None:
        """Put the manifest in place. The tables' names reach the disk before it, and it before any are removed."""
        fields = files.format_stamp("index", self.version) | dataclasses.asdict(self)
        files.flush(folder)
        files.write_text(folder / MANIFEST, json.dumps(fields, indent=2) + "\n", durable=True)
        files.flush(folder)


class Item(NamedTuple):
    """A file of the indexed folder, or an example of the data set. It has a row for each of its `fragments`."""

    name: str
    stamp: str  # It differs once the item has been touched.
    digest: str  # It differs once the item's bytes do.
    fragments: Sequence[str]  # What each row adds to the name: nothing for a picture, and such as "#t=0,8" for a clip.
    fault: str | None = None  # Why it lacks some rows, or all.


def read_manifest(folder: Path) -> IndexManifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(f"{folder} is not an index: it has no {MANIFEST}. Make one with `vlp-jax index`.")
    fields = files.read_json_object(path)
    files.check_format(fields, "index", FORMAT_VERSION, path)
    try:
        if fields["version"] == 1:
            fields = _from_version_1(fields, folder)
        return pydantic.TypeAdapter(IndexManifest).validate_python(fields)
    except (KeyError, TypeError) as error:
        raise _damaged(path, f"at {error}") from error
    except pydantic.ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise _damaged(path, f"at {place}") from error


def _from_version_1(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    source = {
        "location": fields["data"] or str(folder / "photos"),
        "is_data_set": True,
        "media": ["videos" if fields["features"]["kind"] == FRAME_FEATURES else "pictures"],
        "pictures": fields["pictures"],
        "features": fields["features"],
        "region_splits": fields["splits"],
    }
    tables = {name: {"name": name, "count": fields[name]} for name in (IMAGES, CAPTIONS)}
    approximate = (folder / f"{IMAGES}.faiss").is_file()
    return fields | tables | {"source": source, "hub_model": None, "model_id": "", "approximate": approximate}


@dataclasses.dataclass(frozen=True)
class TableFiles:
    """The files of one table, as a writer sees them."""

    folder: Path
    name: str
    width: int

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.name}.{suffix}"

    def write_vectors(self, vectors: Iterable[np.ndarray]) -> None:
        """Write the rows in order. They are not written through a memory map, which dies of SIGBUS on a full disk."""
        with self._writing("f32") as draft, draft.open("wb") as file:
            for vector_D in vectors:
                file.write(np.asarray(vector_D, "<f4").reshape(self.width).tobytes())

    def write_records(self, records: Iterable[Any]) -> None:
        with self._writing("array_record") as draft:
            write_records(draft, map(msgpack.packb, records), group_size=256)

    def write_regions(self, encoded_regions: Iterable[bytes]) -> None:
        with self._writing("regions") as draft:
            write_records(draft, encoded_regions, group_size=1)

    def write_items(self, items: Iterable[Item]) -> None:
        with self._writing("items") as draft, draft.open("wb") as file:
            file.writelines(map(msgpack.packb, items))

    def write_graph(self) -> None:
        """Build and write the graph for approximate search among the vectors."""
        faiss = require_faiss()
        graph = faiss.IndexHNSWFlat(self.width, _LINKS, faiss.METRIC_INNER_PRODUCT)
        graph.hnsw.efConstruction = _EF_CONSTRUCTION
        graph.add(np.memmap(self.file("f32"), "<f4", "r").reshape(-1, self.width))
        # Given a path, FAISS would not raise an OSError for a full disk.
        with self._writing("faiss") as draft, draft.open("wb") as file:
            faiss.write_index(graph, faiss.PyCallbackIOWriter(file.write))

    @contextlib.contextmanager
    def _writing(self, suffix: str) -> Iterator[Path]:
        """Yield a draft of one file, which is on the disk before it gets its name."""
        with outputs.staged(self.file(suffix)) as draft:
            yield draft
            files.flush(draft)


class VectorTable:
    """The table of an index's images, or of its captions: a vector and a record for each.

    It opens its files at once. So it stays whole when an update removes them.
    """

    def __init__(self, folder: Path, info: TableInfo, width: int, *, graph: bool, regions: bool = False) -> None:
        self.files = TableFiles(folder, info.name, width)
        self.count = info.count
        self.vectors = np.zeros((0, width), np.float32)
        self._readers: dict[str, ArrayRecordReader] = {}
        self._graph_bytes: mmap.mmap | None = None
        if not self.count:
            return
        self.vectors = self._map_vectors()
        for suffix in ("array_record", "regions") if regions else ("array_record",):
            with self._naming_damage(suffix):
                options = "readahead_buffer_size:0,max_parallelism:0"
                self._readers[suffix] = ArrayRecordReader(bytes(self.files.file(suffix)), options)
        if graph:  # Exact search does without it.
            with contextlib.suppress(FileNotFoundError, ValueError), self.files.file("faiss").open("rb") as file:
                self._graph_bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def records(self, numbers: Sequence[int]) -> list[Any]:
        if not numbers:
            return []
        with self._naming_damage("array_record"):
            return [msgpack.unpackb(record) for record in self._readers["array_record"].read(list(numbers))]

    def all_records(self) -> Iterator[Any]:
        for start in range(0, self.count, _RECORDS_AT_ONCE):
            yield from self.records(range(start, min(self.count, start + _RECORDS_AT_ONCE)))

    def encoded_regions(self, number: int) -> bytes:
        with self._naming_damage("regions"):
            return self._readers["regions"].read([number])[0]

    def regions(self, number: int) -> Regions:
        return Regions.decode(self.encoded_regions(number))

    def items(self) -> list[Item]:
        """Return what the rows of a table of images were made from."""
        if not self.count:
            return []
        with self._naming_damage("items"), self.files.file("items").open("rb") as file:
            items = [Item(*fields) for fields in msgpack.Unpacker(file, use_list=False)]
            if sum(len(item.fragments) for item in items) != self.count:
                raise ValueError(f"it should list {self.count:,} rows")
        return items

    @contextlib.contextmanager
    def row_reader(self) -> Iterator[Callable[[int], np.ndarray]]:
        """Yield a function that reads one row. Rows that were read through `vectors` would stay in memory."""
        size = 4 * self.files.width
        if not self.count:
            yield self.vectors.__getitem__
            return
        with self.files.file("f32").open("rb") as file:
            yield lambda number: np.frombuffer(os.pread(file.fileno(), size, size * number), "<f4")

    def nearest(self, query_D: np.ndarray, count: int, *, approximate: bool) -> tuple[list[int], list[float]]:
        """Return the numbers and scores of the rows with the largest inner products, the best first."""
        if not approximate:
            number_K, score_K = nearest(query_D, self.vectors, count)
            return number_K.tolist(), score_K.tolist()
        self._graph.hnsw.efSearch = max(_EF_SEARCH, 2 * count)
        score_1K, number_1K = self._graph.search(query_D[None], count)
        filled_1K = number_1K >= 0
        return number_1K[filled_1K].tolist(), score_1K[filled_1K].tolist()

    def _map_vectors(self) -> np.ndarray:
        path = self.files.file("f32")
        size = 4 * self.count * self.files.width
        with self._naming_damage("f32"):
            if path.stat().st_size != size:
                raise ValueError(f"it should have {size:,} bytes")
            return np.asarray(np.memmap(path, "<f4", "r", shape=(self.count, self.files.width)))

    @functools.cached_property
    def _graph(self) -> Any:
        if self._graph_bytes is None:
            raise UserError(f"{self.files.folder} has no graph for approximate search. Index again with --approximate.")
        faiss = require_faiss()
        self._graph_bytes.seek(0)
        try:
            graph = faiss.read_index(faiss.PyCallbackIOReader(self._graph_bytes.read))
        except RuntimeError as error:
            raise UserError(
                f"{self.files.file('faiss')} is damaged. Copy the index again, or search exactly."
            ) from error
        self._graph_bytes.close()
        return graph

    @contextlib.contextmanager
    def _naming_damage(self, suffix: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise _damaged(self.files.file(suffix), "it is not there") from error
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise _damaged(self.files.file(suffix), str(error)) from error


class Snapshot(NamedTuple):
    """An index as it was at one moment."""

    manifest: IndexManifest
    images: VectorTable
    captions: VectorTable

    @classmethod
    def of(cls, folder: Path, manifest: IndexManifest) -> "Snapshot":
        """Open the tables that a manifest names."""
        width, graph = manifest.width, manifest.approximate
        images = VectorTable(folder, manifest.images, width, graph=graph, regions=manifest.has_regions)
        return cls(manifest, images, VectorTable(folder, manifest.captions, width, graph=graph))


def open_snapshot(folder: Path) -> Snapshot:
    """Open an index. If an update ends meanwhile, and so may have removed some of the files, open the new ones."""
    while True:
        manifest = read_manifest(folder)
        try:
            snapshot = Snapshot.of(folder, manifest)
        except UserError:
            if read_manifest(folder).updates == manifest.updates:
                raise
        else:
            if read_manifest(folder).updates == manifest.updates:
                return snapshot


def remove_unused_files(folder: Path) -> None:
    """Remove the tables and graphs that the manifest does not name. The caller must have the writer's lock."""
    manifest = read_manifest(folder)
    outputs.clear_dead(folder)
    for path in list(folder.iterdir()):
        match = _TABLE_FILE.fullmatch(path.name)
        if not match:
            continue
        is_named = match[1] in (manifest.images.name, manifest.captions.name)
        if not is_named or (match[2] == "faiss" and not manifest.approximate):
            path.unlink()


def require_faiss() -> ModuleType:
    return extras.require("faiss", "faiss", "Approximate search")


def _damaged(path: Path, reason: str) -> UserError:
    return UserError(f"{path} is missing or damaged ({reason}). Copy the index again, or delete it and make it again.")
