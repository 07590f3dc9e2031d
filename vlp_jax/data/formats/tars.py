"""Reads a tar file of pictures, as WebDataset and img2dataset write them. Nothing is unpacked under its own name.

A sample is a picture with the files that are named as it is: 17.jpg with 17.txt, 17.json and 17.cls.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import re
import shutil
import tarfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import numpy as np

from vlp_jax.data import MAX_RECORD_BYTES, OVERSIZED
from vlp_jax.data.cached import byte_strings
from vlp_jax.data.formats.embedded import Span, Spool
from vlp_jax.data.formats.entries import image_name
from vlp_jax.data.formats.fields import Columns, FormatError, UnusableRowError
from vlp_jax.data.formats.paths import IMAGE_FILE
from vlp_jax.data.formats.shard import Sample, Shard
from vlp_jax.errors import UserError, first_line

_TEXT_SUFFIXES = ("txt", "text", "caption", "cls", "json")
_USUAL_ENDING = re.compile(r"jpe?g|(image|img|photo|rgb)\.\w+", re.IGNORECASE)
_unpacking = threading.Lock()


class TarShard(Shard):
    """A tar file, which may be compressed. A picture's name in it is its path there."""

    def __init__(self, path: Path, columns: Columns, encoding: str | None = None) -> None:
        super().__init__(path, columns)
        self._encoding = encoding or "utf-8-sig"

    def has_pictures(self, at_least: int = 1) -> bool:
        with _opened(self.path) as tar:
            pictures = (name for name, _ in _files(tar) if IMAGE_FILE.search(name))
            return any(itertools.islice(pictures, at_least - 1, None))

    def unread_pictures(self) -> list[str]:
        return [ending.decode() for ending in self.table["unread"]]

    def samples(self) -> Iterator[Sample]:
        texts = dict(zip(map(bytes.decode, self.table["texts"]), self.table["text_spans"].tolist(), strict=True))
        for number, name in enumerate(self.picture_names()):
            stem = name.rpartition(".")[0]
            found = {suffix: texts.get(f"{stem}.{suffix}") for suffix in _TEXT_SUFFIXES}
            if not any(found.values()):  # 17.image.jpg goes with 17.txt.
                found = {suffix: texts.get(f"{_key(name)}.{suffix}") for suffix in _TEXT_SUFFIXES}
            try:
                fields = {suffix: self._field(suffix, span) for suffix, span in found.items() if span}
            except FormatError as error:
                yield Sample(name, {}, {"image": number}, error)
            else:
                fault = None if fields else UnusableRowError("no file of texts has its name")
                yield Sample(name, fields, {"image": number}, fault)

    def file_name(self, name: str) -> str:
        return name

    def _read_picture(self, number: int) -> bytes:
        return self._bytes(self.table["spans"][number].tolist())

    def _scan(self) -> dict[str, np.ndarray]:
        spans: dict[str, Span] = {}
        digests = {}
        with _opened(self.path) as tar:
            for name, member in _files(tar):
                is_picture = IMAGE_FILE.search(name)
                if not is_picture and name.rpartition(".")[2].lower() not in _TEXT_SUFFIXES:
                    continue
                if name in spans:
                    raise UserError(f"{self.path} holds {name} twice. Give each sample a key of its own.")
                if member.size > MAX_RECORD_BYTES:
                    raise UserError(f"{name} in {self.path} is {OVERSIZED}. Take it out.")
                if not member.islnk():
                    spans[name] = member.offset_data, member.size
                    if is_picture:
                        digests[name] = hashlib.file_digest(cast(Any, tar.extractfile(member)), "sha256").hexdigest()
                elif (original := _clean_name(member.linkname)) in (digests if is_picture else spans):
                    spans[name] = spans[original]
                    if is_picture:
                        digests[name] = digests[original]
            _require_end_mark(tar)
        texts = [name for name in spans if name not in digests]
        pictures = self._main_pictures(list(digests), described={name.rpartition(".")[0] for name in texts})
        return {
            "names": byte_strings(pictures),
            "digests": byte_strings(digests[name] for name in pictures),
            "unread": byte_strings(sorted(set(map(_ending, digests.keys() - pictures)))),
            "spans": np.array([spans[name] for name in pictures], np.int64),
            "texts": byte_strings(f"{stem}.{end.lower()}" for stem, _, end in (n.rpartition(".") for n in texts)),
            "text_spans": np.array([spans[name] for name in texts], np.int64),
        }

    def _main_pictures(self, names: list[str], described: set[str]) -> list[str]:
        """Return one picture of each sample: that which --image-column names, or else the likeliest.

        Pictures with one key are a sample if that key is `described` by a file of texts. Otherwise they are loose
        photos, of which only such as 17.mask.png beside 17.jpg are left out.
        """
        if self.columns.image:
            ending = f".{self.columns.image}".lower()
            if chosen := [name for name in names if name.lower().endswith(ending)]:
                return chosen
            raise UserError(f"No picture in {self.path} ends in {ending}. Give --image-column a suffix such as jpg.")
        by_key = collections.defaultdict(list)
        for name in names:
            by_key[_key(name)].append(name)
        main = set()
        for key, members in by_key.items():
            plain = [name for name in members if "." not in _ending(name)]
            if key in described:
                usual = [name for name in members if _USUAL_ENDING.fullmatch(_ending(name))]
                main.add((usual or plain or members)[0])
            else:
                main.update(plain or members)
        return [name for name in names if name in main]

    def _field(self, suffix: str, span: Span) -> Any:
        """Return the value of one of a sample's files."""
        try:
            text = self._bytes(span).decode(self._encoding)
            if suffix == "json":
                return json.loads(text)
        except LookupError as error:
            raise UserError(f"--encoding is {self._encoding}, which is unknown. Give a name such as gbk.") from error
        except UnicodeDecodeError as error:
            raise FormatError(f"its .{suffix} file is not UTF-8. Give the --encoding.") from error
        except (ValueError, RecursionError) as error:
            raise FormatError(f"its .json file is not valid JSON ({first_line(error)}). Repair it.") from error
        return text.strip()

    def _bytes(self, span: Span) -> bytes:
        if self.path.suffix.lower() != ".tar":
            with _unpacking:
                return _decompressed(self.path, self.stamp).read(span)
        offset, size = span
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path, "r:" if path.suffix.lower() == ".tar" else "r:gz") as tar:
            yield tar
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise Shard.damaged(path, error) from error


def _files(tar: tarfile.TarFile) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield each file and hard link with its name. Hidden files and symbolic links are left out."""
    while member := tar.next():
        cast(Any, tar).members.clear()  # The library would keep every header.
        name = _clean_name(member.name)
        is_file = member.islnk() or (member.isreg() and not member.issparse())
        if is_file and not any(part.startswith(".") for part in name.split("/")):
            yield name, member


def _clean_name(name: str) -> str:
    return str(PurePosixPath(image_name(name.encode(errors="replace").decode()).lstrip("/")))


def _require_end_mark(tar: tarfile.TarFile) -> None:
    """Refuse a file that was cut off between two members, which the library takes for its end."""
    stream = cast(IO[bytes], tar.fileobj)
    stream.seek(tar.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end mark")


def _key(name: str) -> str:
    """Return the name of a file's sample, which ends at the first dot after its folders."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _ending(name: str) -> str:
    """Return what follows a file's key, such as "mask.png"."""
    return name.removeprefix(f"{_key(name)}.")


@functools.lru_cache(2)  # Threads that read ahead may be in the next file already.
def _decompressed(path: Path, stamp: object) -> Spool:
    spool = Spool()
    with _opened(path) as tar:
        stream = cast(IO[bytes], tar.fileobj)
        stream.seek(0)
        shutil.copyfileobj(stream, spool.file)
    spool.file.flush()
    return spool
