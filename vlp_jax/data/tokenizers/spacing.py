"""Where a text has spaces. BERT's tokeniser forgets that beside punctuation marks and Chinese characters."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence

import tokenizers

from vlp_jax.metrics.words import HAN, UNSPACED

Spacing = Mapping[str, bool]  # Whether a space parts "LEFT RIGHT", which are two words or two classes of words.

_MOST_EXCEPTIONS = 5000
_WIDE_PUNCTUATION = "\u3001-\u303f\u30fb\uff01-\uff0f\uff1a-\uff20"
_STANDS_ALONE = re.compile(f"[{HAN}{_WIDE_PUNCTUATION}]")
_UNSPACED = re.compile(f"[{UNSPACED}]")
_CLOSING = ".,!?;:%)]}।"
_OPENING = "([{¿¡„"
_INSIDE_WORDS = "-/'\u2019"
_SPACE_IN_CHINESE = re.compile(f"(?<={_STANDS_ALONE.pattern}) | (?={_STANDS_ALONE.pattern})")


def learn_spacing(texts: Iterable[str], split: Callable[[str], list[str]]) -> Spacing:
    """Learn the usual spacing between classes of words, and the pairs of words that depart from it.

    `split` cuts a text into words as the tokeniser does.
    """
    votes: collections.Counter[tuple[str, str]] = collections.Counter()  # Spaces less joins, by words and classes.
    for text in texts:
        chunks = [split(chunk) for chunk in text.split()]
        words = [word for chunk in chunks for word in chunk]
        spaced = [place == 0 for chunk in chunks for place in range(len(chunk))]
        for keys, space in zip(_gaps(words), spaced[1:], strict=True):
            if keys:
                votes[keys] += 1 if space else -1

    by_class: collections.Counter[str] = collections.Counter()
    for (_, classes), vote in votes.items():
        by_class[classes] += vote
    usual = {classes: vote >= 0 for classes, vote in by_class.items()}
    most_often = sorted(votes.items(), key=lambda item: -abs(item[1]))
    exceptions = [(pair, vote > 0) for (pair, classes), vote in most_often if vote and (vote > 0) != usual[classes]]
    return dict(exceptions[:_MOST_EXCEPTIONS]) | usual


def spaced_text(words: Sequence[str], spacing: Spacing) -> str:
    """Join words as `spacing` says. A gap that it does not know follows the common conventions."""
    parts = list(words[:1])
    neighbours = itertools.pairwise(_with_paired_quotes(words))
    for word, (left, right), keys in zip(words[1:], neighbours, _gaps(words), strict=True):
        space = True
        if keys:
            pair, classes = keys
            space = spacing.get(pair, spacing.get(classes, _is_usually_spaced(left, right)))
        parts += [" " if space else "", word]
    return "".join(parts)


def join_word_pieces(pieces: Sequence[str], spacing: Spacing | None) -> str:
    """Join BERT's word pieces as `spacing` says, or without one by BERT's own rules."""
    if spacing is None:
        return close_up_chinese(tokenizers.decoders.WordPiece().decode(list(pieces)))
    words = " ".join(pieces).replace(" ##", "").removeprefix("##").split()
    return unicodedata.normalize("NFC", spaced_text(words, spacing))


def close_up_chinese(text: str) -> str:
    """Remove the spaces that the tokeniser puts around Chinese characters and punctuation."""
    return _SPACE_IN_CHINESE.sub("", text)


def _gaps(words: Sequence[str]) -> list[tuple[str, str] | None]:
    """Return each gap's keys by words and by classes, or None where only a space can have parted the words."""
    return [
        (f"{left} {right}", f"{_class_of(left[-1])} {_class_of(right[0])}") if _is_cut(left) or _is_cut(right) else None
        for left, right in itertools.pairwise(_with_paired_quotes(words))
    ]


def _with_paired_quotes(words: Sequence[str]) -> list[str]:
    """Replace straight quotation marks with brackets: they open and close in turn, and are spaced alike."""
    brackets = itertools.cycle("()")
    return [next(brackets) if word == '"' else word for word in words]


def _is_cut(word: str) -> bool:
    """Say whether the tokeniser cuts this word off its neighbours, with or without a space."""
    return len(word) == 1 and (_is_punctuation(word) or bool(_STANDS_ALONE.match(word)))


def _is_punctuation(char: str) -> bool:
    return not char.isalnum() if char.isascii() else unicodedata.category(char).startswith("P")


def _class_of(char: str) -> str:
    if _is_punctuation(char):
        return f"<{char}>"
    if _UNSPACED.match(char):
        return "<unspaced>"
    return "<digit>" if char.isdigit() else "<letter>"


def _is_usually_spaced(left: str, right: str) -> bool:
    if _STANDS_ALONE.match(left) or _STANDS_ALONE.match(right):
        return False
    return right[0] not in _CLOSING + _INSIDE_WORDS and left[-1] not in _OPENING + _INSIDE_WORDS
