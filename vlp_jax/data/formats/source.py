"""A source's records, and the rules by which every kind of data reads them."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from vlp_jax.console import log
from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.formats.fields import BLANKS, Columns, Fields, FormatError, LeftOut, Record, find_keys, plain
from vlp_jax.errors import UserError, some

T = TypeVar("T")
MAX_BAD_SHARE = 0.02  # More malformed rows than this mean that the file is not what it is taken for.
_ALL = "captions posts clips idioms"
_YES_OR_NO = r"true|false|yes|no|[xyn]|[01](\.0)?"
_TIME = r"\d{1,7}([:.,]\d+)*"
SPLIT_WORD = "(train|val|valid|dev|test)(ing|ation|val)?"
_SPLIT = rf"((public|private)[\W_]?)?({SPLIT_WORD}|fold)[\W_]?(\d*|[a-z]|seen|unseen|set|data)"


class Suspect(NamedTuple):
    """A sort of field that changes what a row means, so that it must not be passed over."""

    what: str
    kinds: str
    name: str  # a pattern that is searched for in the field's name, in lower case and with spaces between its words
    values: str  # a pattern that most of its values fit
    unless: str  # roles which, if the source has one, say what this field would
    remedy: str


_RENAME_SPLIT = "Write train, val or test in a field called split"
_RENAME_FLAG = "Delete the rows that it rules out, and then the field"
_RENAME_TIMES = "Give seconds, in fields called start and end"
_RENAME_LABEL = "Write positive, neutral or negative in a field called sentiment"
_SUSPECTS = (
    Suspect("splits", _ALL, "", _SPLIT, "split", "Name it with --split-column"),
    Suspect("splits", _ALL, r"split|\bk?fold\b|\b(is|in) (train|test|val)", ".{1,20}", "split", _RENAME_SPLIT),
    Suspect("splits", _ALL, rf"^(?!valid$){SPLIT_WORD}( set)?$", _YES_OR_NO, "split", _RENAME_SPLIT),
    Suspect("flags", _ALL, r"\bis \w|reject|spam|delet|remov|exclu|skip|ignor|valid|keep|flag|\bbad|\bdrop|filter|"
            r"discard|approv|usable|duplicate|correct|foil|\bmatch", _YES_OR_NO, "", _RENAME_FLAG),
    Suspect("flags", "captions clips", r"^label$", rf"{_YES_OR_NO}|-1|2", "", _RENAME_FLAG),
    Suspect("times", "clips", r"start|begin|\b(end|stop|in|out|from|to|onset|offset|t ?[012]|ts|sec(ond)?s?)\b|time|"
            r"window|span|^segment|moment|interval|range|^frames?\b(?! (count|rate|size|width|height))",
            rf"[\[(\s]*{_TIME}s?([-\u2013>,\s\[\]()]+({_TIME}s?)?)*", "start span", _RENAME_TIMES),
    Suspect("times", "clips", "", r"\d+:\d\d[\d:.]*\s*[-\u2013]+>?\s*\d+:\d\d[\d:.]*", "start span", _RENAME_TIMES),
    Suspect("labels", "posts", r"label|sentiment|polarit|emotion|\b(class|rating|stars|stance)\b", ".+",
            "sentiment code aspects", _RENAME_LABEL),
    Suspect("labels", "posts", "", "pos(itive)?|neg(ative)?|neu(tral)?", "sentiment code aspects", _RENAME_LABEL),
    Suspect("labels", "posts", r"aspect|target|\bterms?\b|triple|quad|^labels$|annotations|(ner|bio) tags", ".+",
            "aspects", 'Write spans such as [{"term": "tea", "polarity": "positive"}] in a field called aspects'),
)  # fmt: skip


@dataclasses.dataclass
class RecordSource:
    """The records of a file, a folder or a program, and an account of those that are left out."""

    origin: str  # for messages
    path: Path  # the file or folder, by which pictures and videos are looked for
    format: str
    records: list[Record]
    columns: Columns
    used: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # the fields that were read, by role
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # the reasons, by place
    faults: int = 0

    def __str__(self) -> str:
        return self.origin

    def names(self) -> tuple[str, ...]:
        """Returns the names of the fields of all records."""
        return tuple(dict.fromkeys(name for record in self.records for name in record.values))

    def read(self, kind: str, convert: Callable[[Fields], Iterable[T]], needed: Sequence[str] = ()) -> list[T]:
        """Returns what `convert` makes of each record. A record for which it raises `FormatError` is left out.

        `needed` has the roles without which the source is refused.
        """
        self._take_splits_from_folders(kind)
        headers = dict.fromkeys(tuple(record.values) for record in self.records)
        keys = {header: find_keys(header, kind, self.columns) for header in headers}
        for role, names in (found for own in keys.values() for found in own.items()):
            self.used[role] = list(dict.fromkeys([*self.used.get(role, ()), *names]))
        for role in (*needed, *self.columns.by_role()):
            if role not in self.used and any(headers):
                option = {"text": "caption", "image": "video" if kind == "clips" else "image"}.get(role, role)
                raise UserError(f"{self}: {lacking(option, self.names())}")
        self._refuse_unread(kind)
        results, faults = list[T](), {}
        for place, values, fault in self.records:
            try:
                if fault:
                    raise fault
                results += list(convert(Fields(place, values, keys[tuple(values)])))
            except LeftOut as reason:
                self.skipped[place] = str(reason)
            except FormatError as error:
                faults[place] = str(error)
        self.reject(faults)
        return results

    def reject(self, faults: dict[str, str]) -> None:
        """Lists malformed rows, each a place with a reason, or refuses the source if they are more than a few."""
        self.faults += len(faults)
        if faults and self.faults > MAX_BAD_SHARE * len(self.records):
            place, reason = next(iter(faults.items()))
            others = f" ({self.faults:,} of {len(self.records):,} rows have a fault.)" if self.faults > 1 else ""
            raise UserError(f"{place}: {reason}{others}")
        self.skipped |= faults

    def require_splits(self, places: dict[str, str | None]) -> set[str]:
        """Rejects the rows that have no split although others have one, and returns their places."""
        loose = [place for place, split in places.items() if not split] if any(places.values()) else []
        self.reject(dict.fromkeys(loose, "it has no split, though others have one. Give all a split, or none."))
        return set(loose)

    def warn_of_skipped(self) -> None:
        """Tells of what was left out, for a command that writes no list of it."""
        if self.skipped:
            place, reason = next(iter(self.skipped.items()))
            log.warning(f"Entries left out: {len(self.skipped):,}. The first is {place}: {reason}")

    def _take_splits_from_folders(self, kind: str) -> None:
        """Names such as train/a.jpg and test/b.jpg give the splits, if no field does."""
        keys = find_keys(self.names(), kind, self.columns)
        splits = []
        for record in self.records if "image" in keys and "split" not in keys else ():
            folders = re.split(r"[/\\]", str(record.values.get(keys["image"][0])))[:-1]
            splits.append(next((name for name in map(split_name, reversed(folders)) if name in SPLITS), ""))
        if len(set(splits) - {""}) > 1:
            pairs = zip(self.records, splits, strict=True)
            self.records = [one._replace(values={**one.values, "split": split}) for one, split in pairs]

    def _refuse_unread(self, kind: str) -> None:
        read = {plain(name) for names in (*self.used.values(), self.columns.ignored) for name in names}
        suspects = [one for one in _SUSPECTS if kind in one.kinds and not self.used.keys() & one.unless.split()]
        for name in (name for name in self.names() if plain(name) not in read):
            words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()
            for suspect in suspects:
                if re.search(suspect.name, words) and self._fits(name, suspect):
                    raise UserError(
                        f"{self}: the field {name!r} looks like {suspect.what}, and is not understood. "
                        f"{suspect.remedy}. If it does not matter, give `prepare` --ignore-column {name!r}."
                    )

    def _fits(self, name: str, suspect: Suspect) -> bool:
        step = 1 + len(self.records) // 2000 if suspect.what != "flags" else 1  # A flag may be set on one row alone.
        values: list[Any] = [record.values.get(name) for record in self.records[::step]]
        counts = collections.Counter("" if value is None else str(value).strip().lower() for value in values)
        stated = {text: count for text, count in counts.items() if text not in (*BLANKS, "[]")}
        fitting = sum(count for text, count in stated.items() if re.fullmatch(suspect.values, text[:200], re.DOTALL))
        tells_rows_apart = len(counts) > 1 or suspect.what != "flags"
        return tells_rows_apart and fitting > 0.9 * sum(stated.values())


def lacking(role: str, names: Iterable[str]) -> str:
    found = some([repr(name[:40]) for name in names], most=12) or "nothing"
    return f"found no {role} among {found}. Name the right one with --{role}-column."
