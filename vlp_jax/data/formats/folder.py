"""Finds the files that image names stand for."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.errors import UserError

_PICTURES = "jpg|jpeg|jpe|jfif|jif|png|webp|bmp|gif|tif|tiff|avif|heic|heif|hif|jp2|ppm|pgm|pbm|pnm"
_VIDEOS = "mp4|m4v|mov|mkv|webm|avi|mpg|mpeg|wmv|flv|ogv|ts|mts|m2ts|3gp|gif"
IMAGE_FILE = re.compile(rf"\.(?:{_PICTURES})(?:#\d+)?\s*$", re.IGNORECASE)
VIDEO_FILE = re.compile(rf"\.(?:{_VIDEOS})\s*$", re.IGNORECASE)


class ImageFolder:
    def __init__(self, root: Path, suffix: re.Pattern[str] = IMAGE_FILE, holding: str = "images") -> None:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. Give the folder that holds the {holding} with --{holding}.")
        self._root, self._suffix = root.resolve(), suffix
        self._listings: dict[Path, dict[str, Path | None]] = {}

    def __str__(self) -> str:
        return str(self._root)

    def has(self, name: str) -> bool:
        return os.path.isfile(self.file(name))  # noqa: PTH113 - unlike Path's, it is False for an impossible name

    def file(self, name: str) -> Path:
        """The file of that name or else the only one like it, as a name typed on Windows or macOS may need."""
        path = self._root / name
        if os.path.isfile(path):  # noqa: PTH113
            return path
        similar: Path | None = self._root
        for part in Path(name).parts:
            similar = similar and self._listing(similar).get(loose_name(part))
        return similar or path

    def _listing(self, folder: Path) -> dict[str, Path | None]:
        """A folder's contents by loose name, images also without their suffix. None marks a name that fits several."""
        if folder not in self._listings:
            listing: dict[str, Path | None] = {}
            for path in folder.glob("*"):
                for key in {loose_name(path.name), loose_name(self._suffix.sub("", path.name))}:
                    listing[key] = None if key in listing else path
            self._listings[folder] = listing
        return self._listings[folder]


def picture_folder(annotations: Path, names: Sequence[str], given: Path | None) -> ImageFolder:
    """Returns `given`, or else the annotations' folder or `images` in it, whichever has more of the first images."""
    if given:
        return ImageFolder(given)
    home = annotations if annotations.is_dir() else annotations.parent
    roots = [home / name for name in ("", "images", "Images")]
    folders = [ImageFolder(root) for root in roots if root.is_dir()]
    return max(folders, key=lambda folder: sum(map(folder.has, names[:100])))


def files_below(root: Path) -> list[str]:
    """Sorted names from `root`, with forward slashes. Hidden files and folders are left out; links are followed."""
    names, seen = [], set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=_warn_of_unlisted):
        repeated = (real := os.path.realpath(folder)) in seen
        seen.add(real)
        subfolders[:] = [] if repeated else sorted(name for name in subfolders if not name.startswith("."))
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        names += [] if repeated else [prefix + name for name in files if not name.startswith(".")]
    return sorted(names)


def _warn_of_unlisted(error: OSError) -> None:
    log.warning("%s is left out: %s.", error.filename, error.strerror)


def loose_name(name: str) -> str:
    """Ignores case, how accents and spaces are encoded, and the leading zeros that a spreadsheet drops."""
    return name.lstrip("0") if name.isdecimal() else unicodedata.normalize("NFKC", name).casefold()
