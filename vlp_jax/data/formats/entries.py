"""What the readers hand on: rows that are grouped by picture, with their names, splits and texts in one spelling."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from vlp_jax.data.formats.embedded import File
from vlp_jax.data.formats.fields import BLANKS, FormatError, check_limit
from vlp_jax.errors import UserError

SPLITS = ("train", "val", "test")
MAX_CAPTION_CHARACTERS = 10_000
_SPLIT_SYNONYMS = {
    **dict.fromkeys(("training", "restval"), "train"),
    **dict.fromkeys(("valid", "validate", "validation", "dev", "development", "eval"), "val"),
    "testing": "test",
}
_SPLIT_NAME = re.compile(r"\w[\w-]{0,63}")  # It becomes a folder's name.
_NO_TEXT = frozenset({*BLANKS, "#name?", "#ref!", "#value!", "#div/0!", "#null!", "#num!", "#error!"})
_WHOLE_FLOAT = re.compile(r"(\d+)\.0+", re.ASCII)
# Colour codes, control characters, and the half of an emoji that JSON can spell and UTF-8 cannot.
_UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff]")


@dataclasses.dataclass(frozen=True, slots=True)
class CaptionRow:
    """One caption of one picture. What the source does not say is "", and that may be the caption too."""

    place: str  # in the source, for messages: "line 7"
    image: str
    caption: str = ""
    split: str = ""
    caption_id: str = ""


@dataclasses.dataclass
class ImageEntry:
    """A picture with its split and all its captions. `prepare` also plans clips and idioms in this form."""

    name: str
    split: str | None
    captions: dict[str, str]  # the texts by their ids, which are unique in the source
    posts: Sequence[Mapping[str, Any]] = ()  # the words and labels of each caption, if they are posts
    has_image: bool = True  # Posts may do without a picture, and idioms have none.


class ImageFiles(Protocol):
    """The files of a source's pictures. Its `str` says where they are."""

    def has(self, name: str) -> bool:
        """Return whether there is a picture of that name."""

    def file(self, name: str) -> File:
        """Return a picture's file."""


@dataclasses.dataclass(frozen=True)
class Annotations:
    """All pictures that a source names, and their files."""

    entries: list[ImageEntry]
    images: ImageFiles


def checked_row(row: CaptionRow) -> CaptionRow:
    """Return the row with its name, caption and split in their one spelling, or refuse it."""
    name = image_name(row.image)
    if not name:
        raise FormatError("the image's name is missing. Fill it in, or delete the entry.")

    caption = single_spaced(row.caption)
    check_limit(len(caption), MAX_CAPTION_CHARACTERS, "characters", "caption", "Shorten it, or close its quotes")

    split = split_name(row.split)
    if split and not _SPLIT_NAME.fullmatch(split):
        raise FormatError(f"{row.split[:80]!r} cannot be a split's name. Use train, val or test.")
    return CaptionRow(row.place, name, caption, split, _UNPRINTABLE.sub("", row.caption_id))


def single_spaced(text: str) -> str:
    """Return a text with single spaces and composed accents, and without control characters."""
    return unicodedata.normalize("NFC", " ".join(_UNPRINTABLE.sub("", text).split()))


def group_by_image(rows: Iterable[CaptionRow]) -> list[ImageEntry]:
    """Group checked rows by picture, in the order in which the pictures first occur.

    A caption keeps the source's id if that is unique. Otherwise it gets one such as dog.jpg#0.
    """
    entries: dict[str, ImageEntry] = {}
    caption_ids: set[str] = set()
    for row in rows:
        entry = entries.setdefault(unicodedata.normalize("NFKC", row.image), ImageEntry(row.image, None, {}))
        if row.split and entry.split not in (None, row.split):
            raise UserError(f"{row.place}: {entry.name} is in the split {entry.split} already. Choose one.")
        entry.split = row.split or entry.split
        if row.caption:
            caption_id = row.caption_id
            if not caption_id or caption_id in caption_ids or "#" in caption_id:
                caption_id = f"{entry.name}#{len(entry.captions)}"
            caption_ids.add(caption_id)
            entry.captions[caption_id] = row.caption
    return list(entries.values())


def split_name(text: str) -> str:
    """Return a split's name in its one spelling: "Training" gives train, and "dev" gives val."""
    name = "_".join(unicodedata.normalize("NFKC", text).lower().split()).rstrip(".")
    return _SPLIT_SYNONYMS.get(name, name)


def image_name(text: str) -> str:
    """Return the name of a picture or a video in its one spelling, which has forward slashes."""
    name = strip_decimal_point(_UNPRINTABLE.sub("", text).strip())
    return name.replace("\\", "/").removeprefix("./")


def id_key(value: object) -> str:
    """Return an id in its one spelling, which is the same for 42, 42.0, "42" and "000042", and for any accents."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = strip_decimal_point(str(value).strip())
    if text.isascii() and text.isdigit():
        return text.lstrip("0") or "0"
    return unicodedata.normalize("NFC", text)


def strip_decimal_point(text: str) -> str:
    """Turn "42.0" into "42". A data frame writes all ids of a column with a point if one of them is blank."""
    match = _WHOLE_FLOAT.fullmatch(text)
    return match[1] if match else text


def is_blank(cell: str) -> bool:
    """Return whether a cell is empty, says that it is, or has what a spreadsheet shows for a formula that failed."""
    return cell.strip().lower() in _NO_TEXT
