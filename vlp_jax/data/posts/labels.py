"""Reads a post's labels from the values in a file: its spans, its sentiment and its adjective-noun pair.

Users' files and the original's share these rules, and the limits on a post's size.
"""

import contextlib
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlp_jax.data.formats.entries import MAX_CAPTION_CHARACTERS
from vlp_jax.data.formats.fields import BLANKS, FormatError, as_text, check_limit, name_key, parse_literal
from vlp_jax.data.posts.post import POLARITIES, SENTIMENTS, Span, word_spans

MAX_WORDS = 500
_EXAMPLE_SPANS = '[{"from": 0, "to": 2, "polarity": "POS"}]'
_POLARITY_OF_SENTIMENT = POLARITIES[::-1]  # `SENTIMENTS` begin with the negative one.


def read_spans(
    value: Any, words: Sequence[str], text: str | None, *, field: str
) -> tuple[tuple[Span, ...] | None, list[str]]:
    """Return the spans in a field's value, or None if the post is not labelled, and the terms that were left out.

    In the file, positions count words or, if those were cut from `text`, its characters. In the result they count
    words. A span is left out if it has SemEval's polarity "conflict", which no model predicts.
    """
    entries = _span_entries(value, field)
    if entries is None:
        return None, []
    offsets = None if text is None else word_spans(text)
    spans = []
    conflicts = []
    with naming_faults(field):
        for entry in entries:
            start, end = _word_range(entry, words, offsets)
            polarity = label_text(_first_value(entry, "polarity", "sentiment", "label"))
            if name_key(polarity) in ("con", "conflict"):
                conflicts.append(" ".join(words[start:end]))
                continue
            repeats_field = name_key(polarity) == field.removesuffix("s")  # Some tools label an aspect "ASPECT".
            sentiment = None if repeats_field else named_sentiment(polarity)
            spans.append(Span(start, end, None if sentiment is None else _POLARITY_OF_SENTIMENT[sentiment]))
    return tuple(spans), conflicts


def _span_entries(value: Any, field: str) -> list[dict[str, Any]] | None:
    """Return a dict for each span in a field's value, or None if the post is not labelled."""
    if not isinstance(value, list | dict) and not label_text(value):
        return None
    items = parse_literal(value) if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str | dict) for item in items):
        raise FormatError(f"{field}: {str(value)[:60]!r} is not a list of spans. Write it as {_EXAMPLE_SPANS}.")
    entries = []
    for item in items:
        entry = {"term": item} if isinstance(item, str) else {name_key(str(key)): part for key, part in item.items()}
        if any(part not in (None, "", []) for part in entry.values()):
            entries.append(entry)
    if items and not entries:
        return None  # The original's Twitter files say [{"term": []}] where nobody labelled.
    return entries


def _first_value(entry: Mapping[str, Any], *keys: str) -> Any:
    """Return the value under the first of `keys` that the entry has, or None."""
    return next((entry[key] for key in keys if key in entry), None)


def _word_range(
    entry: Mapping[str, Any], words: Sequence[str], offsets: list[tuple[int, int]] | None
) -> tuple[int, int]:
    """Return a span's first word and the one after its last, from its positions or else from its term.

    `offsets` has each word's start and end in the text, if the positions count characters.
    """
    term = _first_value(entry, "term", "text", "aspect")
    term = " ".join(map(str, term)) if isinstance(term, list) else as_text(term)
    stated_start = _first_value(entry, "from", "start")
    stated_end = _first_value(entry, "to", "end")
    if term and stated_start is None and stated_end is None:
        return _find_term(term, words, cut_from_text=offsets is not None)

    start, end = whole_number(stated_start), whole_number(stated_end)
    if start is None or end is None:
        raise FormatError(f'a span needs whole numbers in "from" and "to", or a "term", as in {_EXAMPLE_SPANS}.')
    if offsets is not None:
        start, end = _characters_to_words(start, end, offsets)
    elif not 0 <= start < end <= len(words):
        raise FormatError(
            f"the span from {start} to {end} is empty, reversed or outside the post's {len(words)} words. "
            'Count from 0, with "to" one past the last word.'
        )
    if term and name_key(term) != name_key("".join(words[start:end])):
        raise FormatError(
            f"the span from {stated_start} to {stated_end} is {' '.join(words[start:end])[:60]!r}, but its term is "
            f'{term[:60]!r}. Correct either: count from 0, with "to" one past the end.'
        )
    return start, end


def _characters_to_words(start: int, end: int, offsets: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Return the range of the words that a range of characters covers. Refuse one that cuts a word."""
    touched = [number for number, (first, last) in enumerate(offsets) if first < end and start < last]
    if touched:
        starts_well = 0 <= start <= offsets[touched[0]][0]
        ends_well = offsets[touched[-1]][1] <= end <= offsets[-1][1]
        if starts_well and ends_well:
            return touched[0], touched[-1] + 1
    raise FormatError(
        f"the span from {start} to {end} does not cover whole words of the text. "
        'Count characters from 0, with "to" one past the last; or give "words" and count those.'
    )


def _find_term(term: str, words: Sequence[str], *, cut_from_text: bool) -> tuple[int, int]:
    """Return the range of words at which a term occurs, which it must do once. It is cut into words as the post was."""
    term = unicodedata.normalize("NFC", term)
    post_words = [unicodedata.normalize("NFC", word) for word in words]
    term_words = [term[start:end] for start, end in word_spans(term)] if cut_from_text else term.split()
    length = len(term_words)
    starts = [start for start in range(len(words)) if length and post_words[start : start + length] == term_words]
    if len(starts) != 1:
        raise FormatError(f'the term {term[:60]!r} occurs {len(starts)} times in the post. Give its "from" and "to".')
    return starts[0], starts[0] + length


def named_sentiment(value: Any) -> int | None:
    """Return the index in `SENTIMENTS` of a label such as "positive" or "NEG", or None for a blank.

    Numbers are refused, because the data sets in use disagree on their order.
    """
    text = label_text(value)
    if not text:
        return None
    for number, name in enumerate(SENTIMENTS):
        if name_key(text) in (name, name[:3]):
            return number
    raise FormatError(f"{text[:40]!r} is not a polarity. Write positive, neutral or negative.")


def coded_sentiment(value: Any, meanings: Sequence[str]) -> int:
    """Return the index in `SENTIMENTS` of a number, for a layout that has these `meanings` for 0, 1 and 2."""
    code = whole_number(value)
    if code is None or not 0 <= code < len(meanings):
        legend = ", ".join(f"{number} for {name}" for number, name in enumerate(meanings))
        raise FormatError(f"the sentiment is {str(value)[:40]!r}. Write {legend}.")
    return SENTIMENTS.index(meanings[code])


def pair_words(name: str) -> str | None:
    """Return an adjective-noun pair such as "cute_dog" with a space between its words, or None for a blank."""
    return " ".join(name.replace("_", " ").split()) or None


def label_text(value: Any) -> str:
    """Return a label as text, which is empty if the label is not given."""
    text = as_text(value)
    return "" if text.lower() in BLANKS else text


def whole_number(value: Any) -> int | None:
    """Return 7 for each of 7, 7.0 and "7", and None for what is no whole number."""
    match = re.fullmatch(r"(-?\d{1,18})(?:[.,]0+)?", str(value).strip())
    return int(match[1]) if match else None


def check_size(*, characters: int = 0, words: int = 0) -> None:
    """Refuse a post that has too many characters or words."""
    check_limit(characters, MAX_CAPTION_CHARACTERS, "characters", "post", "Cut it into several posts")
    check_limit(words, MAX_WORDS, "words", "post", "Cut it into several posts")


@contextlib.contextmanager
def naming_faults(part: str) -> Iterator[None]:
    """Put the name of a post or a field before the message of a fault that is raised in the block."""
    try:
        yield
    except FormatError as error:
        raise type(error)(f"{part}: {error}") from error
