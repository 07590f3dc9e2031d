"""A post's spans and sentiment from the values in a file, and the checks that all sources share."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlp_jax.data.formats.entries import MAX_CAPTION_CHARACTERS
from vlp_jax.data.formats.fields import BLANKS, FormatError, check_limit, plain, scalar, spelt_value
from vlp_jax.data.posts.post import POLARITIES, SENTIMENTS, Span, word_spans

MAX_WORDS = 500
_EXAMPLE = '[{"from": 0, "to": 2, "polarity": "POS"}]'


@contextlib.contextmanager
def blamed(part: str) -> Iterator[None]:
    """Names the post or the field in which a fault lies."""
    try:
        yield
    except FormatError as error:
        raise type(error)(f"{part}: {error}") from error


def pair_words(name: str) -> str | None:
    return " ".join(name.replace("_", " ").split()) or None


def check_size(characters: int, words: int) -> None:
    check_limit(characters, MAX_CAPTION_CHARACTERS, "characters", "post", "Cut it into several posts")
    check_limit(words, MAX_WORDS, "words", "post", "Cut it into several posts")


def whole_number(value: Any) -> int | None:
    """7, 7.0 and "7" are the same."""
    return int(match[1]) if (match := re.fullmatch(r"(-?\d{1,18})(?:[.,]0+)?", str(value).strip())) else None


def label_text(value: Any) -> str:
    """Empty if the label is not given."""
    return "" if (text := scalar(value)).lower() in BLANKS else text


def sentiment_of(value: Any) -> int | None:
    """A place in `SENTIMENTS`. Numbers are refused, because the data sets in use disagree on their order."""
    if not (text := label_text(value)):
        return None
    for number, name in enumerate(SENTIMENTS):
        if plain(text) in (name, name[:3]):
            return number
    raise FormatError(f"{text[:40]!r} is not a polarity. Write positive, neutral or negative.")


def coded_sentiment(value: Any, meanings: Sequence[str]) -> int:
    """Where the layout says what 0, 1 and 2 mean."""
    if (code := whole_number(value)) is None or not 0 <= code < len(meanings):
        legend = ", ".join(f"{number} for {name}" for number, name in enumerate(meanings))
        raise FormatError(f"the sentiment is {str(value)[:40]!r}. Write {legend}.")
    return SENTIMENTS.index(meanings[code])


def spans_of(
    value: Any, words: Sequence[str], text: str | None, field: str, conflicts: list[str]
) -> tuple[Span, ...] | None:
    """Returns a field's spans, whose positions count words or, if those were cut from `text`, its characters.

    No model predicts SemEval's polarity "conflict", so such a span is left out, and its words join `conflicts`.
    """
    if not isinstance(value, list | dict) and not label_text(value):
        return None
    items = spelt_value(value) if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str | dict) for item in items):
        raise FormatError(f"{field}: {str(value)[:60]!r} is not a list of spans. Write it as {_EXAMPLE}.")
    entries = [
        {"term": item} if isinstance(item, str) else {plain(str(k)): v for k, v in item.items()} for item in items
    ]
    stated = [entry for entry in entries if any(field not in (None, "", []) for field in entry.values())]
    if entries and not stated:
        return None  # The original's Twitter files say [{"term": []}] where nobody labelled.
    offsets = None if text is None else word_spans(text)
    spans = []
    with blamed(field):
        for entry in stated:
            start, end = _ends(entry, words, offsets)
            polarity = label_text(entry.get("polarity", entry.get("sentiment", entry.get("label"))))
            polarity = "" if f"{plain(polarity)}s" == field else polarity  # Some tools label an aspect "ASPECT".
            if plain(polarity) in ("con", "conflict"):
                conflicts.append(" ".join(words[start:end]))
            else:
                sentiment = sentiment_of(polarity)
                spans.append(Span(start, end, None if sentiment is None else POLARITIES[::-1][sentiment]))
    return tuple(spans)


def _ends(entry: Mapping[str, Any], words: Sequence[str], offsets: list[tuple[int, int]] | None) -> tuple[int, int]:
    term = entry.get("term", entry.get("text", entry.get("aspect")))
    term = " ".join(map(str, term)) if isinstance(term, list) else scalar(term)
    given = entry.get("from", entry.get("start")), entry.get("to", entry.get("end"))
    if given == (None, None) and term:
        return _find(term, words, offsets is not None)
    start, end = map(whole_number, given)
    if start is None or end is None:
        raise FormatError(f'a span needs whole numbers in "from" and "to", or a "term", as in {_EXAMPLE}.')
    if offsets is not None:
        start, end = _words_between(start, end, offsets)
    elif not 0 <= start < end <= len(words):
        raise FormatError(
            f"the span from {start} to {end} is empty, reversed or outside the post's {len(words)} words. "
            'Count from 0, with "to" one past the last word.'
        )
    if term and plain(term) != plain("".join(words[start:end])):
        raise FormatError(
            f"the span from {given[0]} to {given[1]} is {' '.join(words[start:end])[:60]!r}, but its term is "
            f'{term[:60]!r}. Correct either: count from 0, with "to" one past the end.'
        )
    return start, end


def _words_between(start: int, end: int, offsets: Sequence[tuple[int, int]]) -> tuple[int, int]:
    inside = [number for number, (first, last) in enumerate(offsets) if first < end and start < last]
    if not inside or not 0 <= start <= offsets[inside[0]][0] or not offsets[inside[-1]][1] <= end <= offsets[-1][1]:
        raise FormatError(
            f"the span from {start} to {end} does not cover whole words of the text. "
            'Count characters from 0, with "to" one past the last; or give "words" and count those.'
        )
    return inside[0], inside[-1] + 1


def _find(term: str, words: Sequence[str], was_cut: bool) -> tuple[int, int]:
    term, words = unicodedata.normalize("NFC", term), [unicodedata.normalize("NFC", word) for word in words]
    wanted = [term[start:end] for start, end in word_spans(term)] if was_cut else term.split()
    starts = [at for at in range(len(words)) if wanted and list(words[at : at + len(wanted)]) == wanted]
    if len(starts) != 1:
        raise FormatError(f'the term {term[:60]!r} occurs {len(starts)} times in the post. Give its "from" and "to".')
    return starts[0], starts[0] + len(wanted)
