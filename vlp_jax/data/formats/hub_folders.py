"""Reads published folders whose pictures are files of their own: the Hugging Face hub's, and img2dataset's.

An image folder has a metadata file, or one in the folder of each split. Its `file_name` starts from that file's folder.
"""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from vlp_jax import files
from vlp_jax.data.formats.embedded import with_usual_names
from vlp_jax.data.formats.fields import Columns, FormatError, Record, name_key
from vlp_jax.data.formats.paths import IMAGE_FILE, FileList
from vlp_jax.data.formats.reading import decode_file, read_file
from vlp_jax.data.formats.shard_set import split_in_path, splits_in_names, with_split
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.errors import UserError

METADATA_FILE = re.compile(r"(?:^|/)metadata\.(?:csv|jsonl|parquet)$", re.IGNORECASE)
_STATS = "_stats.json"  # img2dataset writes such a file beside each folder of pictures.


def read_metadata(listed: FileList, columns: Columns, encoding: str | None) -> RecordSource | None:
    """Return the records of all metadata files, with names that start from the root, or None if there are none."""
    names = list(filter(METADATA_FILE.search, listed.names))
    folders = [name.rpartition("/")[0] for name in names]
    if len(set(folders)) < len(folders):
        twice = next(folder for folder in folders if folders.count(folder) > 1)
        raise UserError(f"{listed.root / twice} has two metadata files. Move one away.")
    return _joined(listed, names, "an image folder", columns, encoding)


def read_img2dataset(listed: FileList, columns: Columns, encoding: str | None) -> RecordSource | None:
    """Return the records of pictures such as 00000/17.jpg, with 17.txt and 17.json, or None in any other folder."""
    root, names = listed
    folders = {name.removesuffix(_STATS) for name in names if name.endswith(_STATS)}
    pictures = [name for name in names if IMAGE_FILE.search(name) and name.rpartition("/")[0] in folders]
    records = []
    for name in pictures:
        notes, caption = (root / name).with_suffix(".json"), (root / name).with_suffix(".txt")
        try:
            sample: dict[str, object] = {"json": files.read_json_object(notes)} if notes.is_file() else {}
            if caption.is_file():
                sample["txt"] = decode_file(caption, encoding)
        except UserError as error:  # Among many files, a bad one counts as a bad row.
            records.append(Record(name, {}, FormatError(str(error))))
        else:
            values = with_usual_names(sample, columns) | {"image": name}
            records.append(Record(name, with_split(values, split_in_path(name), columns)))
    columns = dataclasses.replace(columns, image="image")
    return RecordSource(str(root), root, "img2dataset's files", records, columns) if records else None


def read_parquet_tables(listed: FileList, columns: Columns) -> RecordSource | None:
    """Return the records of all Parquet files, or None if there are none."""
    names = [name for name in listed.names if name.lower().endswith(".parquet")]
    return _joined(listed, names, "tables without pictures", columns, None)


def _joined(
    listed: FileList, names: Sequence[str], layout: str, columns: Columns, encoding: str | None
) -> RecordSource | None:
    """Join the records of some tables, each with the split that its file's name or folder gives."""
    records, formats = [], set()
    for name, split in splits_in_names(listed.root, names).items():
        source = read_file(listed.root / name, columns, encoding)
        formats.add(source.format)
        folder = PurePosixPath(name).parent if METADATA_FILE.search(name) else PurePosixPath()
        for place, values, fault in source.records:
            paths = {field: _within(folder, value) for field, value in values.items() if _names_file(field, columns)}
            records.append(Record(place, with_split({**values, **paths}, split, columns), fault))
    if not names:
        return None
    origin = listed.root / names[0] if len(names) == 1 else listed.root
    return RecordSource(str(origin), listed.root, f"{layout}: {', '.join(sorted(formats))}", records, columns)


def _names_file(field: str, columns: Columns) -> bool:
    """Tell whether a field has the name of a file. The hub's are called file_name, or end so."""
    return name_key(field).endswith(("filename", "filenames")) or field in (columns.image, columns.second_image)


def _within(folder: PurePosixPath, value: object) -> object:
    if isinstance(value, list):
        return [_within(folder, name) for name in value]
    return str(folder / value.strip()) if isinstance(value, str) and value.strip() else value
