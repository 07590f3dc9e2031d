"""Finds the files that the names and paths in users' files stand for, however those were typed."""

import difflib
import glob
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlp_jax.console import log
from vlp_jax.data.formats.fields import name_key
from vlp_jax.errors import UserError

_PICTURE_SUFFIXES = "jpg|jpeg|jpe|jfif|jif|png|webp|bmp|gif|tif|tiff|avif|heic|heif|hif|jp2|ppm|pgm|pbm|pnm"
_VIDEO_SUFFIXES = "mp4|m4v|mov|mkv|webm|avi|mpg|mpeg|wmv|flv|ogv|ts|mts|m2ts|3gp|gif"
# How the name of a picture or a video ends. Flickr's files add a caption's number, as in dog.jpg#0.
IMAGE_FILE = re.compile(rf"\.(?:{_PICTURE_SUFFIXES})(?:#\d+)?\s*$", re.IGNORECASE)
VIDEO_FILE = re.compile(rf"\.(?:{_VIDEO_SUFFIXES})\s*$", re.IGNORECASE)
SHARD_FILE = re.compile(r"\.(?:parquet|tar|tar\.gz|tgz)$", re.IGNORECASE)
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")  # as WebDataset names its shards: {0000..0042}.tar
_WILDCARD = re.compile(rf"[*?[]|{_RANGE.pattern}")


class MediaFolder:
    """A folder of pictures or videos, whose files are found by their exact names or by names like them.

    A name may leave out the `suffix`. `holding` is "images" or "videos", which is also the flag that gives the folder.
    """

    def __init__(self, root: Path, suffix: re.Pattern[str] = IMAGE_FILE, holding: str = "images") -> None:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. Give the folder that holds the {holding} with --{holding}.")
        self.root = root.resolve()
        self._suffix = suffix
        self._listings: dict[Path, dict[str, Path | None]] = {}

    def __str__(self) -> str:
        return str(self.root)

    def has(self, name: str) -> bool:
        """Return whether a name finds a file."""
        return os.path.isfile(self.file(name))  # noqa: PTH113 - unlike Path's, it is False for an impossible name

    def file(self, name: str) -> Path:
        """Return the file of that name, or else the only one like it, as a name typed on Windows or macOS may need.

        If there is neither, the path that is returned does not exist.
        """
        exact = self.root / name
        if os.path.isfile(exact):  # noqa: PTH113
            return exact
        path = self.root
        for part in Path(name).parts:
            similar = self._listing(path).get(loose_name(part))
            if similar is None:
                return exact
            path = similar
        return path

    def _listing(self, folder: Path) -> dict[str, Path | None]:
        """Return a folder's contents by loose name, with and without the suffix. A name that fits several has None."""
        if folder not in self._listings:
            listing: dict[str, Path | None] = {}
            for path in folder.glob("*"):
                for key in {loose_name(path.name), loose_name(self._suffix.sub("", path.name))}:
                    listing[key] = None if key in listing else path
            self._listings[folder] = listing
        return self._listings[folder]


def picture_folder(annotations: Path, names: Sequence[str], images: Path | None) -> MediaFolder:
    """Return the folder `images` if the user gave one, or else the one beside the annotations that has the pictures.

    That is the annotations' own folder or "images" in it, whichever has more of the first `names`.
    """
    if images:
        return MediaFolder(images)
    home = annotations if annotations.is_dir() else annotations.parent
    roots = [home, home / "images", home / "Images"]
    folders = [MediaFolder(root) for root in roots if root.is_dir()]
    return max(folders, key=lambda folder: sum(map(folder.has, names[:100])))


def loose_name(name: str) -> str:
    """Return a file's name without its case, the encoding of its accents and spaces, and a number's leading zeros."""
    if name.isdecimal():
        return name.lstrip("0")  # A spreadsheet drops them.
    return unicodedata.normalize("NFKC", name).casefold()


def files_below(root: Path) -> list[str]:
    """Return the sorted names of all files below `root`, relative to it and with forward slashes.

    Hidden files and folders are left out. Links are followed, but into each folder only once.
    """
    names = []
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=_warn_of_unlisted):
        real_folder = os.path.realpath(folder)
        if real_folder in visited:
            subfolders.clear()
            continue
        visited.add(real_folder)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        names += [prefix + name for name in files if not name.startswith(".")]
    return sorted(names)


class FileList(NamedTuple):
    """Some files, with their sorted names from a folder."""

    root: Path
    names: list[str]


def is_pattern(path: str | Path) -> bool:
    """Tell whether a path is meant as a glob. A file or folder of that very name comes first."""
    return bool(_WILDCARD.search(str(path))) and not Path(path).expanduser().exists()


def list_files(path: Path) -> FileList:
    """Return the files that a file, a folder or a glob stands for. A glob may match folders too."""
    if path.is_dir():
        return FileList(path, files_below(path))
    if not is_pattern(path):
        return FileList(path.parent, [path.name])
    root = next(folder for folder in path.parents if folder.is_dir())
    names: set[str] = set()
    for pattern in _without_ranges(path.relative_to(root).as_posix()):
        matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 - Path's would find hidden files
        if not matches:
            raise UserError(f"No file matches {root / pattern}. Check the pattern, and that its disk is mounted.")
        for match in map(Path, matches):
            below = files_below(root / match) if (root / match).is_dir() else [""]
            names.update((match / name).as_posix() for name in below)
    return FileList(root, sorted(names))


def pattern_of(paths: Sequence[str]) -> str:
    """Return one path as it is. Of several, as a shell makes of a glob, return a glob that finds just those."""
    if len(paths) == 1:
        return paths[0]
    start = os.path.commonprefix(paths)  # noqa: RUF071 - The common start may well end within a name.
    end = os.path.commonprefix([path[len(start) :][::-1] for path in paths])[::-1]  # noqa: RUF071
    pattern = f"{glob.escape(start)}{'*/' * paths[0].removesuffix(end)[len(start) :].count('/')}*{glob.escape(end)}"
    if set(glob.glob(pattern)) != set(paths):  # noqa: PTH207
        raise UserError(
            f"There are {len(paths)} sources, from {paths[0]} to {paths[-1]}. "
            "Give one file or folder, or a glob in quotation marks, such as 'shards/{0000..0042}.tar'."
        )
    return pattern


def _without_ranges(pattern: str) -> Iterator[str]:
    """Yield a pattern with each number of its ranges in turn."""
    match = _RANGE.search(pattern)
    if not match:
        yield pattern
        return
    first, last = sorted(map(int, match.groups()))
    for number in range(first, last + 1):
        yield from _without_ranges(pattern.replace(match[0], f"{number:0{len(match[1])}}", 1))


def _warn_of_unlisted(error: OSError) -> None:
    log.warning("%s is left out: %s.", error.filename, error.strerror)


class NamedPaths:
    """The paths that a file gives by key, as VLP-MABSA's info file and the YAML file of one of Oscar's splits do.

    `entries` are the file's contents, and `keys` all that such a file may have. Keys are matched without regard to
    case and punctuation, and one that looks misspelt is warned of.
    """

    def __init__(self, path: Path, entries: Mapping[Any, object], keys: Sequence[str]) -> None:
        self.path = path
        self._entries = {name_key(str(key)): value for key, value in entries.items()}
        known = {name_key(key): key for key in keys}
        absent = [key for key in known if key not in self._entries]
        unknown = [str(key) for key in entries if name_key(str(key)) not in known]
        for key in unknown:
            if near := difflib.get_close_matches(name_key(key), absent, n=1, cutoff=0.8):
                log.warning(f"{path}: {key} is not read. Did you mean {known[near[0]]}?")

    def given(self, key: str) -> object:
        """Return a key's value as the file has it, or None."""
        return self._entries.get(name_key(key))

    def find(self, key: str) -> Path | None:
        """Return a key's path, which need not exist, or None if the file gives none.

        It starts from the working directory, as in the originals, or else from the file's folder.
        """
        name = self.given(key)
        if name in (None, ""):
            return None
        if not isinstance(name, str):
            raise UserError(f"{self.path}: {key} is {str(name)[:60]}. Give a path in quotation marks.")
        here = typed_path(name, Path.cwd())
        beside = typed_path(name, self.path.absolute().parent)
        if not os.path.exists(here):  # noqa: PTH110 - unlike Path's, it is False for an impossible name
            return beside
        if beside.exists() and not here.samefile(beside):
            log.warning(f"{self.path}: {key} is taken to be {here}, not {beside}. For that one, give its full path.")
        return here

    def existing(self, key: str) -> Path | None:
        """Return what `find` does, but refuse a path that does not exist."""
        path = self.find(key)
        if path and not os.path.exists(path):  # noqa: PTH110
            raise UserError(
                f"{self.path}: {key} is {self.given(key)}, which does not exist. "
                "Give a path from the working directory or from this file's folder."
            )
        return path


def typed_path(name: str, base: Path) -> Path:
    """Return the path from `base` that a user typed, perhaps on Windows or with accents in another encoding.

    It need not exist.
    """
    name = os.path.expanduser(name.strip().replace("\\", "/"))  # noqa: PTH111 - unlike Path's, it never raises
    spellings = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    paths = [base / spelling for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])
