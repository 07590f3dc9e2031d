"""Reads the captions of pictures from a source."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from vlp_jax.data.formats.entries import Annotations, ImageFiles, ImageMention, checked_row, gather, is_text
from vlp_jax.data.formats.fields import Fields, FormatError, LeftOut, plain
from vlp_jax.data.formats.folder import IMAGE_FILE, loose_name, picture_folder
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.errors import UserError

_CAPTION_NUMBER = re.compile(r"(?<=\w)#\d+$")  # dog.jpg#0


def read_captions(source: RecordSource, images: Path | ImageFiles | None = None) -> Annotations:
    """Returns each picture with its captions and split, and the folder in which the pictures are."""
    splits: dict[str, str] = {}

    def rows_of(fields: Fields) -> list[ImageMention]:
        rows = list(_rows(fields))
        name, split = rows[0].image, rows[0].split
        if split and splits.setdefault(name, split) != split:
            raise FormatError(f"{name} is in the split {split} here, and in {splits[name]} earlier. Choose one.")
        return rows

    rows = source.read("captions", rows_of, needed=("image", "text"))
    loose = source.require_splits({row.place: splits.get(row.image) for row in rows if row.caption})
    rows = [row for row in rows if row.place not in loose]
    if not (captioned := {row.image for row in rows if row.caption}):
        raise UserError(f"{source} holds no captions. Check that it is the right file, or give --caption-column.")
    source.skipped |= {row.place: "no caption" for row in rows if not row.caption and row.image in captioned}
    if isinstance(images, Path | None):
        images = picture_folder(source.path, list(dict.fromkeys(row.image for row in rows)), images)
    return Annotations(gather(_one_name_for_each_file(rows, images)), images)


def _one_name_for_each_file(rows: list[ImageMention], images: ImageFiles) -> Iterator[ImageMention]:
    """Gives names such as Dog.JPG and dog.jpg the first spelling, if they find one file: it must stay in one split."""
    spellings: dict[str, list[str]] = {}
    for row in rows:
        alike = spellings.setdefault(loose_name(IMAGE_FILE.sub("", row.image)), [])
        name = next((one for one in alike if one == row.image or images.file(one) == images.file(row.image)), row.image)
        if name not in alike:
            alike.append(name)
        yield dataclasses.replace(row, image=name)


def _rows(fields: Fields) -> Iterator[ImageMention]:
    for flag in fields.keys.get("rejected", ()):  # VizWiz marks spam and stock answers, FOIL its wrong captions.
        if str(fields.values[flag]).lower() in ("true", "1", "1.0", "yes"):
            raise LeftOut(f"marked {flag}")
    image, folder = _CAPTION_NUMBER.sub("", fields.text("image")), fields.text("folder")
    if image and folder and plain(fields.name("image")) == "filename":  # Karpathy's `filepath` goes in front.
        image = folder if re.split(r"[/\\]", folder)[-1] == image else f"{folder.rstrip('/')}/{image}"
    for caption in [text for text in fields.texts() if is_text(text)] or [""]:
        yield checked_row(ImageMention(fields.place, image, caption, fields.text("split"), fields.text("caption id")))
