"""Records and their fields: the role that each field has, and how its value is read.

A role is what a field is used as, such as "image", "text" or "start". Readers ask for a role and never for a name, so
that `file_name`, `Photo` and whatever --image-column names are all read by the same code.
"""

import ast
import contextlib
import dataclasses
import functools
import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")  # as spreadsheets and data frames spell an empty cell

# The names of a role are regular expressions for what `name_key` returns, between spaces and in order of preference.
# "mapkey" stands for a record's key in JSON such as {"dog.jpg": ...}.
VIDEO_NAMES = "(video|clip)(path|file|filename|name|id)?|vid"
IDIOM_NAMES = "idiom 词语|詞語 成语|成語 idioms"  # No other kind of file has these.
_SPLIT_NAMES = "split subset partition set"
FILE_NAMES = (
    "filename imagefilename imagepath imgpath imagefile imagename imgname image img filepath file path photo "
    "picture images imageids? imgid photoid"
)
_CAPTION_NAMES = (
    r"caption\d* captions\d* raw\d* sentence\d* sentences\d* captions?text\d* text\d* description\d* "
    r"comment\d* alttext\d* alt\d* title\d*"
)
_TIME_SUFFIX = "(at|ts|time|timestamp|times)?(in)?(s|sec|secs|seconds|ms|milliseconds|(h+)?mmss)?"
_IDIOM_ROLES = {
    "idiom": f"{IDIOM_NAMES} expression phrase word mapkey",
    "text": "content context sentence passage 例句 句子 text",
    "sentiment": "majlabel 极性|極性 sentiment polarity label 情感",
    "emotion": "情感分类|情感分類 fineemotion emotion",
    "answers": "groundtruth",
    "span": "span",
    "unused": "filteroutx",  # SLIDE's mark of doubtful rows, which the original keeps
}
# For each kind of data, its roles and the names of the fields that have them. Every kind also has the role "split".
ROLES = {
    "captions": {
        "image": f"{FILE_NAMES} mapkey name id",
        "text": f"{_CAPTION_NAMES} tokens",
        "folder": "filepath folder",
        "caption id": "sentid captionid",
        "rejected": "isrejected|isprecanned|foil",
    },
    "posts": {
        "words": "words tokens",
        "text": "text tweet tweettext fulltext post content sentence review comment caption",
        "id": "id postid tweetid guid",
        "image": FILE_NAMES,
        "aspects": "aspects aspect",
        "opinions": "opinions opinion",
        "sentiment": "sentiment polarity sentimentlabel label",
        "code": "emotionlabel",  # MVSA-Single's sentiment, as a number
        "pair": "pair anp",  # an adjective and a noun that describe the picture
    },
    "clips": {
        "image": f"(video|clip)(path|file|filename|name) {VIDEO_NAMES} {FILE_NAMES} mapkey name id",
        "text": f"{_CAPTION_NAMES} transcript subtitle narration query",
        "start": f"(clip|segment|t|time)?(starts?|begin|from){_TIME_SUFFIX}",
        "end": f"(clip|segment|t|time)?(ends?|stop|to){_TIME_SUFFIX}",
        "duration": f"(duration|dur){_TIME_SUFFIX}",
        "span": "timestamps? segment",  # the start and the end in one field
        "rate": "fps|framerate",
        "size": "entitysize size",
    },
    "idioms": _IDIOM_ROLES,
    "questions": {
        "split": f"{_SPLIT_NAMES} setname",
        "image": f"{FILE_NAMES} flickr30kid mapkey id",  # For two pictures, see `_PICTURE_PAIRS`.
        # In SNLI-VE, sentence1 is the caption for which the picture stands.
        "text": "question(text)? hypothesis sentence2 statement text sentence caption query prompt tweet description "
        "comment alttext alt raw captions?text title",
        "answer": r"answers?\d* directanswers (correct|gold|gt)answers?",
        "label": "label goldlabel labels class(name|label)? category",
        "answer type": "answertype",
        "id": "questionid qid qaid pairid identifier captionid id mapkey",
    },
    "texts": {"text": f"{_CAPTION_NAMES} tweet post review content prompt query question"},
    "passages": _IDIOM_ROLES,
}
_PICTURE = "(image|img|picture|photo|file)(path|file|filename|name|id)?"
# The names of two fields that give a text's first and second picture, in order of preference.
_PICTURE_PAIRS = [
    (
        f"{_PICTURE}{first}(path|file|name|id)?|{first}{_PICTURE}",
        f"{_PICTURE}{second}(path|file|name|id)?|{second}{_PICTURE}",
    )
    for first, second in (("0", "1"), ("1?", "2"), ("a", "b"), ("left", "right"), ("(first)?", "second"))
]

# A data frame that is saved as CSV has in its cells whatever Python prints for its values.
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM_EDGE = r"""(?:["'{}]|nan|None|null)"""  # how an item of a list begins or ends
_LIST_IN_CELL = re.compile(
    rf"(?:array\()?(\[\s*(?:{_ITEM_EDGE}.*{_ITEM_EDGE}[\s,]*)?\]|\('.*',.*\))(?:,\s*dtype.*)?", re.DOTALL
)
_LIST_OF_STRINGS = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*+)++\]", re.DOTALL)
_NUMPY_STRING = re.compile(rf"(?:np|numpy)\.str_\(({_QUOTED})\)")
_PRINTED_VALUE = re.compile(
    rf"""b{_QUOTED}            # bytes
    | [\[(]b['"].*[\])]        # a list of bytes
    | \{{['"].*['"]\}}         # a set or a dict
    | \[.*<NA>.*\]             # a list with pandas' blank
    | dict_\w+\(\[.*\]\)       # the keys or values of a dict
    | <.*[ ]at[ ]0x\w+>        # any other object
    """,
    re.DOTALL | re.VERBOSE,
)


class FormatError(Exception):
    """A fault in a record or a file, with its remedy. Whoever catches it adds the place."""


class UnusableRowError(FormatError):
    """The reason why a well-formed record is of no use. It is skipped, and does not count against its file."""


class Record(NamedTuple):
    """One line of a table, or one object of JSON."""

    place: str  # for messages: "line 7"
    values: Mapping[str, Any]  # by the field's name
    fault: FormatError | None = None  # if it could not be parsed


@dataclasses.dataclass(frozen=True)
class Columns:
    """The names of fields that the user gave with --image-column and its like, where the usual names will not do."""

    image: str | None = None  # or the video's
    caption: str | None = None
    split: str | None = None
    ignored: tuple[str, ...] = ()
    second_image: str | None = None
    answer: str | None = None
    label: str | None = None

    def by_role(self) -> dict[str, str]:
        """Return the names that were given, by their role."""
        names = {"image": self.image, "text": self.caption, "split": self.split}
        names |= {"second image": self.second_image, "answer": self.answer, "label": self.label}
        return {role: name for role, name in names.items() if name}


DEFAULT_COLUMNS = Columns()


@dataclasses.dataclass(frozen=True, slots=True)
class Fields:
    """A record whose values are looked up by role."""

    place: str
    values: Mapping[str, Any]
    roles: Mapping[str, list[str]]  # each role that the record has, with the names of its fields

    def name(self, role: str) -> str:
        """Return the name of the first field with this role, or "" if there is none."""
        return self.roles[role][0] if role in self.roles else ""

    def value(self, role: str) -> Any:
        """Return the value of the first field with this role, or None if there is none."""
        return self.values[self.roles[role][0]] if role in self.roles else None

    def text(self, role: str) -> str:
        """Return that value as text."""
        return as_text(self.value(role))

    def texts(self) -> list[str]:
        """Return all texts of the record. Several fields may have the role "text", and each may hold a list."""
        if name_key(self.name("text")) == "tokens":
            words = as_list(self.value("text"))
            return [" ".join(map(as_text, words))]
        names = self.roles.get("text", ())
        return [checked_text(as_text(item), name) for name in names for item in as_list(self.values[name])]


@functools.lru_cache(1024)
def find_roles(header: tuple[str, ...], kind: str, columns: Columns) -> dict[str, list[str]]:
    """Return the roles that the names in `header` have for a kind of data, each with its names."""
    ignored = set(map(name_key, columns.ignored))
    names = [name for name in header if name_key(name) not in ignored]

    patterns = {"split": _SPLIT_NAMES} | ROLES[kind]
    patterns |= {role: name_key(name) for role, name in columns.by_role().items()}
    if columns.caption:  # It may be numbered, as legend1 and legend2 are, and it replaces a post's words too.
        patterns |= {"text": rf"{name_key(columns.caption)}\d*", "words": ""}
    if kind == "questions":
        patterns |= _question_patterns(names, columns)

    roles = {}
    for role, role_patterns in patterns.items():
        if matches := matching_names(names, role_patterns):
            roles[role] = matches
    if not columns.caption and matching_names(roles.get("text", ()), r"description\d*"):
        roles["text"] = matching_names(names, r"(title|description)\d*")  # In a catalogue, both describe the picture.
    elif kind == "questions" and "text" in roles:
        roles["text"] = roles["text"][:1]  # A question has one text.
    return roles


def _question_patterns(names: Collection[str], columns: Columns) -> dict[str, str]:
    """Return the patterns for the roles of questions that depend on which other fields there are."""
    patterns = {}
    if columns.label:
        patterns["answer"] = ""
    elif columns.answer:
        patterns |= {"answer": rf"{name_key(columns.answer)}\d*", "label": ""}
    elif matching_names(names, ROLES["questions"]["answer"]):
        patterns["label"] = ""

    pairs = list(_PICTURE_PAIRS)
    if not matching_names(names, FILE_NAMES):  # Beside a picture, these are the sides of a box.
        pairs.append(("left", "right"))
    for first, second in pairs:
        firsts = matching_names([columns.image] if columns.image else names, first)
        seconds = matching_names([columns.second_image] if columns.second_image else names, second)
        if firsts and seconds:
            return patterns | {"image": name_key(firsts[0]), "second image": name_key(seconds[0])}
    return patterns


def matching_names(names: Collection[str], patterns: str) -> list[str]:
    """Return the names that match the first of the space-separated `patterns` that any name matches."""
    for pattern in patterns.split():
        if matches := [name for name in names if re.fullmatch(pattern, name_key(name))]:
            return matches
    return []


@functools.lru_cache(4096)  # The same few names come with every record.
def name_key(name: str) -> str:
    """Return a name without its case, spaces and punctuation, however its accents are encoded."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def as_text(value: Any) -> str:
    """Return a name, id or caption as text. The values 7, 7.0 and "7" give the same."""
    if isinstance(value, list | dict):
        raise FormatError(f"expected text or a number, and found {str(value)[:60]}. Correct that value.")
    if value is None or value != value:  # pandas writes NaN for a blank.
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()


def as_list(value: Any) -> list[Any]:
    """Return the items of a list, or of a cell in which a list of texts is written. Any other value is one item."""
    if isinstance(value, str):
        value = _without_numpy_strings(value)
        if match := _LIST_IN_CELL.fullmatch(value.strip()):
            value = parse_literal(match[1])
            if not isinstance(value, list | tuple):
                raise FormatError('a cell holds a list that cannot be read. Write it as ["A dog.", "A pet."].')
    return list(value) if isinstance(value, list | tuple) else [value]


def _without_numpy_strings(cell: str) -> str:
    """Rewrite NumPy's `np.str_('dog')` as `'dog'` within a list, and as a list of one where it stands alone."""
    if not cell.startswith(("[", "(", "np.", "numpy.")):
        return cell
    if _NUMPY_STRING.fullmatch(cell):
        cell = f"[{cell}]"
    return _NUMPY_STRING.sub(r"\1", cell)


def parse_literal(text: str) -> Any:
    """Return the value that a text gives as JSON or as a Python literal, or None if it is neither."""
    if _LIST_OF_STRINGS.fullmatch(text):  # NumPy writes no commas, and without them Python would glue the strings.
        strings = re.findall(_QUOTED, text, re.DOTALL)
        text = f"[{','.join(strings)}]"
    for parse in (json.JSONDecoder(strict=False).decode, ast.literal_eval):
        with (
            contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return parse(text)
    return None


def checked_text(text: str, field: str) -> str:
    """Return the text of a field, or refuse it if it is what Python prints for a value that is no text."""
    if _PRINTED_VALUE.fullmatch(text):
        raise FormatError(f"{field} holds a printed Python value, {text[:40]}. Give plain text, or a list of texts.")
    return text


def check_limit(count: int, limit: int, unit: str, owner: str, remedy: str = "Shorten it") -> None:
    """Refuse an `owner`, such as a caption, that has more than `limit` of a `unit`, such as characters."""
    if count > limit:
        raise FormatError(f"the {owner} has {count:,} {unit}, and the limit is {limit:,}. {remedy}.")
