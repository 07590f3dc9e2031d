"""Reads a program's own rows as a source: dicts, or a data set of the `datasets` library.

A row may hold its picture itself. Rows can be read only once, so such pictures wait in a temporary file.
"""

import dataclasses
import functools
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlp_jax.data.formats.embedded import EmbeddedFile, File, Span, Spool, checksum, with_usual_names
from vlp_jax.data.formats.entries import image_name
from vlp_jax.data.formats.fields import Columns, FormatError, Record, UnusableRowError
from vlp_jax.data.formats.parquet import picture_fields, with_class_names, with_picture_fields
from vlp_jax.data.formats.paths import IMAGE_FILE
from vlp_jax.data.formats.pixels import image_of_array
from vlp_jax.data.formats.reading import flat_records, plain_values
from vlp_jax.data.formats.shard_set import with_split
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.errors import UserError

Row = Mapping[str, Any]
Rows = Iterable[Row] | Mapping[str, Iterable[Row]]  # perhaps by split
_ORIGIN = "<rows>"
_LONGEST_NAME = 4096


def read_rows(rows: Rows, columns: Columns, *, with_pictures: bool = True) -> RecordSource:
    """Return the records of a program's rows, whose values may be collections, bytes, paths and NumPy's too.

    Without `with_pictures`, the rows' own pictures are not read. Files are looked for in the working folder.
    """
    pictures = _RowPictures()
    fields: list[str] = []  # that hold the pictures. The first row that has one settles them.
    records: list[Record] = []
    for split, part in rows.items() if isinstance(rows, Mapping) else [("", rows)]:
        for number, row in enumerate(_plain_rows(split, part), 1):
            place = f"{_ORIGIN}, {split} row {number}" if split else f"{_ORIGIN}, row {number}"
            held = {name: value for name, value in row.items() if _is_picture(value)}
            if with_pictures and held and not fields:
                declared = [name for name, value in held.items() if not isinstance(value, bytes | np.ndarray)]
                fields = picture_fields(list(map(str, row)), list(held), declared, columns)
                if fields:  # So the rows until now have none.
                    records = [Record(record.place, {}, UnusableRowError("no picture")) for record in records]
            values = plain_values({name: _name_in(value) if name in held else value for name, value in row.items()})
            try:
                values |= {field: pictures.add(split, number, field, held.get(field)) for field in fields}
            except FormatError as error:
                records.append(Record(place, {}, error))
            else:
                values = with_usual_names(values, columns) if fields else values
                records.append(Record(place, with_split(values, split, columns)))

    columns = with_picture_fields(columns, fields) if fields else columns
    flat, layouts = flat_records(records, columns)
    description = ", ".join(["dicts", *layouts])
    return RecordSource(_ORIGIN, Path(_ORIGIN), description, flat, columns, pictures=pictures if fields else None)


class _RowPictures:
    """The pictures that rows hold, as `ImageFiles`. They are named and told apart as those of a Parquet file are."""

    def __init__(self) -> None:
        self._places: dict[str, Path | tuple[str, Span]] = {}  # a file, or a digest and a place in the spool
        self._names: dict[object, str] = {}

    def __str__(self) -> str:
        return _ORIGIN

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool()

    def add(self, split: str, row: int, field: str, picture: Any) -> str:
        """Keep a row's picture, unless an earlier row of its split has the same, and return its name."""
        file, file_name = _file_of(picture), image_name(_name_in(picture) or "").rpartition("/")[2]
        identity = file if isinstance(file, Path) else checksum(file)
        key = split, identity, file_name
        if key not in self._names:
            name = "/".join(filter(None, [split, str(row), file_name.replace("#", "_") or field]))
            if name in self._places:  # The row's first picture has the same file name.
                name = f"{name}/{field}"
            self._names[key] = name
            self._places[name] = file if isinstance(file, Path) else (str(identity), self._spool.add(file))
        return self._names[key]

    def has(self, name: str) -> bool:
        place = self._places.get(name)
        return place.is_file() if isinstance(place, Path) else place is not None

    def file(self, name: str) -> File:
        place = self._places.get(name, b"")
        if not isinstance(place, tuple):
            return place
        digest, span = place
        return EmbeddedFile(digest, functools.partial(self._spool.read, span))


def _plain_rows(split: object, rows: Iterable[Row]) -> Iterator[Row]:
    """Yield rows. Those of the `datasets` library have their pictures still encoded, and their classes by name."""
    if not isinstance(split, str) or isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise UserError("Give a list of dicts, or a dict that has such a list under the name of each split.")
    classes = {}
    if hasattr(rows, "cast_column"):
        dataset: Any = rows
        dataset = dataset.with_format(None)
        for name, feature in (dataset.features or {}).items():
            if getattr(feature, "decode", False):  # Pictures, videos and sounds have this.
                dataset = dataset.cast_column(name, dataclasses.replace(feature, decode=False))
            if hasattr(feature, "names"):
                classes[name] = feature.names
        rows = ({name: _with_bytes(value) for name, value in row.items()} for row in dataset)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise UserError(f"Row {number} is a {type(row).__name__}. Give a dict for each, with a field for the text.")
        yield with_class_names(row, classes)


def _with_bytes(value: Any) -> Any:
    """Read a picture that the `datasets` library names by a URL of its own, as it does those in a zip file."""
    path = value.get("path") if isinstance(value, Mapping) and value.get("bytes", b"") is None else None
    if not path or "://" not in path or not IMAGE_FILE.search(path.partition("::")[0]):
        return value
    from datasets.utils.file_utils import xopen

    with xopen(path, "rb") as file:
        return {"bytes": file.read(), "path": path.partition("::")[0]}


def _is_picture(value: Any) -> bool:
    """Tell whether a field's value is a picture itself, and not the name of one or anything else."""
    if isinstance(value, np.ndarray):
        return value.ndim in (2, 3) and value.dtype == np.uint8
    if isinstance(value, bytes):
        return b"\0" in value[:_LONGEST_NAME]  # Every usual format has a zero in its header, and no name has.
    if isinstance(value, Mapping) and "bytes" in value:
        return bool(value["bytes"] or IMAGE_FILE.search(value.get("path") or ""))
    return isinstance(value, Image.Image)


def _name_in(picture: Any) -> str | None:
    """Return the name of the file that a row's picture came from, if that is known."""
    return picture.get("path") if isinstance(picture, Mapping) else getattr(picture, "filename", None)


def _file_of(picture: Any) -> Path | bytes:
    """Return a row's picture as a file, or the contents of one."""
    if picture is None:
        raise UnusableRowError("no picture")
    if isinstance(picture, Mapping):
        return picture["bytes"] or Path(picture["path"]).absolute()
    if isinstance(picture, bytes):
        return picture
    encoded = io.BytesIO()
    try:
        image = image_of_array(picture) if isinstance(picture, np.ndarray) else picture
        # TIFF holds every mode as it is, and is quick to write. PNG is smaller, and a data set may keep it unchanged.
        image.save(encoded, "PNG" if image.mode in ("RGB", "RGBA", "L", "P") else "TIFF", exif=image.getexif())
    except (OSError, ValueError) as error:
        raise UnusableRowError(f"its picture cannot be read ({error})") from error
    return encoded.getvalue()
