"""Finds the image, the captions and the split among the columns of a table or the keys of a record."""

import ast
import contextlib
import dataclasses
import functools
import json
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from vlp_jax.data.annotations.entries import MAX_CAPTION_CHARACTERS, Row
from vlp_jax.errors import some

# In order of preference, and spelt as `plain` gives them.
IMAGE_NAMES = (
    "filename", "imagefilename", "imagepath", "imgpath", "imagefile", "imagename", "imgname", "image", "img",
    "filepath", "file", "path", "photo", "picture", "images", "imageid", "imgid", "photoid", "name", "id",
)  # fmt: skip
_CAPTION_NAMES = (
    "caption", "captions", "raw", "sentence", "sentences", "captiontext", "captionstext", "text", "description",
    "comment", "alttext", "alt", "title",
)  # fmt: skip
SPLIT_NAMES = ("split", "subset", "partition", "set")
_FOLDER_NAMES = ("filepath", "folder")
_CAPTION_ID_NAMES = ("sentid", "captionid", "id")


class FormatError(Exception):
    """What is wrong with a source, and the remedy. Whoever catches it adds the source's name."""


@functools.lru_cache(1024)  # The same few keys come with every record.
def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation, however its accents are encoded."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclasses.dataclass(frozen=True)
class Columns:
    """The names that the user gave, where the usual ones will not do."""

    image: str | None = None
    caption: str | None = None
    split: str | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Positions among a header's names."""

    image: int | None
    captions: tuple[int, ...]
    split: int | None = None
    folder: int | None = None  # Karpathy's `filepath`, which goes in front of `filename`

    def rows(self, values: Sequence[Any], place: str) -> Iterator[Row]:
        image, split, folder = (
            "" if at is None else scalar(values[at], place) for at in (self.image, self.split, self.folder)
        )
        if folder and image:
            image = folder if re.split(r"[/\\]", folder)[-1] == image else f"{folder.rstrip('/')}/{image}"
        captions = [caption for at in self.captions for caption in captions_in(values[at], place) if caption[0]]
        for caption, caption_id in captions or [("", "")]:
            yield Row(place, image, caption, split, caption_id)


def find_layout(header: Sequence[str], columns: Columns) -> Layout:
    names = [plain(name) for name in header]

    def position(given: str | None, usual: Sequence[str]) -> int | None:
        return next((names.index(name) for name in ([plain(given)] if given else usual) if name in names), None)

    stems = [name.rstrip("0123456789") for name in names]  # caption_1, caption_2 and so on
    caption = plain(columns.caption) if columns.caption else next((n for n in _CAPTION_NAMES if n in stems), None)
    image = position(columns.image, IMAGE_NAMES)
    return Layout(
        image=image,
        captions=tuple(at for at in range(len(names)) if caption in (names[at], stems[at])),
        split=position(columns.split, SPLIT_NAMES),
        folder=position(None, _FOLDER_NAMES) if image is not None and names[image] == "filename" else None,
    )


def lacking(role: str, header: Sequence[str], place: str) -> FormatError:
    found = some([repr(name[:40]) for name in header], most=12) or "nothing"
    return FormatError(f"{place}: found no {role} among {found}. Name the right one with --{role}-column.")


def scalar(value: Any, place: str) -> str:
    """A name, id or caption as text; 7, 7.0 and "7" are the same."""
    if isinstance(value, list | dict):
        raise FormatError(f"{place}: expected text or a number, and found {str(value)[:60]}. Correct that value.")
    if value is None or value != value:  # pandas writes NaN for a blank.
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def captions_in(value: Any, place: str) -> list[tuple[str, str]]:
    """The text and id of each caption in a string, an object such as {"raw": ..., "sentid": ...}, or a list of them."""
    if isinstance(value, str):
        value = _spelt_list(value.strip()) or value
    captions = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            captions.append((scalar(item, place), ""))
            continue
        fields = {plain(key): field for key, field in item.items()}
        if isinstance(fields.get("tokens"), list):
            fields.setdefault("text", " ".join(scalar(token, place) for token in fields["tokens"]))
        key = next((name for name in _CAPTION_NAMES if name in fields), None)
        if key is None:
            raise FormatError(f'{place}: a caption has no text among {some(list(item))}. Put it under "caption".')
        caption_id = next((fields[name] for name in _CAPTION_ID_NAMES if name in fields), None)
        captions.append((scalar(fields[key], place), scalar(caption_id, place)))
    return captions


def _spelt_list(text: str) -> list[str] | None:
    """The captions in a cell such as ["A dog.", "A pet."], which is how data frames save a list."""
    if re.match(r"""\[\s*["']""", text) and len(text) <= 100 * MAX_CAPTION_CHARACTERS:
        value = spelt_value(text)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return value
    return None


def spelt_value(text: str) -> Any:
    """What a cell spells as JSON or as a Python literal, or else None."""
    for parse in (json.loads, ast.literal_eval):
        with (
            contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return parse(text)
    return None
