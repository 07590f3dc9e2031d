"""Reads CALO, SLIDE and lexicons like them."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vlp_jax.console import log
from vlp_jax.data.annotations.document import glance, headers_in
from vlp_jax.data.annotations.entries import BLANKS, SPLITS, split_name
from vlp_jax.data.annotations.fields import IMAGE_NAMES, SPLIT_NAMES, plain
from vlp_jax.data.idioms.idiom import MAX_IDIOM_PIECES, UNLABELLED, Idiom
from vlp_jax.data.idioms.labels import CLASSES, EMOTION, SENTIMENT, Project
from vlp_jax.data.idioms.records import (
    CERTAIN_NAMES,
    CHINESE,
    EMOTION_NAMES,
    IDIOM_NAMES,
    SENTIMENT_NAMES,
    Record,
    cell,
    checked_idiom,
    column,
    open_document,
    records_in,
)
from vlp_jax.errors import UserError, some

_COLUMNS = {EMOTION: EMOTION_NAMES, SENTIMENT: SENTIMENT_NAMES}
_DROPPED = "inappropriate"  # SLIDE's label for what its annotators would not judge
_STRAY = 0.001  # Up to this share of the rows may have an unknown label: the published CALO has such a row.
_HAN = re.compile(r"[\u3400-\u9fff]")
_SIMPLIFIED = str.maketrans(
    "義貶樂讚揚愛願憤傷懼煩悶惡責懷驚", "义贬乐赞扬爱愿愤伤惧烦闷恶责怀惊"
)  # in the classes' names
_PRONOUNS = {" someone's ": " ones ", " someones ": " ones ", " your ": " ones ", " my ": " ones ", " his ": " ones "}


class Lexicon(NamedTuple):
    project: Project
    rows: list[Idiom]  # An idiom may have several. Their numbers are their places.


class _LabelError(Exception):
    pass


def is_lexicon(path: Path, encoding: str | None) -> bool:
    if not path.is_file():
        return False
    for head in glance(path, encoding, CHINESE):
        for header in headers_in(head):
            names = dict.fromkeys(map(plain, header))
            pictured = (names.keys() & IMAGE_NAMES) - {"id", "name"}
            labelled = column(names, IDIOM_NAMES) and column(names, (*SENTIMENT_NAMES, *EMOTION_NAMES))
            if (labelled or (column(names, CERTAIN_NAMES) and len(names) > 1)) and not pictured:
                return True
    return False


def read_lexicon(path: Path, encoding: str | None) -> Lexicon:
    records = list(records_in(open_document(path, encoding, (*SENTIMENT_NAMES, *EMOTION_NAMES))))
    names = {name: None for _, record in records for name in record}
    if not column(names, IDIOM_NAMES) or not column(names, (*SENTIMENT_NAMES, *EMOTION_NAMES)):
        found = f" (it has {some(list(names))})" * bool(names)
        raise UserError(
            f"{path} has no rows under a header that names idioms and their labels{found}. "
            "Call the columns idiom,sentiment or 词语,极性."
        )
    texts = [checked_idiom(cell(record, IDIOM_NAMES, place), place) for place, record in records]
    if long := [place for text, (place, _) in zip(texts, records, strict=True) if len(text) > 2 * MAX_IDIOM_PIECES]:
        log.warning(
            f"{len(long):,} idiom(s) may pass the limit of {MAX_IDIOM_PIECES} word pieces, the first at {long[0]}. "
            "That depends on the tokeniser: try the run with --mode=check."
        )
    chinese, emotional = are_chinese(texts), any(cell(record, EMOTION_NAMES, place) for place, record in records)
    project: Project = "calo" if chinese or emotional else "slide"
    # Elsewhere 0 may well mean negative, so a number is taken only where it must be CALO's.
    coded = bool(column(names, ("极性", "極性")))

    rows, faults = list[Idiom](), []
    for text, (place, record) in zip(texts, records, strict=True):
        if cell(record, SENTIMENT_NAMES, place).casefold() == _DROPPED:
            continue
        labels = {}
        for head in CLASSES[project]:
            try:
                if (
                    label := _label(cell(record, _COLUMNS[head], place), project, head, coded or head == EMOTION)
                ) is not None:
                    labels[head] = label
            except _LabelError as error:
                faults.append(f"{place}: {text} has {error}")
        rows.append(Idiom(text, len(rows), labels, _split(record, place)))
    if len(faults) > _STRAY * len(records):
        more = f" and {len(faults) - 1:,} more like it" * (len(faults) > 1)
        raise UserError(f"{faults[0]}. Correct that label{more}, or leave it blank.")
    for fault in faults:
        log.warning(f"{fault}. That label is left out.")
    if not any(row.labels for row in rows):
        raise UserError(f"{path} has no idiom with a label. Fill in its labels.")
    return Lexicon(project, rows)


def are_chinese(texts: Sequence[str]) -> bool:
    return 2 * sum(bool(_HAN.search(text)) for text in texts) > len(texts)


def form(text: str) -> str:
    """What the spellings of one idiom have in common."""
    if _HAN.search(text):
        return text
    text = text.lower().replace("\u2019", "'")
    for pronoun, placeholder in (_PRONOUNS | {" them ": " someone "}).items():
        text = text.replace(pronoun, placeholder)
    return re.sub(r"[,' -]", "", text)


def _label(text: str, project: str, head: str, coded: bool) -> int | None:
    classes, spelt = CLASSES[project][head], unicodedata.normalize("NFKC", text).casefold()
    spelt = re.sub(r"(?<=\d)[.,]0+$", "", spelt).translate(_SIMPLIFIED)
    for number, label in enumerate(classes):
        if spelt in (label.english, label.chinese) or (coded and spelt == label.code.casefold()):
            return number
    if spelt in BLANKS:  # Only now, since the emotion NA is anger.
        return None
    known = some([label.code if coded else label.english for label in classes], len(classes))
    raise _LabelError(f"the {head.removeprefix('fine_')} {text[:40]!r}, which is none of {known}")


def _split(record: Record, place: str) -> str | None:
    name = split_name(cell(record, SPLIT_NAMES, place)).replace("unlabeled", UNLABELLED)
    if name not in ("", *SPLITS, UNLABELLED):
        raise UserError(f"{place}: {name[:40]!r} is not a split. Use train, val, test or {UNLABELLED}.")
    return name or None
