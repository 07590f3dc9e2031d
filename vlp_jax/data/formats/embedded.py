"""Pictures that lie inside something larger, such as a Parquet file, a tar file or a program's rows."""

import dataclasses
import hashlib
import io
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.data.formats.fields import Columns

# WebDataset names a sample's fields after the suffixes of its files, and copies in other formats keep those names.
_USUAL_NAMES = {"txt": "caption", "cls": "label"}
# What img2dataset notes about each download. It would take more memory than the captions.
_DOWNLOAD_NOTES = frozenset(
    {"url", "status", "error_message", "exif", "md5", "sha256", "sha512"}
    | {"width", "height", "original_width", "original_height"}
)


@dataclasses.dataclass(frozen=True)
class EmbeddedFile:
    """A picture whose checksum is known, and which is read only when it is opened. Equal bytes make equal files."""

    digest: str  # SHA-256
    read: Callable[[], bytes] = dataclasses.field(compare=False, repr=False)

    def open(self, mode: str = "rb") -> io.BytesIO:
        """Open the picture as `Path.open` would."""
        return io.BytesIO(self.read())


File = Path | bytes | EmbeddedFile  # A file's path, its contents, or its place in a larger one.
Span = tuple[int, int]  # the offset and the size of some bytes


class Spool:
    """A temporary file of pictures, which any thread may read in any order. It vanishes with this object."""

    def __init__(self) -> None:
        # The usual temporary folder is often held in memory.
        self.file = tempfile.TemporaryFile(dir=files.cache_dir("spool"))  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, data: bytes) -> Span:
        offset = self.file.tell()
        self.file.write(data)
        self.file.flush()
        return offset, len(data)

    def read(self, span: Span) -> bytes:
        offset, size = span
        return os.pread(self.file.fileno(), size, offset)


def checksum(data: bytes) -> str:
    """Return the `digest` of a picture with these bytes."""
    return hashlib.sha256(data).hexdigest()


def with_usual_names(sample: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """Return a sample's fields as a table has them: those of its `json` beside the others, and txt as caption."""
    fields = dict(sample)
    if isinstance(fields.get("json"), Mapping):
        fields = fields.pop("json") | fields
    named = set(columns.by_role().values())
    return {
        name if name in named else _USUAL_NAMES.get(name, name): value
        for name, value in fields.items()
        if name in named or name not in _DOWNLOAD_NOTES
    }
