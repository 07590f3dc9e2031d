"""Readers of the files and data sets in which people keep images' captions. docs/data.md lists the formats."""

import dataclasses
from pathlib import Path

from vlp_jax.data.annotations.document import read_document
from vlp_jax.data.annotations.entries import Annotations, Entry, gather, one_for_each_file
from vlp_jax.data.annotations.fields import Columns
from vlp_jax.data.annotations.folder import ImageFolder, default_folder
from vlp_jax.data.annotations.json_text import is_json, json_rows
from vlp_jax.data.annotations.table_text import caption_merit, table_rows
from vlp_jax.data.annotations.tfds_source import is_tfds, read_tfds
from vlp_jax.errors import UserError


def read_annotations(source: str, images: Path | None, columns: Columns, encoding: str | None = None) -> Annotations:
    """`source` is a file, or the name or folder of a TensorFlow Datasets data set."""
    path = Path(source).expanduser()
    if images is None and is_tfds(source):
        return read_tfds(source, columns)
    if path.is_dir():
        raise UserError(f"{source} is a folder. Give the file of captions, and the images' folder with --images.")
    if not path.exists():
        raise UserError(f"{source} does not exist. Give a file of captions, or a TFDS name without --images.")
    entries = read_entries(path, columns, encoding)
    folder = ImageFolder(images) if images else default_folder(path, [entry.name for entry in entries])
    return Annotations(one_for_each_file(entries, folder, path), folder)


def read_entries(path: Path, columns: Columns, encoding: str | None = None) -> list[Entry]:
    """The format is told from the contents, since a file's suffix often misleads."""
    document = read_document(path, encoding, caption_merit(columns))
    if not document.text.strip():
        raise UserError(f"{path} is empty. Give the file that holds the captions.")
    with document.blamed():
        rows = (json_rows if is_json(document.text) else table_rows)(document.text, columns)
        if document.is_sheet:
            rows = (dataclasses.replace(row, place=document.place(row.place)) for row in rows)
        return gather(rows, document.origin)
