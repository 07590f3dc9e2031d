"""Reads CALO, SLIDE and lexicons like them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlp_jax.console import log
from vlp_jax.data.formats.entries import MAX_CAPTION_CHARACTERS, SPLITS, id_key, split_name
from vlp_jax.data.formats.fields import (
    BLANKS,
    Columns,
    Fields,
    FormatError,
    LeftOut,
    check_limit,
    find_keys,
    listed,
    plain,
    scalar,
    spelt_value,
)
from vlp_jax.data.formats.reading import USUAL, read_file
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.idioms.idiom import (
    BLANK,
    CLASSES,
    EMOTION,
    MAX_IDIOM_CHARACTERS,
    MAX_IDIOM_PIECES,
    SENTIMENT,
    UNLABELLED,
    Context,
    Idiom,
    Project,
)
from vlp_jax.data.tokenizers.wordpiece import fewest_pieces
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


def read_lexicon(source: RecordSource) -> Lexicon:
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


_BLANKS_APART = 20  # The original numbers blank i of passage n as 20n + i.
_NUMBERED_BLANK = re.compile(r"#idiom\d+#")


def read_passages(
    paths: Sequence[Path], encoding: str | None, columns: Columns = USUAL
) -> tuple[list[tuple[str, Context]], dict[str, str]]:
    """Returns each use with its idiom's name, and the reason for each passage that is left out, by its place."""
    uses, skipped, passage, number = list[tuple[str, Context]](), dict[str, str](), 0, -1

    def numbered(fields: Fields) -> Iterator[tuple[str, Context]]:
        nonlocal passage, number
        number = max(number, _BLANKS_APART * passage - 1)
        passage += 1
        for name, context in _uses_in(fields):
            if context.key:
                number += 1
                yield name, context._replace(key=f"#idiom{number:06d}#")

    for path in paths:
        source = read_file(path, Columns(caption=columns.caption), encoding, wanted="text")
        if not (own := source.read("passages", numbered)):
            first = [f" The first is left out, at {place}: {why}" for place, why in source.skipped.items()][:1]
            advice = "Give ChID's lines, or a table with the columns idiom,sentence."
            raise UserError(f"{path} holds no passages. {advice}{''.join(first)}")
        uses += own
        skipped |= source.skipped
    return uses, skipped


def read_uses(path: Path, encoding: str | None = None, contexts: bool = True) -> list[tuple[str, Context]]:
    """Reads a lexicon, a file of passages, or a bare list. An idiom that is not in its sentence stands alone."""
    source, absent = read_file(path, encoding=encoding, wanted="text", lines_of="idiom"), []

    def uses_or_alone(fields: Fields) -> list[tuple[str, Context]]:
        try:
            return _uses_in(fields)
        except LeftOut as reason:
            absent.append(f"{fields.place}: {reason}")
            return [(name := tidy(fields.value("idiom")), Context("", "", name, ""))]

    uses = source.read("passages", uses_or_alone)
    source.warn_of_skipped()
    if absent and contexts:
        log.warning(f"Reading {len(absent):,} idiom(s) without their passages. The first: {absent[0]}")
    if not uses:
        raise UserError(f"{path} holds no idioms. Write one on each line, or a table with the columns idiom,sentence.")
    return uses


def _uses_in(fields: Fields) -> list[tuple[str, Context]]:
    name, place = tidy(fields.value("idiom")), fields.place
    texts = [_NUMBERED_BLANK.sub(BLANK, tidy(text)) for text in fields.texts()] or [""]
    if not fields.keys.keys() & {"idiom", "answers"} and list(fields.values) == ["text"]:  # a JSON list of idioms
        name, texts = texts[0], [""]
    if "answers" not in fields.keys:
        return [(name, located(checked_idiom(name), text, place, fields.value("span"))) for text in texts]
    check_limit(len(texts[0]), MAX_CAPTION_CHARACTERS, "characters", "passage")
    spans, parts = [checked_idiom(one) for one in listed(fields.value("answers"))], texts[0].split(BLANK)
    if len(spans) != len(parts) - 1:
        raise FormatError(f"{len(parts) - 1} blanks, and {len(spans)} in groundTruth. Give one for each blank.")
    uses = []
    for at, span in enumerate(spans, 1):
        context = Context(place, BLANK.join(parts[:at]), span, BLANK.join(parts[at:]))
        uses.append((name if name and len(spans) == 1 else span, context))
    return uses


def located(idiom: str, text: str, place: str, span: Any = None) -> Context:
    """Finds the idiom at `span`, which is its spelling or a range of words; or else at a blank, or as it is spelt."""
    check_limit(len(text), MAX_CAPTION_CHARACTERS, "characters", "passage")
    if not text:
        return Context("", "", idiom, "")
    span = spelt_value(span) if isinstance(span, str) and span.startswith(("[", "(")) else span
    if isinstance(span, list | tuple):
        words = text.split()
        ends = [int(at) if re.fullmatch("[0-9]{1,9}", at) else -1 for at in map(id_key, span)]
        if len(ends) != 2 or not 0 <= ends[0] < ends[1] <= len(words):
            raise FormatError(f"the span {str(span)[:40]} is not [start, end) of its {len(words)} words. Fix it.")
        left, own, right = (" ".join(part) for part in (words[: ends[0]], words[ends[0] : ends[1]], words[ends[1] :]))
        return Context(place, left + " " * bool(left), checked_idiom(own), " " * bool(right) + right)
    spelling = checked_idiom(tidy(span) or idiom)
    if BLANK in text:
        left, _, right = text.partition(BLANK)
        return Context(place, left, spelling, right)
    pattern = "[ -]".join(re.sub("['\u2019]", "['\u2019]", re.escape(word)) for word in re.split("[ -]", spelling))
    # Latin letters must not run on at either end; Chinese has no spaces.
    pattern = "(?<![a-z])" * spelling[0].isascii() + pattern + "(?![a-z])" * spelling[-1].isascii()
    if not (found := re.search(pattern, text, re.IGNORECASE)):
        raise LeftOut(f"{spelling!r} is not in {text[:60]!r}. Spell it as the passage does, or put {BLANK} there.")
    return Context(place, text[: found.start()], found[0], text[found.end() :])
