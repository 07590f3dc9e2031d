"""What every reader of annotations produces, and the checks that all formats share."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from vlp_jax.console import log
from vlp_jax.data.annotations.folder import IMAGE_FILE, loose_name
from vlp_jax.errors import UserError

SPLITS = ("train", "val", "test")
MAX_CAPTION_CHARACTERS = 10_000
BLANKS = ("", "na", "n/a", "#n/a", "nan", "null")  # as spreadsheets and data frames spell an empty cell
_NO_TEXT = frozenset({*BLANKS, "#name?", "#ref!", "#value!", "#div/0!", "#null!", "#num!", "#error!"})
_WHOLE = re.compile(r"(\d+)\.0+", re.ASCII)  # A data frame writes ids so if one is blank.
_SPLIT_SYNONYMS = {
    **dict.fromkeys(("training", "restval"), "train"),
    **dict.fromkeys(("valid", "validation", "dev", "development", "eval"), "val"),
    "testing": "test",
}
_SPLIT_NAME = re.compile(r"\w[\w-]{0,63}")  # It becomes a folder's name.
# Colour codes, control characters, and the half of an emoji that JSON can spell and UTF-8 cannot.
_UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff]")


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """One mention of an image, as a reader found it. A blank stands for what the source does not say."""

    place: str  # in the source, for messages: "line 7"
    image: str
    caption: str = ""
    split: str = ""
    caption_id: str = ""


@dataclasses.dataclass
class Entry:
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
    entries: list[Entry]
    images: ImageFiles


def split_name(text: str) -> str:
    name = "_".join(unicodedata.normalize("NFKC", text).lower().split()).rstrip(".")
    return _SPLIT_SYNONYMS.get(name, name)


def gather(rows: Iterable[Row], origin: object) -> list[Entry]:
    """Groups rows by image, in the order of first mention. Without an `origin`, their places name it."""
    entries: dict[str, Entry] = {}
    first_places: dict[str, str] = {}
    caption_ids: set[str] = set()
    blank_places = []
    for row in rows:
        place = f"{origin}, {row.place}" if origin else row.place
        name, caption = image_name(row.image), _tidy(row.caption)
        if not name:
            raise UserError(f"{place}: the image's name is missing. Fill it in, or delete the entry.")
        if len(caption) > MAX_CAPTION_CHARACTERS:
            raise UserError(
                f"{place}: the caption has {len(caption):,} characters, and the limit is {MAX_CAPTION_CHARACTERS:,}. "
                "Shorten it, or close its quotation marks."
            )
        entry = entries.setdefault(unicodedata.normalize("NFKC", name), Entry(name, None, {}))
        first_places.setdefault(entry.name, row.place)
        _set_split(entry, row.split, place)
        if is_text(caption):
            caption_id = _UNPRINTABLE.sub("", row.caption_id)
            if not caption_id or caption_id in caption_ids or "#" in caption_id:
                caption_id = f"{entry.name}#{len(entry.captions)}"
            caption_ids.add(caption_id)
            entry.captions[caption_id] = caption
        else:
            blank_places.append(row.place)

    origin = origin or "The source"
    if not caption_ids:
        raise UserError(
            f"{origin} holds no captions. Check that it is the right file, or name them with --caption-column."
        )
    if blank_places:
        log.warning("%s: entries without a caption: %d, the first at %s.", origin, len(blank_places), blank_places[0])
    unassigned = [entry.name for entry in entries.values() if entry.captions and entry.split is None]
    if unassigned and any(entry.split for entry in entries.values()):
        raise UserError(
            f"{origin}, {first_places[unassigned[0]]}: {unassigned[0]} has no split, though other images have one. "
            "Give every image a split, or none."
        )
    return list(entries.values())


def one_for_each_file(entries: Sequence[Entry], images: ImageFiles, origin: object) -> list[Entry]:
    """Joins the entries of names such as Dog.JPG and dog.jpg, if they find one file: it must stay in one split."""
    alike: dict[str, list[Entry]] = {}
    kept = []
    for entry in entries:
        earlier = alike.setdefault(loose_name(IMAGE_FILE.sub("", entry.name)), [])
        if same := next((one for one in earlier if images.file(one.name) == images.file(entry.name)), None):
            _set_split(same, entry.split or "", f"{origin}, at {entry.name}")
            same.captions |= entry.captions
        else:
            earlier.append(entry)
            kept.append(entry)
    return kept


def _tidy(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(_UNPRINTABLE.sub("", caption).split()))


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


def _set_split(entry: Entry, text: str, place: str) -> None:
    if not (split := split_name(text)):
        return
    if not _SPLIT_NAME.fullmatch(split):
        raise UserError(f"{place}: {text[:80]!r} cannot be a split's name. Use train, val or test.")
    if entry.split not in (None, split):
        raise UserError(
            f"{place}: {entry.name} is in the split {split} here, and in {entry.split} earlier. "
            "Put all of an image's captions in one split."
        )
    entry.split = split
