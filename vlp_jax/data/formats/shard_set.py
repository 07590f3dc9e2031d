"""Published data as a set of shards: finding them, naming their pictures, and reading their rows as records.

A picture's name is its shard's and then its own, as if the shard were a folder: `train/00000.tar/17.jpg`, or
`data/train-00000-of-00004.parquet/17/dog.jpg`. So a name and the root folder are enough to find it again.
"""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.data.cached import stamp
from vlp_jax.data.formats.embedded import EmbeddedFile, File, with_usual_names
from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.formats.fields import DEFAULT_COLUMNS, Columns, Record, find_roles
from vlp_jax.data.formats.parquet import ParquetShard, with_picture_fields
from vlp_jax.data.formats.paths import IMAGE_FILE, SHARD_FILE, VIDEO_FILE, FileList
from vlp_jax.data.formats.reading import flat_records, plain_values
from vlp_jax.data.formats.shard import Shard
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.formats.tars import TarShard
from vlp_jax.errors import UserError, some
from vlp_jax.iterators import load_ahead

_MOST_COVERS = 20  # More loose pictures than this are a collection of their own.
_HUB_NAME = re.compile(r"(?P<split>\w+)-\d{5}-of-(?P<count>\d{5})")
_PICTURE_IN_SHARD = re.compile(rf"(.+?{SHARD_FILE.pattern.removesuffix('$')})/(.+)", re.IGNORECASE | re.DOTALL)


class ShardSet:
    """The pictures in the shards below `root`, as `ImageFiles`.

    Rows of one split with the same bytes and the same file name, or none, have one picture, under the first one's name.
    That is how a table gives a picture several captions.
    """

    def __init__(self, root: Path, shards: Sequence[Shard]) -> None:
        self._root = root
        self._shards = {shard.path.relative_to(root).as_posix(): shard for shard in shards}
        self._splits = splits_in_names(root, list(self._shards))
        self._places: dict[str, tuple[int, Shard, int]] = {}  # each name's position among all, its shard and its number
        self._names: dict[Shard, list[str]] = {}  # of all pictures of each shard
        firsts: dict[tuple[str, str, str], str] = {}
        with console.counting("Reading", len(shards), "shards") as tick:
            scanned = load_ahead(lambda shard: shard.picture_names(), shards, ahead=1)
            for (shard_name, shard), own_names in zip(self._shards.items(), scanned, strict=True):
                self._names[shard] = []
                for number, own_name in enumerate(own_names):
                    key = self._splits[shard_name], shard.digest(number), shard.file_name(own_name)
                    name = firsts.setdefault(key, f"{shard_name}/{own_name}")
                    self._places.setdefault(name, (len(self._places), shard, number))
                    self._names[shard].append(name)
                tick(1)

    def __str__(self) -> str:
        return str(self._root.resolve())

    def names(self) -> list[str]:
        """Return the pictures' names, in the order in which they are quickest to read."""
        return list(self._places)

    def has(self, name: str) -> bool:
        return name in self._places

    def file(self, name: str) -> File:
        if name not in self._places:
            return b""
        _, shard, number = self._places[name]
        return shard.picture(number)

    def splits(self) -> dict[str, str]:
        """Return the split of each picture, or "". This reads the shards' texts, since a column may state it."""
        splits: dict[str, str] = {}
        for shard_name, shard in self._shards.items():
            for _, fields, pictures, _ in shard.samples():
                values = with_usual_names(fields, DEFAULT_COLUMNS)
                stated = [values[name] for name in find_roles(tuple(values), "texts", DEFAULT_COLUMNS).get("split", ())]
                split = split_name(str(stated[0])) if stated else self._splits[shard_name]
                splits |= {self._names[shard][number]: split for number in pictures.values() if number is not None}
        return splits

    def position(self, name: str) -> int:
        """Return a picture's place in `names`, or -1 if it has none."""
        return self._places[name][0] if name in self._places else -1

    def as_source(self, origin: str, columns: Columns) -> RecordSource:
        """Return the shards' rows as records, in which the pictures have their names."""
        first = next(iter(self._shards.values()))
        fields = next((list(sample.pictures) for sample in first.samples() if sample.pictures), ["image"])
        own_columns = with_picture_fields(columns, fields)
        if not columns.image and (unread := first.unread_pictures()):
            log.warning(f"{first.path} has further pictures, which are not read: {some(unread)}. See --image-column.")
        records, layouts = flat_records(self._records(columns), own_columns)
        formats = dict.fromkeys("Parquet" if isinstance(shard, ParquetShard) else "tar" for shard in self._names)
        description = ", ".join([f"{' and '.join(formats)} with pictures", *layouts])
        return RecordSource(origin, self._root, description, records, own_columns, pictures=self)

    def _records(self, columns: Columns) -> Iterator[Record]:
        for shard_name, shard in self._shards.items():
            for place, fields, pictures, fault in shard.samples():
                values = with_usual_names(plain_values(fields), columns)
                values |= {field: "" if n is None else self._names[shard][n] for field, n in pictures.items()}
                values = with_split(values, self._splits[shard_name], columns)
                yield Record(f"{shard.path}, {place}", {} if fault else values, fault)


def find_shards(
    files: FileList, columns: Columns = DEFAULT_COLUMNS, encoding: str | None = None, *, despite_photos: bool = False
) -> ShardSet | None:
    """Return all shards with pictures among some files, or None if there are none, or if the files are loose photos.

    A data set may have a few pictures for its description, and a folder of photos a backup of some.
    """
    loose = [name for name in files.names if IMAGE_FILE.search(name) or VIDEO_FILE.search(name)]
    outnumbering = 1 if despite_photos else len(loose) + 1
    if outnumbering > _MOST_COVERS + 1:
        return None
    candidates = [_shard(files.root / name, columns, encoding) for name in _shard_names(files.names, loose)]
    shards = [shard for shard in candidates if shard.has_pictures()]
    if len(shards) < outnumbering and not any(shard.has_pictures(outnumbering) for shard in shards):
        return None
    if passed_over := [shard.path.name for shard in candidates if shard not in shards] + loose:
        log.warning(f"Files in {files.root} that are not shards with pictures are passed over: {some(passed_over, 3)}.")
    _tell_of_gaps_and_mixtures(files.root, [shard.path for shard in shards])
    return ShardSet(files.root, shards)


def _shard_names(names: Sequence[str], loose: Sequence[str]) -> list[str]:
    """Return the Parquet and tar files, without the notes that img2dataset puts beside its tar files and folders."""
    stems = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
    stems |= {name.rpartition("/")[0] for name in loose}
    notes = {f"{stem}.parquet" for stem in stems}
    return [name for name in names if SHARD_FILE.search(name) and name not in notes]


def _tell_of_gaps_and_mixtures(root: Path, paths: Sequence[Path]) -> None:
    """Warn if the hub's names count more shards than there are, or if they are of several of its subsets."""
    named = ((path.parent, _HUB_NAME.match(path.name)) for path in paths)
    counts = collections.Counter((folder, match["split"], int(match["count"])) for folder, match in named if match)
    for (folder, split, stated), count in counts.items():
        if count < stated and len(paths) > 1:
            log.warning(f"Only {count:,} of the {stated:,} shards of {split} in {folder} are read.")
    folders = sorted({str(folder.relative_to(root)) for folder, _, _ in counts if not split_in_path(f"{folder.name}/")})
    if len(folders) > 1:
        log.warning(f"The subsets {some(folders)} of {root} are read together. To read one, name its folder.")


def embedded_picture(root: Path, name: str) -> EmbeddedFile | None:
    """Return the picture that a `ShardSet` in `root` gave this name, or None if there is none there now."""
    match = _PICTURE_IN_SHARD.fullmatch(name)
    if not match or not (root / match[1]).is_file():
        return None
    shard, numbers = _listed_shard(root / match[1], stamp(root / match[1]))
    return shard.picture(numbers[match[2]]) if match[2] in numbers else None


def splits_in_names(root: Path, names: Sequence[str]) -> dict[str, str]:
    """Return the split that each file's name or folders mention, or else that `root` is named after, or "" for none.

    If some have the usual splits, the hub's others may have any name: unlabelled-00000-of-00001.parquet, or
    unlabelled/0000.parquet.
    """
    splits = {name: split_in_path(name) for name in names}
    folders_with_splits = {PurePosixPath(name).parent for name, split in splits.items() if split}
    if not folders_with_splits:
        own = split_name(root.absolute().name)
        return dict.fromkeys(names, own if own in SPLITS else "")
    for name, split in splits.items():
        path = PurePosixPath(name)
        if split != "train" and (match := _HUB_NAME.match(path.name)):
            splits[name] = split_name(match["split"])
        elif not split and path.parent not in folders_with_splits:
            splits[name] = split_name(path.parent.name)
    return splits


def split_in_path(path: str) -> str:
    """Return the split that a shard's name mentions, or else its innermost folder that does, as val2017 does."""
    *folders, file = path.lower().split("/")
    parts = [file, *reversed(folders)] if SHARD_FILE.search(file) else folders[::-1]
    words = (word for part in parts for word in re.findall("[a-z]+", part))
    return next((split for split in map(split_name, words) if split in SPLITS), "")


def with_split(values: dict[str, object], split: str, columns: Columns) -> dict[str, object]:
    """Give a record its file's split, unless it states its own."""
    if not split or columns.split or "split" in find_roles(tuple(values), "texts", columns):
        return values
    return values | {"split": split}


def _shard(path: Path, columns: Columns, encoding: str | None) -> Shard:
    if not path.is_file():  # A link may lead nowhere.
        raise UserError(f"{path} is not there. Download it again, or move it away.")
    return ParquetShard(path, columns) if path.suffix.lower() == ".parquet" else TarShard(path, columns, encoding)


@functools.lru_cache(32)
def _listed_shard(path: Path, stamp: object) -> tuple[Shard, dict[str, int]]:
    shard = _shard(path, DEFAULT_COLUMNS, None)
    return shard, {name: number for number, name in enumerate(shard.picture_names())}
