"""Reads the passages that use idioms: ChID's, with blanks, and sentences that spell their idiom out."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.annotations.document import Document
from vlp_jax.data.annotations.entries import MAX_CAPTION_CHARACTERS, id_key
from vlp_jax.data.annotations.fields import spelt_value
from vlp_jax.data.annotations.texts import lone_cells
from vlp_jax.data.idioms.idiom import BLANK, Context
from vlp_jax.data.idioms.records import (
    CONTEXT_NAMES,
    IDIOM_NAMES,
    Record,
    cell,
    checked_idiom,
    has_records,
    open_document,
    records_in,
    tidy,
)
from vlp_jax.errors import UserError

_BLANKS_APART = 20  # The original numbers blank i of passage n as 20n + i.
_NUMBERED_BLANK = re.compile(r"#idiom\d+#")


class AbsentIdiomError(UserError):
    pass


def read_passages(paths: Sequence[Path], encoding: str | None) -> Iterator[tuple[str, Context] | AbsentIdiomError]:
    """Each use with its idiom's name, or the fault of a sentence in which the idiom cannot be found."""
    passage, number = 0, -1
    for path in paths:
        first = number
        for place, record in records_in(open_document(path, encoding, CONTEXT_NAMES)):
            number = max(number, _BLANKS_APART * passage - 1)
            passage += 1
            try:
                for name, context in uses_in(record, place):
                    if context.key:
                        number += 1
                        yield name, context._replace(key=f"#idiom{number:06d}#")
            except AbsentIdiomError as error:
                yield error
        if number == first:
            raise UserError(f"{path} holds no passages. Give ChID's lines, or a table with the columns idiom,sentence.")


def read_uses(path: Path, encoding: str | None = None, contexts: bool = True) -> list[tuple[str, Context]]:
    """Of a lexicon, a file of passages, or a bare list. An idiom that is not in its sentence stands alone."""
    document, uses, absent = open_document(path, encoding), list[tuple[str, Context]](), []
    for place, record in records_in(document) if has_records(document.text) else _bare_lines(document, path):
        try:
            uses += uses_in(record, place)
        except AbsentIdiomError as error:
            uses.append((name := cell(record, IDIOM_NAMES, place), Context("", "", name, "")))
            absent.append(error)
    if absent and contexts:
        log.warning(f"Reading {len(absent):,} idiom(s) without their passages. The first: {absent[0]}")
    if not uses:
        raise UserError(f"{path} holds no idioms. Write one on each line, or a table with the columns idiom,sentence.")
    return uses


def _bare_lines(document: Document, path: Path) -> Iterator[tuple[str, Record]]:
    with document.blamed():
        for number, text in lone_cells(document, path.suffix.lower(), "idiom,sentence"):
            yield document.at(f"line {number}"), {"idiom": text}


def uses_in(record: Record, place: str) -> list[tuple[str, Context]]:
    name, text = cell(record, IDIOM_NAMES, place), _NUMBERED_BLANK.sub(BLANK, cell(record, CONTEXT_NAMES, place))
    if "groundtruth" not in record:
        return [(name, located(checked_idiom(name, place), text, place, record.get("span")))]
    answers, parts = record["groundtruth"], _checked(text, place).split(BLANK)
    answers = spelt_value(answers) if isinstance(answers, str) and answers.startswith("[") else answers
    answers = answers if isinstance(answers, list) else [answers]
    if len(answers) != len(parts) - 1:
        raise UserError(
            f"{place}: {len(parts) - 1} blanks, and {len(answers)} in groundTruth. Give one for each blank."
        )
    spans = [checked_idiom(tidy(answer, place), place) for answer in answers]
    return [
        (
            name if name and len(spans) == 1 else span,
            Context(place, BLANK.join(parts[:at]), span, BLANK.join(parts[at:])),
        )
        for at, span in enumerate(spans, 1)
    ]


def located(idiom: str, text: str, place: str, span: Any = None) -> Context:
    """The idiom stands at `span`, which is its spelling or a range of words; or else at a blank, or as it is spelt."""
    if not _checked(text, place):
        return Context("", "", idiom, "")
    span = spelt_value(span) if isinstance(span, str) and span.startswith(("[", "(")) else span
    if isinstance(span, list | tuple):
        words = text.split()
        ends = [int(at) if re.fullmatch("[0-9]{1,9}", at) else -1 for at in map(id_key, span)]
        if len(ends) != 2 or not 0 <= ends[0] < ends[1] <= len(words):
            raise UserError(
                f"{place}: the span {str(span)[:40]} is not [start, end) of its {len(words)} words. Fix it."
            )
        left, own, right = (" ".join(part) for part in (words[: ends[0]], words[ends[0] : ends[1]], words[ends[1] :]))
        return Context(place, left + " " * bool(left), checked_idiom(own, place), " " * bool(right) + right)
    spelling = checked_idiom(tidy(span, place) or idiom, place)
    if BLANK in text:
        left, _, right = text.partition(BLANK)
        return Context(place, left, spelling, right)
    pattern = "[ -]".join(re.sub("['\u2019]", "['\u2019]", re.escape(word)) for word in re.split("[ -]", spelling))
    # Latin letters must not run on at either end; Chinese has no spaces.
    pattern = "(?<![a-z])" * spelling[0].isascii() + pattern + "(?![a-z])" * spelling[-1].isascii()
    if not (found := re.search(pattern, text, re.IGNORECASE)):
        raise AbsentIdiomError(
            f"{place}: {spelling!r} is not in {text[:60]!r}. Spell it as the passage does, or put {BLANK} there."
        )
    return Context(place, text[: found.start()], found[0], text[found.end() :])


def _checked(text: str, place: str) -> str:
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise UserError(f"{place}: the passage has {len(text):,} characters. Shorten it to {MAX_CAPTION_CHARACTERS:,}.")
    return text
