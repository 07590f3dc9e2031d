"""A record of a source, and the role that each of its fields plays for each kind of data."""

import ast
import contextlib
import dataclasses
import functools
import json
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")  # as spreadsheets and data frames spell an empty cell

# A role's names are patterns of what `plain` gives, between spaces and in order of preference.
# "mapkey" stands for a record's key in JSON such as {"dog.jpg": ...}.
VIDEO = "(video|clip)(path|file|filename|name|id)?|vid"
CERTAIN_IDIOM = "idiom 词语|詞語 成语|成語 idioms"  # No other kind of file has these.
_FILE = "filename imagefilename imagepath imgpath imagefile imagename imgname image img filepath file path photo"
_FILE += " picture images imageids? imgid photoid"
_CAPTION = r"caption\d* captions\d* raw\d* sentence\d* sentences\d* captions?text\d* text\d* description\d*"
_CAPTION += r" comment\d* alttext\d* alt\d* title\d*"
_UNIT = "(at|ts|time|timestamp|times)?(in)?(s|sec|secs|seconds|ms|milliseconds|(h+)?mmss)?"
ROLES = {
    "captions": {
        "image": f"{_FILE} mapkey name id",
        "text": f"{_CAPTION} tokens",
        "folder": "filepath folder",
        "caption id": "sentid captionid",
        "rejected": "isrejected|isprecanned|foil",
    },
    "posts": {
        "words": "words tokens",
        "text": "text tweet tweettext fulltext post content sentence review comment caption",
        "id": "id postid tweetid guid",
        "image": _FILE,
        "aspects": "aspects aspect",
        "opinions": "opinions opinion",
        "sentiment": "sentiment polarity sentimentlabel label",
        "code": "emotionlabel",
        "pair": "pair anp",
    },
    "clips": {
        "image": f"(video|clip)(path|file|filename|name) {VIDEO} {_FILE} mapkey name id",
        "text": f"{_CAPTION} transcript subtitle narration query",
        "start": f"(clip|segment|t|time)?(starts?|begin|from){_UNIT}",
        "end": f"(clip|segment|t|time)?(ends?|stop|to){_UNIT}",
        "duration": f"(duration|dur){_UNIT}",
        "span": "timestamps? segment",
        "rate": "fps|framerate",
        "size": "entitysize size",
    },
    "idioms": {
        "idiom": f"{CERTAIN_IDIOM} expression phrase word mapkey",
        "text": "content context sentence passage 例句 句子 text",
        "sentiment": "majlabel 极性|極性 sentiment polarity label 情感",
        "emotion": "情感分类|情感分類 fineemotion emotion",
        "answers": "groundtruth",
        "span": "span",
        "unused": "filteroutx",  # SLIDE's mark of doubtful rows, which the original keeps
    },
    "texts": {"text": f"{_CAPTION} tweet post review content prompt query"},
}
ROLES["passages"] = ROLES["idioms"]
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = r"""(?:["'{}]|nan|None|null)"""  # how an item of a list in a cell begins or ends
_SPELT_LIST = re.compile(rf"(?:array\()?(\[\s*(?:{_ITEM}.*{_ITEM}[\s,]*)?\]|\('.*',.*\))(?:,\s*dtype.*)?", re.DOTALL)
_NUMPY_STRING = re.compile(rf"(?:np|numpy)\.str_\(({_STRING})\)")
_PRINTED = re.compile(  # what Python prints for bytes, a set or dict, a list with pandas' blank, and other objects
    rf"""b{_STRING}|[\[(]b['"].*[\])]|\{{['"].*['"]\}}|\[.*<NA>.*\]|dict_\w+\(\[.*\]\)|<.* at 0x\w+>""", re.DOTALL
)
_STRING_LIST = re.compile(rf"\[\s*(?:{_STRING}[\s,]*+)++\]", re.DOTALL)


class FormatError(Exception):
    """What is wrong with a row or a file, and the remedy. Whoever catches it adds the place."""


class LeftOut(FormatError):  # noqa: N818
    """The reason why a well-formed row is of no use. Any number of those may be left out."""


class Record(NamedTuple):
    """One row of a table or object of JSON."""

    place: str  # for messages: "line 7"
    values: Mapping[str, Any]
    fault: FormatError | None = None  # if it could not be parsed


@dataclasses.dataclass(frozen=True)
class Columns:
    """The names that the user gave, where the usual ones will not do."""

    image: str | None = None  # or the video's
    caption: str | None = None
    split: str | None = None
    ignored: tuple[str, ...] = ()

    def by_role(self) -> dict[str, str]:
        given = {"image": self.image, "text": self.caption, "split": self.split}
        return {role: name for role, name in given.items() if name}


@dataclasses.dataclass(frozen=True, slots=True)
class Fields:
    """A record whose values are looked up by role."""

    place: str
    values: Mapping[str, Any]
    keys: Mapping[str, list[str]]  # of each role that the record has

    def name(self, role: str) -> str:
        return self.keys[role][0] if role in self.keys else ""

    def value(self, role: str) -> Any:
        return self.values[self.keys[role][0]] if role in self.keys else None

    def text(self, role: str) -> str:
        return scalar(self.value(role))

    def texts(self) -> list[str]:
        """Returns the texts of every field for texts, each of which may hold a list."""
        if plain(self.name("text")) == "tokens":
            return [" ".join(map(scalar, listed(self.value("text"))))]
        keys = self.keys.get("text", ())
        return [written(scalar(item), key) for key in keys for item in listed(self.values[key])]


@functools.lru_cache(4096)  # The same few keys come with every record.
def plain(name: str) -> str:
    """Returns a column's name without its case, spaces and punctuation, however its accents are encoded."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def named(header: Iterable[str], patterns: str) -> list[str]:
    """Returns the names that fit the first of `patterns` that any name fits."""
    for pattern in patterns.split():
        if found := [name for name in header if re.fullmatch(pattern, plain(name))]:
            return found
    return []


@functools.lru_cache(1024)
def find_keys(header: tuple[str, ...], kind: str, columns: Columns) -> dict[str, list[str]]:
    """Returns the names in `header` that play each role."""
    names = [name for name in header if plain(name) not in map(plain, columns.ignored)]
    roles = {"split": "split subset partition set"} | ROLES[kind]
    roles |= {role: plain(name) for role, name in columns.by_role().items()}
    if columns.caption:
        roles |= {"text": rf"{plain(columns.caption)}\d*", "words": ""}
    keys = {role: found for role, patterns in roles.items() if (found := named(names, patterns))}
    if not columns.caption and named(keys.get("text", ()), r"description\d*"):
        keys["text"] = named(names, r"(title|description)\d*")  # In a catalogue, both describe the picture.
    return keys


def scalar(value: Any) -> str:
    """Returns a name, id or caption as text; 7, 7.0 and "7" are the same."""
    if isinstance(value, list | dict):
        raise FormatError(f"expected text or a number, and found {str(value)[:60]}. Correct that value.")
    if value is None or value != value:  # pandas writes NaN for a blank.
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def check_limit(count: int, limit: int, unit: str, owner: str, remedy: str = "Shorten it") -> None:
    if count > limit:
        raise FormatError(f"the {owner} has {count:,} {unit}, and the limit is {limit:,}. {remedy}.")


def written(text: str, field: str) -> str:
    """Returns the text, unless it is what Python prints for a value that is no text."""
    if _PRINTED.fullmatch(text):
        raise FormatError(f"{field} holds a printed Python value, {text[:40]}. Give plain text, or a list of texts.")
    return text


def listed(value: Any) -> list[Any]:
    """Returns the items of a list or of a cell that spells a list of texts. Any other value is the only item."""
    if isinstance(value, str) and value.startswith(("[", "(", "np.", "numpy.")):
        value = _NUMPY_STRING.sub(r"\1", f"[{value}]" if _NUMPY_STRING.fullmatch(value) else value)
    if isinstance(value, str) and (found := _SPELT_LIST.fullmatch(value.strip())):
        value = spelt_value(found[1])
        if not isinstance(value, list | tuple):
            raise FormatError('a cell holds a list that cannot be read. Write it as ["A dog.", "A pet."].')
    return list(value) if isinstance(value, list | tuple) else [value]


def spelt_value(text: str) -> Any:
    """Returns what a cell spells as JSON or as a Python literal, or else None."""
    if _STRING_LIST.fullmatch(text):  # NumPy writes no commas, and without them Python would glue the texts together.
        text = f"[{','.join(re.findall(_STRING, text, re.DOTALL))}]"
    for parse in (json.JSONDecoder(strict=False).decode, ast.literal_eval):
        with (
            contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return parse(text)
    return None
