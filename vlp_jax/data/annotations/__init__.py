"""Readers of the files and data sets in which people keep images' captions. docs/data.md lists the formats."""

from pathlib import Path

from vlp_jax.data.annotations.decoding import read_text
from vlp_jax.data.annotations.entries import Annotations, Entry, gather
from vlp_jax.data.annotations.fields import Columns, FormatError
from vlp_jax.data.annotations.folder import ImageFolder, default_folder
from vlp_jax.data.annotations.json_text import is_json, json_rows
from vlp_jax.data.annotations.table_text import table_rows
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
    return Annotations(entries, folder)


def read_entries(path: Path, columns: Columns, encoding: str | None = None) -> list[Entry]:
    """The format is told from the contents, since a file's suffix often misleads."""
    text = read_text(path, encoding)
    if not text.strip():
        raise UserError(f"{path} is empty. Give the file that holds the captions.")
    rows = json_rows if is_json(text) else table_rows
    try:
        return gather(rows(text, columns), path)
    except FormatError as error:
        raise UserError(f"{path}, {error}") from error
