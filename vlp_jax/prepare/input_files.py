"""The files that a data set is made from: which of a folder to take, which are copies, and which have changed."""

import collections
import hashlib
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path, PurePosixPath

from vlp_jax.console import log
from vlp_jax.data.formats.embedded import EmbeddedFile, File
from vlp_jax.errors import some

FEATURE_FILE = re.compile(r"\.npz$", re.IGNORECASE)
_SAMPLE_BYTES = 4096
_DAMAGE = (EOFError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


def pick_files(folder: Path, names: Sequence[str], suffix: re.Pattern[str], noun: str) -> list[str]:
    """Return those of a folder's `names` that have the `suffix`. If there are some, a warning counts the others."""
    picked = [name for name in names if suffix.search(name)]
    others = [name for name in names if not suffix.search(name)]
    if picked and others:
        counts = collections.Counter(PurePosixPath(name).suffix.lower() or "without a suffix" for name in others)
        sorts = some([f"{count:,} {sort}" for sort, count in counts.most_common()])
        log.warning(f"Files in {folder} that are not named as {noun} are passed over: {sorts}, such as {others[0]}.")
    return picked


def storable(names: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the names that a data set or an index can hold, and the reason for each of the others."""
    storable_names, skipped = [], {}
    for name in names:
        spelling = name.encode(errors="backslashreplace").decode()
        if spelling == name:
            storable_names.append(name)
        else:
            skipped[spelling] = "its name is not UTF-8"
    return storable_names, skipped


def file_copies(names: Iterable[str], file: Callable[[str], File]) -> dict[str, Hashable]:
    """Return a key for each name, which is the same for byte-equal files. Only likely copies are read whole."""
    return _copies(names, lambda name: _sample(file(name)), lambda name: file_digest(file(name)))


def archive_copies(names: Iterable[str], file: Callable[[str], Path]) -> dict[str, Hashable]:
    """Return such keys for npz files. Their arrays count, and not their order, compression or dates."""
    return _copies(names, lambda name: _checksums(file(name)), lambda name: _members_digest(file(name)))


def opened(file: File) -> io.BytesIO | io.BufferedReader:
    """Open a file, or the contents of one, for reading."""
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def file_digest(file: File) -> str | None:
    """Return the SHA-256 of a file, or None if it cannot be read."""
    if isinstance(file, EmbeddedFile):
        return file.digest
    try:
        with opened(file) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None


def file_stamp(file: File) -> object:
    """Return something that differs once a file has been touched, without reading it."""
    if not isinstance(file, Path):
        return file_digest(file)
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def changed_since(file: File, moment: float) -> bool:
    """Return whether a file, or the link to it, was touched after `moment`."""
    return isinstance(file, Path) and file.exists() and max(file.stat().st_ctime, file.lstat().st_ctime) > moment


def joint_digest(values: Iterable[object]) -> str:
    """Return one digest of many stamps or digests."""
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()


def _copies(
    names: Iterable[str], rough: Callable[[str], Hashable], exact: Callable[[str], Hashable]
) -> dict[str, Hashable]:
    """Return a key for each name, by a quick `rough` key and, where that is shared, an `exact` one.

    Both return None for a file that cannot be read, which is then a copy of nothing.
    """
    keys: dict[str, Hashable] = {name: ("only", name) for name in names}
    alike = collections.defaultdict(list)
    for name in keys:
        alike[rough(name)].append(name)
    alike.pop(None, None)
    for group in alike.values():
        if len(group) > 1:
            digests = {name: exact(name) for name in group}
            keys |= {name: ("digest", digest) for name, digest in digests.items() if digest}
    return keys


def _sample(file: File) -> Hashable:
    """Return the size, and a digest of some bytes from the middle, since headers are often alike."""
    if isinstance(file, EmbeddedFile):
        return file.digest
    try:
        with opened(file) as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(size // 2)
            return (size, hashlib.sha256(stream.read(_SAMPLE_BYTES)).digest()) if size else None
    except OSError:
        return None


def _checksums(path: Path) -> Hashable:
    try:
        with zipfile.ZipFile(path) as archive:
            return joint_digest(sorted((info.filename, info.file_size, info.CRC) for info in archive.infolist()))
    except _DAMAGE:
        return None


def _members_digest(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            digests = []
            for name in sorted(archive.namelist()):
                with archive.open(name) as member:
                    digests.append(hashlib.file_digest(member, "sha256").hexdigest())  # type: ignore[call-overload]
            return joint_digest(digests)
    except _DAMAGE:
        return None
