"""Cuts a raw post into words, as the Twitter-2015 data is cut."""

import functools
import re
import unicodedata

_URL = re.compile(r"(?<![A-Za-z0-9])(?:https?://|www\.)[!-~]*[A-Za-z0-9/=]", re.IGNORECASE | re.ASCII)
# Over the letters that `_kind` gives: a run of letters and digits, a flag, or one sign with all that is joined to it.
_WORD = re.compile(r"w[wmj]*|ff|[sf](?:m|js?)*")
_UNSPACED = ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH", "HIRAGANA LETTER")


def word_spans(text: str) -> list[tuple[int, int]]:
    """Each word's start and end. "@jo's 2.5" has the words @ jo ' s 2 . 5, and a URL is one word."""
    kinds = "".join(map(_kind, text))
    spans, start = [], 0
    for url in _URL.finditer(text):
        spans += [word.span() for word in _WORD.finditer(kinds, start, url.start())]
        spans.append(url.span())
        start = url.end()
    return spans + [word.span() for word in _WORD.finditer(kinds, start)]


@functools.lru_cache(4096)
def _kind(character: str) -> str:
    """w is part of a word, s stands alone, m marks the one before, j joins two, f is half a flag, and a space parts."""
    category = unicodedata.category(character)
    if character == "\u200d":
        return "j"
    if "\U0001f1e6" <= character <= "\U0001f1ff":
        return "f"
    skin_tone, flag_tag = "\U0001f3fb" <= character <= "\U0001f3ff", "\U000e0020" <= character <= "\U000e007f"
    if category[0] == "M" or skin_tone or flag_tag or character in "\u00ad\u200c":
        return "m"
    if category[0] == "Z" or category in ("Cc", "Cf", "Cs") or character == "_":  # The data has "@ mtn dew".
        return " "
    # Without spaces, a run would be a whole clause, and no span could point into it.
    return "w" if category[0] in "LN" and not unicodedata.name(character, "").startswith(_UNSPACED) else "s"
