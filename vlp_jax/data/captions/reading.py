"""Reads the captions of pictures from a source. docs/data.md lists the fields."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from vlp_jax.data.formats.entries import Annotations, CaptionRow, ImageFiles, checked_row, group_by_image, is_blank
from vlp_jax.data.formats.fields import Fields, FormatError, UnusableRowError, name_key
from vlp_jax.data.formats.paths import IMAGE_FILE, loose_name, picture_folder
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.errors import UserError

_CAPTION_NUMBER = re.compile(r"(?<=\w)#\d+$")  # dog.jpg#0


def read_captions(source: RecordSource, images: Path | None = None) -> Annotations:
    """Return each picture with its captions and split, and the pictures' files.

    Without `images`, the files are looked for beside the source, unless it holds them.
    """
    if source.pictures and source.columns.second_image:
        raise UserError(
            f"{source} has two pictures in a row, {source.columns.image} and {source.columns.second_image}. "
            "Name one with --image-column, and its texts with --caption-column."
        )
    splits: dict[str, str] = {}  # by picture. One of its records is enough to give it.

    def convert(fields: Fields) -> list[CaptionRow]:
        rows = _caption_rows(fields)
        name, split = rows[0].image, rows[0].split
        if split and splits.setdefault(name, split) != split:
            raise FormatError(f"{name} is in the split {split} here, and in {splits[name]} earlier. Choose one.")
        return rows

    rows = source.read("captions", convert, needed=("image", "text"))
    unsplit = source.reject_unsplit({row.place: splits.get(row.image) for row in rows if row.caption})
    rows = [row for row in rows if row.place not in unsplit]

    captioned = {row.image for row in rows if row.caption}
    if not captioned:
        raise UserError(f"{source} holds no captions. Check that it is the right file, or give --caption-column.")
    # A picture without any caption keeps its entry, and is not counted as skipped here.
    source.skipped |= {row.place: "no caption" for row in rows if not row.caption and row.image in captioned}

    files = source.pictures or picture_folder(source.path, list(dict.fromkeys(row.image for row in rows)), images)
    return Annotations(group_by_image(_with_one_name_per_file(rows, files)), files)


def _caption_rows(fields: Fields) -> list[CaptionRow]:
    """Return a row for each caption of a record, or one row without a caption if it has none."""
    for flag in fields.roles.get("rejected", ()):  # VizWiz marks spam and stock answers, FOIL its wrong captions.
        if str(fields.values[flag]).lower() in ("true", "1", "1.0", "yes"):
            raise UnusableRowError(f"marked {flag}")
    image = _picture_name(fields)
    captions = [text for text in fields.texts() if not is_blank(text)] or [""]
    split = fields.text("split")
    caption_id = fields.text("caption id")
    return [checked_row(CaptionRow(fields.place, image, caption, split, caption_id)) for caption in captions]


def _picture_name(fields: Fields) -> str:
    """Return the name of a record's picture. Karpathy's files give it in two parts, `filepath` and `filename`."""
    name = _CAPTION_NUMBER.sub("", fields.text("image"))
    folder = fields.text("folder")
    if not name or not folder or name_key(fields.name("image")) != "filename":
        return name
    is_whole_path = re.split(r"[/\\]", folder)[-1] == name
    return folder if is_whole_path else f"{folder.rstrip('/')}/{name}"


def _with_one_name_per_file(rows: list[CaptionRow], images: ImageFiles) -> Iterator[CaptionRow]:
    """Give names such as Dog.JPG and dog.jpg the first spelling, if they find one file: it must stay in one split."""
    names_by_stem: dict[str, list[str]] = {}
    for row in rows:
        similar = names_by_stem.setdefault(loose_name(IMAGE_FILE.sub("", row.image)), [])
        for name in similar:
            if name == row.image or images.file(name) == images.file(row.image):
                yield dataclasses.replace(row, image=name)
                break
        else:
            similar.append(row.image)
            yield row
