"""Reads CALO, SLIDE and lexicons like them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vlp_jax.data.annotations.entries import SPLITS, split_name
from vlp_jax.data.annotations.fields import BLANKS, Fields, FormatError, LeftOut, check_limit, find_keys, plain, scalar
from vlp_jax.data.annotations.source import Source
from vlp_jax.data.idioms.idiom import MAX_IDIOM_CHARACTERS, MAX_IDIOM_PIECES, UNLABELLED, Idiom
from vlp_jax.data.idioms.labels import CLASSES, EMOTION, SENTIMENT, Project
from vlp_jax.data.tokenizer import fewest_pieces
from vlp_jax.errors import UserError, some

_ROLES = {EMOTION: "emotion", SENTIMENT: "sentiment"}
_DROPPED = "inappropriate"  # SLIDE's label for what its annotators would not judge
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u2060\ud800-\udfff]")
_HAN = re.compile(r"[\u3400-\u9fff]")
_SIMPLIFIED = str.maketrans(
    "義貶樂讚揚愛願憤傷懼煩悶惡責懷驚", "义贬乐赞扬爱愿愤伤惧烦闷恶责怀惊"
)  # in the classes' names
_PRONOUNS = {" someone's ": " ones ", " someones ": " ones ", " your ": " ones ", " my ": " ones ", " his ": " ones "}


class Lexicon(NamedTuple):
    project: Project
    rows: list[Idiom]  # An idiom may have several. Their numbers are their places.


class _Row(NamedTuple):
    idiom: str
    labels: dict[str, str]  # by head, as they are written
    split: str | None
    fields: Fields


def read_lexicon(source: Source) -> Lexicon:
    """Returns a source's idioms. An unknown label is a malformed row's fault, but its idiom stays."""
    roles = find_keys(source.names(), "idioms", source.columns)
    if "idiom" not in roles or not roles.keys() & _ROLES.values():
        raise UserError(
            f"{source} has no rows under a header that names idioms and their labels (it has {some(source.names())}). "
            "Call the columns idiom,sentiment or 词语,极性."
        )
    found = source.read("idioms", _row)
    is_calo = are_chinese([row.idiom for row in found]) or any(row.labels[EMOTION] for row in found)
    project: Project = "calo" if is_calo else "slide"
    rows, faults = list[Idiom](), {}
    for row in found:
        labels = {}
        for head in CLASSES[project]:
            # Elsewhere 0 may well mean negative, so a number is taken only where it must be CALO's.
            coded = head == EMOTION or plain(row.fields.name("sentiment")) in ("极性", "極性")
            try:
                if (label := _label(row.labels[head], project, head, coded)) is not None:
                    labels[head] = label
            except FormatError as error:
                faults[row.fields.place] = f"{row.idiom} has {error}. Correct that label, or leave it blank."
        rows.append(Idiom(row.idiom, len(rows), labels, row.split))
    source.reject(faults)
    if not any(row.labels for row in rows):
        raise UserError(f"{source} has no idiom with a label. Fill in its labels.")
    return Lexicon(project, rows)


def _row(fields: Fields) -> Iterator[_Row]:
    idiom, labels = checked_idiom(fields.value("idiom")), {head: tidy(fields.value(_ROLES[head])) for head in _ROLES}
    if labels[SENTIMENT].casefold() == _DROPPED:
        raise LeftOut(f"labelled {_DROPPED}")
    split = split_name(fields.text("split")).replace("unlabeled", UNLABELLED)
    if split not in ("", *SPLITS, UNLABELLED):
        raise FormatError(f"{split[:40]!r} is not a split. Use train, val, test or {UNLABELLED}.")
    yield _Row(idiom, labels, split or None, fields)


def tidy(value: Any) -> str:
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", scalar(value)).split()))


def checked_idiom(value: Any) -> str:
    if not (text := tidy(value)):
        raise FormatError("the idiom is missing. Fill it in, or leave out that entry.")
    check_limit(len(text), MAX_IDIOM_CHARACTERS, "characters", "idiom")
    if len(text) > MAX_IDIOM_PIECES:
        check_limit(fewest_pieces(text), MAX_IDIOM_PIECES, "word pieces", "idiom")
    return text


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
    raise FormatError(f"the {head.removeprefix('fine_')} {text[:40]!r}, which is none of {known}")
