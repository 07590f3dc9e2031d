"""Reads Parquet files with pyarrow: plain tables, and those with pictures, as the hub and img2dataset write them."""

import contextlib
import dataclasses
import functools
import json
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import extras
from vlp_jax.data.cached import byte_strings
from vlp_jax.data.formats.embedded import Span, Spool, checksum
from vlp_jax.data.formats.entries import image_name
from vlp_jax.data.formats.fields import FILE_NAMES, Columns, UnusableRowError, find_roles, matching_names, name_key
from vlp_jax.data.formats.shard import Sample, Shard

MAGIC = b"PAR1"
_PICTURE_NAMES = f"{FILE_NAMES} jpe?g|png|webp (image|img|picture|photo)(bytes|data|0|1)|bytes"
_FILE_NAME_FIELDS = "key filename"  # They tell img2dataset's pictures apart, whose bytes come without a name.
_PICTURES_AT_ONCE, _ROWS_AT_ONCE = 16, 1024
_spooling = threading.Lock()


class ParquetShard(Shard):
    """A Parquet file. A picture's name in it is its row from 0 with any file name, as in 17/dog.jpg."""

    def has_pictures(self, at_least: int = 1) -> bool:
        return bool(self._picture_columns) and self._group_starts[-1] >= at_least

    def unread_pictures(self) -> list[str]:
        _, declared = self._file_columns
        return [name for name in declared if name not in self._picture_columns]

    def samples(self) -> Iterator[Sample]:
        columns = self._picture_columns
        numbers = {tuple(cell): number for number, cell in enumerate(self.table["cells"].tolist())}
        for row, fields in enumerate(parquet_rows(self.path, self.columns, without=columns)):
            pictures = {name: numbers.get((row, column)) for column, name in enumerate(columns)}
            if (row, 0) in numbers:
                yield Sample(f"row {row}", fields, pictures)
            else:
                yield Sample(f"row {row}", {}, {}, UnusableRowError(fields.get("error_message") or "no picture"))

    def file_name(self, name: str) -> str:
        return name.partition("/")[2]

    @functools.cached_property
    def _picture_columns(self) -> list[str]:
        """The column of the pictures, and that of any second ones."""
        with _opened(self.path) as file:
            return picture_fields(file.schema_arrow.names, *self._file_columns, self.columns)

    @functools.cached_property
    def _file_columns(self) -> tuple[list[str], list[str]]:
        """The columns whose bytes may be pictures, and those of them that are marked as files."""
        with _opened(self.path) as file:
            features = _features(file)
            fields = [field for field in file.schema_arrow if _is_bytes(field.type) or _is_file_struct(field.type)]
            fields = [field for field in fields if features.get(field.name, {}).get("_type") not in ("Audio", "Video")]
            fields = [field for field in fields if _has_bytes(file, field.name)]
        return [field.name for field in fields], [field.name for field in fields if _is_file_struct(field.type)]

    @functools.cached_property
    def _group_starts(self) -> np.ndarray:
        """The first row of each row group."""
        with _opened(self.path) as file:
            return np.cumsum([0, *(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))])

    def _scan(self) -> dict[str, np.ndarray]:
        names, digests, cells = [], [], []
        with _opened(self.path) as file:
            keys = matching_names(file.schema_arrow.names, _FILE_NAME_FIELDS)[:1]
            for row, values in enumerate(_rows(file, [*self._picture_columns, *keys], _PICTURES_AT_ONCE)):
                key = str(values[keys[0]] or "") if keys else ""
                for number, column in enumerate(self._picture_columns):
                    data, path = _file_in(values[column])
                    if not data:
                        continue
                    file_name = image_name(path or key)
                    place = f"{row}b" if number else str(row)
                    names.append(f"{place}/{file_name.rpartition('/')[2].replace('#', '_')}".rstrip("/"))
                    digests.append(checksum(data))
                    cells.append((row, number))
        return {"names": byte_strings(names), "digests": byte_strings(digests), "cells": np.array(cells, np.int64)}

    def _read_picture(self, number: int) -> bytes:
        row, column = self.table["cells"][number].tolist()
        group = int(self._group_starts.searchsorted(row, side="right")) - 1
        with _spooling:
            spool, spans = _spooled(self.path, self.stamp, self._picture_columns[column], group)
        return spool.read(spans[row - self._group_starts[group]])


def picture_fields(
    fields: Collection[str], with_bytes: Sequence[str], declared: Sequence[str], columns: Columns
) -> list[str]:
    """Return which of the fields `with_bytes` holds the pictures, and which any second ones.

    A field that is `declared` to hold pictures may have any name, unless one called image has the names of files.
    """
    if columns.image and not columns.second_image:
        return matching_names(with_bytes, name_key(columns.image))[:1]
    roles = find_roles(tuple(with_bytes), "questions", columns)
    if "second image" in roles and "image" in roles:
        return [roles["image"][0], roles["second image"][0]]
    if usual := matching_names(with_bytes, _PICTURE_NAMES):
        return usual[:1]
    return [] if matching_names(fields, "image img photo picture") else list(declared[:1])


def with_picture_fields(columns: Columns, fields: Sequence[str]) -> Columns:
    """Return the columns of records whose one or two `fields` have been given the names of their pictures."""
    return dataclasses.replace(columns, image=fields[0], second_image=fields[1] if len(fields) > 1 else None)


def parquet_rows(path: Path, columns: Columns, without: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield the rows, with the name of each class in place of its number. Vectors and unused bytes are not read."""
    with _opened(path) as file:
        texts = [*find_roles(tuple(file.schema_arrow.names), "texts", columns).get("text", ()), "txt"]
        classes = {name: feature["names"] for name, feature in _features(file).items() if "names" in feature}
        names = []
        for field in file.schema_arrow:
            if _is_file_struct(field.type):
                names.append(f"{field.name}.path")
            elif field.name in texts or not _is_bulk(field.type):
                names.append(field.name)
        for row in _rows(file, [name for name in names if name.removesuffix(".path") not in without], _ROWS_AT_ONCE):
            yield with_class_names({name: _plain(value) for name, value in row.items()}, classes)


def with_class_names(row: Mapping[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Put names in place of the numbers in the fields that have `classes`. The hub's -1, for no label, stays."""
    named = {
        field: names[row[field]]
        for field, names in classes.items()
        if isinstance(row.get(field), int) and 0 <= row[field] < len(names)
    }
    return {**row, **named}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a file so that a column is read a page at a time, however large its row groups are."""
    parquet = extras.require("pyarrow.parquet", "parquet", f"Reading {path}")
    import pyarrow

    with path.open("rb") as stream:
        try:
            yield parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # The library's own errors of this class have none.
                raise
            raise Shard.damaged(path, error) from error


def _rows(file: Any, columns: list[str], at_once: int, group: int | None = None) -> Iterator[dict[str, Any]]:
    # Asked for several row groups, the library keeps what it has read of the earlier ones.
    for number in range(file.num_row_groups) if group is None else [group]:
        for batch in file.iter_batches(at_once, [number], columns, use_threads=False):
            yield from batch.to_pylist()


@functools.lru_cache(4)  # Threads that read ahead may be in the next group already, and a row may have two pictures.
def _spooled(path: Path, stamp: object, column: str, group: int) -> tuple[Spool, list[Span]]:
    """Copy a row group's pictures to the disk. Parquet can only be read from a group's start, and it may be huge."""
    spool = Spool()
    with _opened(path) as file:
        return spool, [spool.add(_file_in(row[column])[0]) for row in _rows(file, [column], _PICTURES_AT_ONCE, group)]


def _features(file: Any) -> dict[str, dict[str, Any]]:
    """Return what the `datasets` library has noted about each column."""
    notes = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = notes.get("info", {}).get("features", {})
    return {name: feature for name, feature in features.items() if isinstance(feature, dict)}


def _has_bytes(file: Any, column: str) -> bool:
    """Tell whether a column has any bytes, as far as the file's statistics say. Some only name their pictures."""
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    own = [chunk for chunk in chunks if chunk.path_in_schema in (column, f"{column}.bytes")]
    return any(not chunk.statistics or chunk.statistics.null_count != chunk.num_values for chunk in own)


def _file_in(cell: Any) -> tuple[bytes, str]:
    """Return the bytes and the name in a cell of a picture column. Either may be empty."""
    if isinstance(cell, dict):
        return cell["bytes"] or b"", cell.get("path") or ""
    return cell or b"", ""


def _plain(value: Any) -> Any:
    """Return a cell's value, or the name alone if the cell stands for a file."""
    return value["path"] if isinstance(value, dict) and value.keys() == {"path"} else value


def _is_bytes(data_type: Any) -> bool:
    from pyarrow import types

    return types.is_binary(data_type) or types.is_large_binary(data_type) or types.is_binary_view(data_type)


def _is_file_struct(data_type: Any) -> bool:
    from pyarrow import types

    return types.is_struct(data_type) and "bytes" in data_type.names


def _is_bulk(data_type: Any) -> bool:
    """Tell whether a column has bytes at any depth, or lists of fractions."""
    from pyarrow import types

    inner = [data_type.field(number).type for number in range(data_type.num_fields)]
    is_vector = not types.is_struct(data_type) and any(map(types.is_floating, inner))
    return is_vector or _holds_bytes(data_type)


def _holds_bytes(data_type: Any) -> bool:
    return _is_bytes(data_type) or any(_holds_bytes(data_type.field(n).type) for n in range(data_type.num_fields))
