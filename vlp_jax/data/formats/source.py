"""A source of records, and the rules by which every kind of data reads it.

A few malformed records are skipped and listed, and more than a few refuse the source. A field that has no role is
passed over, unless it looks as if it changed what the rows mean.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from vlp_jax.console import log
from vlp_jax.data.formats.entries import SPLITS, ImageFiles, split_name
from vlp_jax.data.formats.fields import (
    BLANKS,
    Columns,
    Fields,
    FormatError,
    Record,
    UnusableRowError,
    find_roles,
    name_key,
)
from vlp_jax.data.formats.paths import IMAGE_FILE
from vlp_jax.errors import UserError, some

RowT = TypeVar("RowT")

SPLIT_WORD = "(train|val|valid|dev|test)(ing|ation|val)?"
LABEL_ADVICE = "For class labels, use --label-column."
_MAX_BAD_SHARE = 0.02  # More malformed records than this mean that the file is not what it is taken for.
_MIN_RISKY_SHARE = 0.9  # A field is risky if more than this share of its values look so.
_SAMPLED_RECORDS = 2000  # About so many are looked at to tell that.


@dataclasses.dataclass
class RecordSource:
    """The records of a file, a folder or a program, and an account of how they were read."""

    origin: str  # for messages
    path: Path  # the file or folder, beside which pictures and videos are looked for
    format: str  # such as "JSON, COCO"
    records: list[Record]
    columns: Columns
    used: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # the names of the fields read, by role
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # why each record was skipped, by its place
    fault_count: int = 0
    pictures: ImageFiles | None = None  # if it holds them itself

    def __str__(self) -> str:
        return self.origin

    def names(self) -> tuple[str, ...]:
        """Return the names of the fields of all records."""
        return tuple(dict.fromkeys(name for record in self.records for name in record.values))

    def read(self, kind: str, convert: Callable[[Fields], Iterable[RowT]], needed: Sequence[str] = ()) -> list[RowT]:
        """Return the rows that `convert` makes of each record, whose fields have the roles of `kind`.

        A record for which it raises `FormatError` is skipped. A source that lacks a `needed` role is refused.
        """
        self._take_splits_from_folders(kind)
        headers = dict.fromkeys(tuple(record.values) for record in self.records)
        roles_by_header = {header: find_roles(header, kind, self.columns) for header in headers}
        for roles in roles_by_header.values():
            for role, names in roles.items():
                self.used[role] = list(dict.fromkeys([*self.used.get(role, ()), *names]))
        if any(headers):  # Otherwise no record could be parsed, and their faults say more.
            self._require_roles(kind, [*needed, *self.columns.by_role()])
        self._refuse_risky_fields(kind)

        rows: list[RowT] = []
        faults = {}
        for place, values, fault in self.records:
            try:
                if fault:
                    raise fault
                fields = Fields(place, values, roles_by_header[tuple(values)])
                rows += list(convert(fields))  # A record that fails midway adds no row.
            except UnusableRowError as reason:
                self.skipped[place] = str(reason)
            except FormatError as error:
                faults[place] = str(error)
        self.reject(faults)
        return rows

    def reject(self, faults: dict[str, str]) -> None:
        """List malformed records as skipped, or refuse the source if they are many. `faults` has reasons by place."""
        self.fault_count += len(faults)
        if faults and self.fault_count > _MAX_BAD_SHARE * len(self.records):
            place, reason = next(iter(faults.items()))
            message = f"{place}: {reason}"
            if self.fault_count > 1:
                message += f" ({self.fault_count:,} of {len(self.records):,} rows have a fault.)"
            raise UserError(message)
        self.skipped |= faults

    def reject_unsplit(self, splits_by_place: dict[str, str | None]) -> set[str]:
        """Reject the rows that have no split although others have one, and return their places."""
        if not any(splits_by_place.values()):
            return set()
        places = [place for place, split in splits_by_place.items() if not split]
        self.reject(dict.fromkeys(places, "it has no split, though others have one. Give all a split, or none."))
        return set(places)

    def warn_of_skipped(self) -> None:
        """Log how many records were skipped, for a command that writes no list of them."""
        if self.skipped:
            place, reason = next(iter(self.skipped.items()))
            log.warning(f"Entries left out: {len(self.skipped):,}. The first is {place}: {reason}")

    def _take_splits_from_folders(self, kind: str) -> None:
        """Give the records the splits in their files' names, such as train/a.jpg and test/b.jpg, if they have none."""
        roles = find_roles(self.names(), kind, self.columns)
        if "image" not in roles or "split" in roles:
            return
        splits = [_split_in_path(str(record.values.get(roles["image"][0]))) for record in self.records]
        if len(set(splits) - {""}) > 1:
            self.records = [
                record._replace(values={**record.values, "split": split})
                for record, split in zip(self.records, splits, strict=True)
            ]

    def _require_roles(self, kind: str, roles: Iterable[str]) -> None:
        options = {"text": "caption", "image": "video" if kind == "clips" else "image", "second image": "second-image"}
        for role in roles:
            if role not in self.used:
                message = f"{self}: {missing_column_message(options.get(role, role), self.names())}"
                if (kind, role) == ("captions", "text") and not self.columns.caption:
                    message += f" {LABEL_ADVICE}"
                raise UserError(message)

    def _refuse_risky_fields(self, kind: str) -> None:
        """Refuse a field that is neither read nor ignored, and that looks like one of `_RISKS`."""
        accounted_for = {name_key(name) for names in (*self.used.values(), self.columns.ignored) for name in names}
        risks = [risk for risk in _RISKS if kind in risk.kinds and self.used.keys().isdisjoint(risk.unless_roles)]
        for name in self.names():
            if name_key(name) in accounted_for:
                continue
            words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()  # "isValid" gives "is valid".
            for risk in risks:
                if re.search(risk.name, words) and self._values_fit(name, risk):
                    raise UserError(
                        f"{self}: the field {name!r} looks like {risk.holds}, and is not understood. "
                        f"{risk.remedy}. If it does not matter, give `prepare` --ignore-column {name!r}."
                    )

    def _values_fit(self, name: str, risk: "_Risk") -> bool:
        """Return whether nearly all values of a field, blanks aside, are like those that `risk` describes."""
        is_flag = risk.holds == "flags"
        step = 1 if is_flag else 1 + len(self.records) // _SAMPLED_RECORDS  # A flag may be set on one row alone.
        values = [record.values.get(name) for record in self.records[::step]]
        counts = collections.Counter("" if value is None else str(value).strip().lower() for value in values)
        if is_flag and len(counts) <= 1:  # It tells no rows apart.
            return False
        filled = {text: count for text, count in counts.items() if text not in (*BLANKS, "[]")}
        fitting = sum(count for text, count in filled.items() if re.fullmatch(risk.values, text[:200], re.DOTALL))
        return fitting > _MIN_RISKY_SHARE * sum(filled.values())


def missing_column_message(option: str, names: Iterable[str]) -> str:
    """Return the message that none of a source's `names` is the column for `option`, such as "image" or "caption"."""
    listing = some([repr(name[:40]) for name in names], most=12) or "nothing"
    return f"found no {option} among {listing}. Name the right one with --{option}-column."


def _split_in_path(path: str) -> str:
    """Return the split after which the innermost such folder of a path is named, or "" if there is none."""
    folders = re.split(r"[/\\]", path)[:-1]
    return next((name for name in map(split_name, reversed(folders)) if name in SPLITS), "")


class _Risk(NamedTuple):
    """A sort of field that changes what a row means, so that it must not be passed over in silence."""

    holds: str  # what the message says that it looks like
    remedy: str
    name: str = ""  # a pattern that is searched for in its name, in lower case and with spaces between the words
    values: str = ".+"  # a pattern that nearly all its values match, in lower case
    kinds: tuple[str, ...] = ("captions", "posts", "clips", "idioms", "questions")
    unless_roles: tuple[str, ...] = ()  # If the source has one of these, that says what this field would.


_YES_OR_NO = r"true|false|yes|no|[xyn]|[01](\.0)?"
CODED_LABEL = rf"{_YES_OR_NO}|-1|2"
_TIME = r"\d{1,7}([:.,]\d+)*"
_SPLIT_REMEDY = "Write train, val or test in a field called split"
_FLAG_REMEDY = "Delete the rows that it rules out, and then the field"
_TIME_REMEDY = "Give seconds, in fields called start and end"
_LABEL_REMEDY = "Write positive, neutral or negative in a field called sentiment"
_LABEL_ROLES = ("sentiment", "code", "aspects")
_RISKS = (
    _Risk(  # such as usage: Training
        "splits",
        "Name it with --split-column",
        values=rf"((public|private)[\W_]?)?({SPLIT_WORD}|fold)[\W_]?(\d*|[a-z]|seen|unseen|set|data)",
        unless_roles=("split",),
    ),
    _Risk(  # such as fold: 3
        "splits",
        _SPLIT_REMEDY,
        name=r"split|\bk?fold\b|\b(is|in) (train|test|val)",
        values=".{1,20}",
        unless_roles=("split",),
    ),
    _Risk(  # such as train: TRUE
        "splits", _SPLIT_REMEDY, name=rf"^(?!valid$){SPLIT_WORD}( set)?$", values=_YES_OR_NO, unless_roles=("split",)
    ),
    _Risk(  # such as is_deleted: 1
        "flags",
        _FLAG_REMEDY,
        name=r"\bis \w|reject|spam|delet|remov|exclu|skip|ignor|valid|keep|flag|\bbad|\bdrop|filter|"
        r"discard|approv|usable|duplicate|correct|foil|\bmatch",
        values=_YES_OR_NO,
    ),
    _Risk(  # such as label: 0, for a text that does not fit its picture
        "flags",
        f"{_FLAG_REMEDY}, or name it with --label-column to classify the texts",
        name=r"^label$",
        values=CODED_LABEL,
        kinds=("captions", "clips"),
    ),
    _Risk(  # such as StartFrame: 10
        "times",
        _TIME_REMEDY,
        name=r"start|begin|\b(end|stop|in|out|from|to|onset|offset|t ?[012]|ts|sec(ond)?s?)\b|time|"
        r"window|span|^segment|moment|interval|range|^frames?\b(?! (count|rate|size|width|height))",
        values=rf"[\[(\s]*{_TIME}s?([-\u2013>,\s\[\]()]+({_TIME}s?)?)*",
        kinds=("clips",),
        unless_roles=("start", "span"),
    ),
    _Risk(  # such as when: 0:01-0:03
        "times",
        _TIME_REMEDY,
        values=r"\d+:\d\d[\d:.]*\s*[-\u2013]+>?\s*\d+:\d\d[\d:.]*",
        kinds=("clips",),
        unless_roles=("start", "span"),
    ),
    _Risk(  # such as stars: 4
        "labels",
        _LABEL_REMEDY,
        name=r"label|sentiment|polarit|emotion|\b(class|rating|stars|stance)\b",
        kinds=("posts",),
        unless_roles=_LABEL_ROLES,
    ),
    _Risk(  # such as mood: positive
        "labels",
        _LABEL_REMEDY,
        values="pos(itive)?|neg(ative)?|neu(tral)?",
        kinds=("posts",),
        unless_roles=_LABEL_ROLES,
    ),
    _Risk(  # such as targets: ["tea"]
        "labels",
        'Write spans such as [{"term": "tea", "polarity": "positive"}] in a field called aspects',
        name=r"aspect|target|\bterms?\b|triple|quad|^labels$|annotations|(ner|bio) tags",
        kinds=("posts",),
        unless_roles=("aspects",),
    ),
    _Risk(  # such as frage: Was ist das?
        "texts",
        "Name it with --caption-column",
        values=r"\S+(\s+\S+){2,}",
        kinds=("questions",),
        unless_roles=("text",),
    ),
    _Risk(  # such as after: b.jpg
        "further pictures",
        "A text may have two: name the second with --second-image-column",
        name=r"\d|second|other|right|after",
        values=rf"(?!\w+://).*{IMAGE_FILE.pattern}",
        kinds=("questions",),
    ),
    _Risk(  # such as choices: ["a dog", "a cat"], beside answer: 1
        "the choices of a multiple-choice question",
        "The model does not read those, so give each answer in words",
        name=r"^(choices|options|(choice|option) ?[a1])$",
        kinds=("questions",),
    ),
)
