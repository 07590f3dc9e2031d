"""Reads the passages that use idioms: ChID's, with blanks, and sentences that spell their idiom out."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.annotations.entries import MAX_CAPTION_CHARACTERS, id_key
from vlp_jax.data.annotations.fields import Columns, Fields, FormatError, LeftOut, check_limit, listed, spelt_value
from vlp_jax.data.annotations.formats import USUAL, read_file
from vlp_jax.data.idioms.idiom import BLANK, Context
from vlp_jax.data.idioms.lexicon import checked_idiom, tidy
from vlp_jax.errors import UserError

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
