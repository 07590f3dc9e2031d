"""What an index is made from: the contract of a source, and the source that a folder of files is.

A source lists items, which are files or a data set's examples. It tells cheaply whether one has been touched, and at
the cost of reading it whether it has changed. Only what has changed is encoded.
"""

import abc
import dataclasses
import functools
import hashlib
import importlib.util
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlp_jax import extras, files
from vlp_jax.data.clips.original import Channels
from vlp_jax.data.formats.embedded import EmbeddedFile, File
from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.formats.paths import IMAGE_FILE, SHARD_FILE, VIDEO_FILE, FileList, is_pattern, list_files
from vlp_jax.data.formats.shard_set import ShardSet, find_shards, splits_in_names
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import require_known_split
from vlp_jax.errors import UserError
from vlp_jax.inference.clips import cut_video
from vlp_jax.inference.storage import Medium, SourceInfo
from vlp_jax.prepare.input_files import FEATURE_FILE, file_stamp, pick_files, storable
from vlp_jax.prepare.videos import UnreadableVideoError

if TYPE_CHECKING:
    from vlp_jax.inference.indexing import DualEncoder

WHOLE = ("",)  # The fragments of an item that is one row.
_SUFFIXES: dict[Medium, re.Pattern[str]] = {"pictures": IMAGE_FILE, "videos": VIDEO_FILE, "npz files": FEATURE_FILE}
_EXAMPLES: dict[Medium, str] = {"pictures": "JPEGs", "videos": "MP4s", "npz files": "those of docs/data.md"}


@dataclasses.dataclass(frozen=True)
class IndexRequest:
    """What a caller wants indexed. An option that is empty or None stays as an existing index has it."""

    source: str  # a folder, a glob, a shard, a video or a data set
    out: Path
    splits: Sequence[str] = ()
    sentences: Sequence[str] | None = None  # further captions, which belong to no image
    approximate: bool | None = None
    channels: Channels | None = None  # the colour order of pickled clips
    prune: bool = False  # whether an update may remove most of the index


class Part(NamedTuple):
    """What becomes one row of an index: an item of a source, or a clip of it."""

    number: int  # of the item
    fragment: str  # such as "#t=0,8", or nothing for the whole item


class Encoding(NamedTuple):
    """What a model makes of a part, or of a caption."""

    vector_D: np.ndarray
    regions: bytes | None = None  # encoded, if the index must keep them for re-ranking


Encoded = tuple[Part, Encoding | str]  # The text says why the part cannot be read.
CaptionRecord = tuple[str, str | None]  # a text, and the name of its image


class UnavailableError(Exception):
    """An item cannot be read now, though nothing need be wrong with its bytes. The message is the reason."""


class Source(abc.ABC):
    """A folder or a data set, as one model reads it. Threads call `digest` and `fragments`."""

    info: SourceInfo
    names: Sequence[str]  # of the items
    unnamable: dict[str, str] = {}  # noqa: RUF012 - the reason for each file whose name an index cannot hold
    keeps_regions = False  # whether its encodings come with regions

    def __init__(self, encoder: Callable[[], "DualEncoder"]) -> None:
        self.encoder = encoder  # It may load the model, so it is called only if there is something to encode.

    @abc.abstractmethod
    def stamp(self, number: int) -> str:
        """Return something that differs once an item has been touched, without reading the item."""

    @abc.abstractmethod
    def digest(self, number: int) -> str:
        """Return a checksum of an item's contents, or raise `UnavailableError`."""

    def fragments(self, number: int) -> Sequence[str] | str:
        """Return the fragment of each of an item's parts, or else the reason why it has none."""
        return WHOLE

    @abc.abstractmethod
    def encode(self, parts: Sequence[Part]) -> Iterator[Encoded]:
        """Yield the parts with their encodings, in any order, each as soon as it is done."""

    def captions(self) -> Iterable[CaptionRecord]:
        """Return the source's own captions."""
        return ()

    def encode_captions(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the vectors of some of those captions, in order."""
        return self.encoder().stream_texts(texts)

    def is_out_of_reach(self, name: str) -> bool:
        """Tell whether an item that is not listed may well still exist."""
        return False


class FolderSource(Source):
    """The files of a folder, a glob or some shards that are of the `media` which a model reads, or one such file.

    A model on regions says which `features` it makes, and a model of videos how long its clips are.
    """

    def __init__(
        self,
        encoder: Callable[[], "DualEncoder"],
        request: IndexRequest,
        media: Sequence[Medium],
        features: FeatureInfo | None = None,
        clip_seconds: float | None = None,
    ) -> None:
        super().__init__(encoder)
        found = find_media(request.source, media, apart_from=request.out)
        self._root = found.root.resolve()
        self._files = found._replace(root=self._root)
        self.names, self.unnamable = storable(_in_splits(found, request))
        pictures = None if "npz files" in media else str(self._root)
        location, splits = location_of(request.source), list(request.splits)
        self.info = SourceInfo(location, False, list(media), pictures, features, clip_seconds, chosen_splits=splits)
        self.keeps_regions = features is not None
        self._is_unlistable = functools.cache(_is_unlistable)

    def file(self, number: int) -> File:
        return self._files.file(self.names[number])

    def video(self, number: int) -> Path:
        """Return the file of an item that is a video. Those never lie in shards."""
        return self._root / self.names[number]

    def is_video(self, number: int) -> bool:
        return not self._files.shards and is_video_name(self.names[number], self.info.media)

    def stamp(self, number: int) -> str:
        return str(file_stamp(self.file(number)))

    def digest(self, number: int) -> str:
        if self.is_video(number) and not has_video_extra():  # A folder's photos do not wait for it.
            raise UnavailableError(f"reading videos needs the video extra; run {extras.install_command('video')}")
        return digest_of(self.file(number))

    def fragments(self, number: int) -> Sequence[str] | str:
        if not self.is_video(number):
            return WHOLE
        assert self.info.clip_seconds is not None
        try:
            return cut_video(self.video(number), self.info.clip_seconds)
        except UnreadableVideoError as error:
            return str(error)

    def encode(self, parts: Sequence[Part]) -> Iterator[Encoded]:
        return self.encoder().encode_files(self, parts)

    def is_out_of_reach(self, name: str) -> bool:
        return any(self._is_unlistable(self._root / folder) for folder in Path(name).parents)


class MediaFiles(NamedTuple):
    """The pictures, videos or npz files that a user has named."""

    root: Path
    names: list[str]  # from `root`
    shards: ShardSet | None = None  # if they lie in those

    def file(self, name: str) -> File:
        return self.shards.file(name) if self.shards else self.root / name

    def keys(self) -> list[str]:
        """Return something for each file that differs once it has been touched."""
        return [f"{name} {file_stamp(self.file(name))}" for name in self.names]


def find_media(source: str, media: Sequence[Medium], apart_from: Path | None = None) -> MediaFiles:
    """Return the file `source`, or all `media` that the folder, glob or shard `source` holds.

    `apart_from` is an index, whose own files are passed over if it lies in that folder.
    """
    path = Path(source).expanduser()
    if not path.exists() and not is_pattern(path):
        raise UserError(f"{source} does not exist. Give a folder of {' or '.join(media)}, or a data set.")
    root, names = list_files(path)
    if not names_files(source) and not path.is_dir():
        return MediaFiles(root, names)
    if apart_from and apart_from.resolve().is_relative_to(root.resolve()):
        own = apart_from.resolve().relative_to(root.resolve()).as_posix()
        names = [name for name in names if not name.startswith((f"{own}/", f"{own}.journal/", f"{own}.parts/"))]
    return pick_media(source, FileList(root, names), media)


def pick_media(source: str, listed: FileList, media: Sequence[Medium]) -> MediaFiles:
    """Return the `media` among the files that `source` holds, or in its shards."""
    root, names = listed
    if "pictures" in media and (shards := find_shards(listed)):
        return MediaFiles(root, shards.names(), shards)
    nouns = " or ".join(media)
    suffixes = re.compile("|".join(_SUFFIXES[medium].pattern for medium in media), re.IGNORECASE)
    names = pick_files(root, names, suffixes, nouns)
    if not names:
        raise UserError(
            f"{source} holds no {nouns}, such as {examples_of(media)}, at any depth. "
            "Give another folder, or check that its disk is mounted."
        )
    return MediaFiles(root, names)


def names_files(source: str) -> bool:
    """Tell whether `source` stands for many files without being a folder: as a glob, or as a shard."""
    return is_pattern(source) or bool(SHARD_FILE.search(source))


def _in_splits(found: MediaFiles, request: IndexRequest) -> list[str]:
    """Return the names of the files whose folders or shards are named after the requested splits."""
    if not request.splits:
        return found.names
    splits = found.shards.splits() if found.shards else splits_in_names(found.root, found.names)
    known = set(splits.values()) - {""}
    if not known:
        raise UserError(f"{request.source} is not a data set, and has no splits. Leave out --split.")
    wanted = list(map(split_name, request.splits))
    for split in wanted:
        require_known_split(request.source, split, known)
    return [name for name in found.names if splits.get(name) in wanted]


def examples_of(media: Sequence[Medium]) -> str:
    """Name a usual format of each medium, for a message."""
    return " or ".join(_EXAMPLES[medium] for medium in media)


def is_video_name(name: str, media: Sequence[Medium]) -> bool:
    """Tell whether a model that reads these `media` takes a file for a video. If it reads both, a GIF is a picture."""
    if "pictures" not in media:
        return "videos" in media
    return "videos" in media and bool(VIDEO_FILE.search(name)) and not IMAGE_FILE.search(name)


def location_of(source: str) -> str:
    """Return a name for a folder or a data set that holds from any working folder."""
    if names_files(source):  # In the hub's cache, a shard is a link to a file without its name.
        return str(files.absolute_path(source))
    if Path(source).expanduser().exists():
        return str(Path(source).expanduser().resolve())
    if source.startswith("demo:"):
        return source
    paths = source.rsplit(":", 1)  # The originals' stores are named TEXTS:IMAGES.
    return ":".join(str(Path(path).expanduser().resolve()) for path in paths)


def digest_of(file: File) -> str:
    """Return the checksum of a file, or raise `UnavailableError`."""
    if isinstance(file, EmbeddedFile):
        return file.digest
    if isinstance(file, bytes):
        return hashlib.sha256(file).hexdigest()
    try:
        if not file.is_file():  # Opening a pipe would never end.
            raise UnavailableError("file not found")
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UnavailableError(error.strerror) from error


def _is_unlistable(folder: Path) -> bool:
    """Tell whether a folder is there but cannot be listed, or is a link to a disk that is not mounted."""
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        return folder.is_symlink()
    except NotADirectoryError:
        return False
    except OSError:
        return True
    return False


def has_video_extra() -> bool:
    """Tell whether videos can be read here."""
    return importlib.util.find_spec("av") is not None
