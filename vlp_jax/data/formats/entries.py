"""Pictures with their captions, as the readers hand them on, and the one spelling of names, splits and texts."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from vlp_jax.data.formats.fields import BLANKS, FormatError, check_limit
from vlp_jax.errors import UserError

SPLITS = ("train", "val", "test")
MAX_CAPTION_CHARACTERS = 10_000
_NO_TEXT = frozenset({*BLANKS, "#name?", "#ref!", "#value!", "#div/0!", "#null!", "#num!", "#error!"})
_WHOLE = re.compile(r"(\d+)\.0+", re.ASCII)  # A data frame writes ids so if one is blank.
_SPLIT_SYNONYMS = {
    **dict.fromkeys(("training", "restval"), "train"),
    **dict.fromkeys(("valid", "validate", "validation", "dev", "development", "eval"), "val"),
    "testing": "test",
}
_SPLIT_NAME = re.compile(r"\w[\w-]{0,63}")  # It becomes a folder's name.
# Colour codes, control characters, and the half of an emoji that JSON can spell and UTF-8 cannot.
_UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff]")


@dataclasses.dataclass(frozen=True, slots=True)
class ImageMention:
    """One mention of an image, as a reader found it. A blank stands for what the source does not say."""

    place: str  # in the source, for messages: "line 7"
    image: str
    caption: str = ""
    split: str = ""
    caption_id: str = ""


@dataclasses.dataclass
class ImageEntry:
    name: str
    split: str | None
    captions: dict[str, str]  # id -> text; ids are unique in the source
    posts: Sequence[Mapping[str, Any]] = ()  # the words and labels of each caption, if they are posts
    has_image: bool = True  # Only posts may do without.


class ImageFiles(Protocol):
    """Where the images are. `str` of it names that place."""

    def has(self, name: str) -> bool: ...

    def file(self, name: str) -> Path | bytes: ...


@dataclasses.dataclass(frozen=True)
class Annotations:
    entries: list[ImageEntry]
    images: ImageFiles


def split_name(text: str) -> str:
    name = "_".join(unicodedata.normalize("NFKC", text).lower().split()).rstrip(".")
    return _SPLIT_SYNONYMS.get(name, name)


def checked_row(row: ImageMention) -> ImageMention:
    """Returns the row with its name, caption and split in their one spelling, or raises what is wrong with it."""
    name, split = image_name(row.image), split_name(row.split)
    caption = unicodedata.normalize("NFC", " ".join(_UNPRINTABLE.sub("", row.caption).split()))
    if not name:
        raise FormatError("the image's name is missing. Fill it in, or delete the entry.")
    check_limit(len(caption), MAX_CAPTION_CHARACTERS, "characters", "caption", "Shorten it, or close its quotes")
    if split and not _SPLIT_NAME.fullmatch(split):
        raise FormatError(f"{row.split[:80]!r} cannot be a split's name. Use train, val or test.")
    return ImageMention(row.place, name, caption, split, _UNPRINTABLE.sub("", row.caption_id))


def gather(rows: Iterable[ImageMention]) -> list[ImageEntry]:
    """Groups checked rows by image, in the order of first mention."""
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


def is_text(cell: str) -> bool:
    """Whether it is neither blank nor what a spreadsheet shows for a formula that failed."""
    return cell.strip().lower() not in _NO_TEXT


def without_point(text: str) -> str:
    return found[1] if (found := _WHOLE.fullmatch(text)) else text


def image_name(text: str) -> str:
    return without_point(_UNPRINTABLE.sub("", text).strip()).replace("\\", "/").removeprefix("./")


def id_key(value: object) -> str:
    """One spelling for 42, 42.0, "42" and "000042", and for accents however they are encoded."""
    text = without_point(str(int(value) if isinstance(value, float) and value.is_integer() else value).strip())
    return text.lstrip("0") or "0" if text.isascii() and text.isdigit() else unicodedata.normalize("NFC", text)
