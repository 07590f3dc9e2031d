"""Finds the files that the names in users' files stand for, however those were typed."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.errors import UserError

_PICTURE_SUFFIXES = "jpg|jpeg|jpe|jfif|jif|png|webp|bmp|gif|tif|tiff|avif|heic|heif|hif|jp2|ppm|pgm|pbm|pnm"
_VIDEO_SUFFIXES = "mp4|m4v|mov|mkv|webm|avi|mpg|mpeg|wmv|flv|ogv|ts|mts|m2ts|3gp|gif"
# How the name of a picture or a video ends. Flickr's files add a caption's number, as in dog.jpg#0.
IMAGE_FILE = re.compile(rf"\.(?:{_PICTURE_SUFFIXES})(?:#\d+)?\s*$", re.IGNORECASE)
VIDEO_FILE = re.compile(rf"\.(?:{_VIDEO_SUFFIXES})\s*$", re.IGNORECASE)


class ImageFolder:
    """A folder of pictures or videos, whose files are found by their exact names or by names like them.

    A name may leave out the `suffix`. `holding` is "images" or "videos", which is also the flag that gives the folder.
    """

    def __init__(self, root: Path, suffix: re.Pattern[str] = IMAGE_FILE, holding: str = "images") -> None:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. Give the folder that holds the {holding} with --{holding}.")
        self._root = root.resolve()
        self._suffix = suffix
        self._listings: dict[Path, dict[str, Path | None]] = {}

    def __str__(self) -> str:
        return str(self._root)

    def has(self, name: str) -> bool:
        """Return whether a name finds a file."""
        return os.path.isfile(self.file(name))  # noqa: PTH113 - unlike Path's, it is False for an impossible name

    def file(self, name: str) -> Path:
        """Return the file of that name, or else the only one like it, as a name typed on Windows or macOS may need.

        If there is neither, the path that is returned does not exist.
        """
        exact = self._root / name
        if os.path.isfile(exact):  # noqa: PTH113
            return exact
        path = self._root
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


def picture_folder(annotations: Path, names: Sequence[str], images: Path | None) -> ImageFolder:
    """Return the folder `images` if the user gave one, or else the one beside the annotations that has the pictures.

    That is the annotations' own folder or "images" in it, whichever has more of the first `names`.
    """
    if images:
        return ImageFolder(images)
    home = annotations if annotations.is_dir() else annotations.parent
    roots = [home, home / "images", home / "Images"]
    folders = [ImageFolder(root) for root in roots if root.is_dir()]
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


def _warn_of_unlisted(error: OSError) -> None:
    log.warning("%s is left out: %s.", error.filename, error.strerror)
