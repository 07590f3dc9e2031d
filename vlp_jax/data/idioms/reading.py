"""Reads the passages that use idioms, and finds each idiom in its passage. docs/idioms.md lists the fields.

The rules for spelling an idiom are here too. `inventory.py` reads the lexicons, which give the idioms' labels.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.formats.entries import MAX_CAPTION_CHARACTERS, id_key
from vlp_jax.data.formats.fields import (
    DEFAULT_COLUMNS,
    Columns,
    Fields,
    FormatError,
    UnusableRowError,
    as_list,
    as_text,
    check_limit,
    parse_literal,
)
from vlp_jax.data.formats.reading import read_file
from vlp_jax.data.idioms.idiom import BLANK, MAX_IDIOM_CHARACTERS, MAX_IDIOM_PIECES, Context
from vlp_jax.data.tokenizers.wordpiece import fewest_pieces
from vlp_jax.errors import UserError

_BLANKS_PER_PASSAGE = 20  # The original numbers blank i of passage n as 20n + i.
_NUMBERED_BLANK = re.compile(r"#idiom\d+#")
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u2060\ud800-\udfff]")
_CHINESE_CHARACTER = re.compile(r"[\u3400-\u9fff]")
_APOSTROPHE = "['\u2019]"
_PRONOUN_PLACEHOLDERS = {
    **dict.fromkeys((" someone's ", " someones ", " your ", " my ", " his "), " ones "),
    " them ": " someone ",
}

NamedContext = tuple[str, Context]  # an idiom as the file names it, and one use of it


def read_passages(
    paths: Sequence[Path], encoding: str | None, columns: Columns = DEFAULT_COLUMNS
) -> tuple[list[NamedContext], dict[str, str]]:
    """Return every use of an idiom in the files, and the reason for each passage that was skipped, by its place.

    The uses get the original's keys, whose numbers run on from one file to the next.
    """
    passage_count = 0
    next_number = 0

    def numbered_uses(fields: Fields) -> Iterator[NamedContext]:
        nonlocal passage_count, next_number
        # After a passage with more than 20 blanks, the numbers go on from its last, so that no key is repeated.
        next_number = max(next_number, _BLANKS_PER_PASSAGE * passage_count)
        passage_count += 1
        for name, context in _uses_in(fields):
            if context.key:
                yield name, context._replace(key=f"#idiom{next_number:06d}#")
                next_number += 1

    uses: list[NamedContext] = []
    skipped: dict[str, str] = {}
    for path in paths:
        source = read_file(path, Columns(caption=columns.caption), encoding, sheet_role="text")
        file_uses = source.read("passages", numbered_uses)
        if not file_uses:
            message = f"{path} holds no passages. Give ChID's lines, or a table with the columns idiom,sentence."
            if source.skipped:
                place, reason = next(iter(source.skipped.items()))
                message += f" The first is left out, at {place}: {reason}"
            raise UserError(message)
        uses += file_uses
        skipped |= source.skipped
    return uses, skipped


def read_uses(path: Path, encoding: str | None = None, contexts: bool = True) -> list[NamedContext]:
    """Return the idioms to predict for, from a lexicon, a file of passages or a plain list.

    An idiom that is not found in its passage stands alone. That is warned of if the model reads `contexts`.
    """
    source = read_file(path, encoding=encoding, sheet_role="text", line_role="idiom")
    not_found = []

    def uses_or_idiom_alone(fields: Fields) -> list[NamedContext]:
        try:
            return _uses_in(fields)
        except UnusableRowError as reason:
            not_found.append(f"{fields.place}: {reason}")
            idiom = clean_text(fields.value("idiom"))
            return [(idiom, _alone(idiom))]

    uses = source.read("passages", uses_or_idiom_alone)
    source.warn_of_skipped()
    if not_found and contexts:
        log.warning(f"Reading {len(not_found):,} idiom(s) without their passages. The first: {not_found[0]}")
    if not uses:
        raise UserError(f"{path} holds no idioms. Write one on each line, or a table with the columns idiom,sentence.")
    return uses


def _uses_in(fields: Fields) -> list[NamedContext]:
    """Return the uses in a record, which has an idiom with any number of passages, or a passage with blanks."""
    idiom = clean_text(fields.value("idiom"))
    passages = [_NUMBERED_BLANK.sub(BLANK, clean_text(text)) for text in fields.texts()] or [""]
    if not fields.roles.keys() & {"idiom", "answers"} and list(fields.values) == ["text"]:  # a JSON list of idioms
        idiom = passages[0]
        passages = [""]
    if "answers" in fields.roles:
        return _uses_at_blanks(fields, passages[0], idiom)
    span = fields.value("span")
    return [(idiom, find_context(checked_idiom(idiom), passage, fields.place, span)) for passage in passages]


def _uses_at_blanks(fields: Fields, passage: str, idiom: str) -> list[NamedContext]:
    """Return a use for each blank of one of ChID's passages. With one blank, the record may name its `idiom`."""
    check_limit(len(passage), MAX_CAPTION_CHARACTERS, "characters", "passage")
    answers = [checked_idiom(answer) for answer in as_list(fields.value("answers"))]
    parts = passage.split(BLANK)
    if len(answers) != len(parts) - 1:
        raise FormatError(f"{len(parts) - 1} blanks, and {len(answers)} in groundTruth. Give one for each blank.")
    uses = []
    for blank, answer in enumerate(answers, 1):
        name = idiom if idiom and len(answers) == 1 else answer
        uses.append((name, Context(fields.place, BLANK.join(parts[:blank]), answer, BLANK.join(parts[blank:]))))
    return uses


def find_context(idiom: str, passage: str, place: str, span: Any = None) -> Context:
    """Cut a passage into an idiom and what stands on either side of it. Without a passage, the idiom stands alone.

    `span` may give the idiom's range of words, or how the passage spells it. Unless it is a range, the idiom is put
    at the passage's first blank, or else searched for.
    """
    check_limit(len(passage), MAX_CAPTION_CHARACTERS, "characters", "passage")
    if not passage:
        return _alone(idiom)
    if isinstance(span, str) and span.startswith(("[", "(")):
        span = parse_literal(span)
    if isinstance(span, list | tuple):
        return _context_at_words(passage, span, place)

    spelling = checked_idiom(clean_text(span) or idiom)
    if BLANK in passage:
        left, _, right = passage.partition(BLANK)
        return Context(place, left, spelling, right)
    match = re.search(_idiom_pattern(spelling), passage, re.IGNORECASE)
    if not match:
        raise UnusableRowError(
            f"{spelling!r} is not in {passage[:60]!r}. Spell it as the passage does, or put {BLANK} there."
        )
    return Context(place, passage[: match.start()], match[0], passage[match.end() :])


def _alone(idiom: str) -> Context:
    return Context("", "", idiom, "")


def _context_at_words(passage: str, span: Sequence[Any], place: str) -> Context:
    """Cut a passage at a span, which gives the idiom's first word and the one after its last."""
    words = passage.split()
    bounds = [int(bound) if re.fullmatch("[0-9]{1,9}", bound) else -1 for bound in map(id_key, span)]
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= len(words):
        raise FormatError(f"the span {str(span)[:40]} is not [start, end) of its {len(words)} words. Fix it.")
    start, end = bounds
    left = "".join(f"{word} " for word in words[:start])
    right = "".join(f" {word}" for word in words[end:])
    return Context(place, left, checked_idiom(" ".join(words[start:end])), right)


def _idiom_pattern(spelling: str) -> str:
    """Return a pattern that finds an idiom with spaces or hyphens between its words, and with either apostrophe."""
    words = [re.sub(_APOSTROPHE, _APOSTROPHE, re.escape(word)) for word in re.split("[ -]", spelling)]
    pattern = "[ -]".join(words)
    # Latin letters must not run on at either end. Chinese has no spaces, and may.
    if spelling[0].isascii():
        pattern = f"(?<![a-z]){pattern}"
    if spelling[-1].isascii():
        pattern = f"{pattern}(?![a-z])"
    return pattern


# How idioms are spelt.


def clean_text(value: Any) -> str:
    """Return a value as text with single spaces, composed accents and no invisible characters."""
    words = _INVISIBLE.sub("", as_text(value)).split()
    return unicodedata.normalize("NFC", " ".join(words))


def checked_idiom(value: Any) -> str:
    """Return an idiom as clean text, or refuse one that is missing or too long."""
    idiom = clean_text(value)
    if not idiom:
        raise FormatError("the idiom is missing. Fill it in, or leave out that entry.")
    check_limit(len(idiom), MAX_IDIOM_CHARACTERS, "characters", "idiom")
    if len(idiom) > MAX_IDIOM_PIECES:  # A piece has at least one character.
        check_limit(fewest_pieces(idiom), MAX_IDIOM_PIECES, "word pieces", "idiom")
    return idiom


def idiom_key(idiom: str) -> str:
    """Return what the spellings of one idiom have in common: "Lose your head" and "lose one's head" give the same."""
    if _CHINESE_CHARACTER.search(idiom):
        return idiom
    key = idiom.lower().replace("\u2019", "'")
    for pronoun, placeholder in _PRONOUN_PLACEHOLDERS.items():
        key = key.replace(pronoun, placeholder)
    return re.sub(r"[,' -]", "", key)


def mostly_chinese(texts: Sequence[str]) -> bool:
    """Return whether more than half of the texts have a Chinese character."""
    return sum(1 for text in texts if _CHINESE_CHARACTER.search(text)) > len(texts) / 2
