"""The words that caption metrics compare, in any script."""

import re
import unicodedata

from vlp_jax.metrics import ptb
from vlp_jax.metrics.scripts import UNSPACED

_BASIC_PLANE = [chr(code) for code in range(0x10000)]
_MARKS = "".join(char for char in _BASIC_PLANE if unicodedata.category(char).startswith("M"))
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}][{_MARKS}]*")
_JOINER = re.compile("(?<=[\u0600-\u0dff])[\u200c\u200d]")  # Arabic and Indic scripts have them inside words.


def _is_foreign_punctuation(char: str) -> bool:
    """Whether it is punctuation of another language than English, such as a Chinese comma or a Hindi full stop."""
    foreign = char in "¡¿" or "\u0370" <= char < "\u2000" or char >= "\u3000"
    return foreign and unicodedata.category(char).startswith("P")


_PUNCTUATION_TO_SPACES = str.maketrans(dict.fromkeys(filter(_is_foreign_punctuation, _BASIC_PLANE), " "))


def scored_words(text: str) -> str:
    """Return a caption's lower-cased words without punctuation, joined by spaces. English gets COCO's tokenisation."""
    if text.isascii():
        return ptb.tokenize(text)
    text = _JOINER.sub("", unicodedata.normalize("NFC", text))
    return ptb.tokenize(split_unspaced(text.translate(_PUNCTUATION_TO_SPACES)))


def split_unspaced(text: str) -> str:
    """Make a word of each character of a script without spaces, together with its vowel and tone marks."""
    spaced, count = _UNSPACED_CHARACTER.subn(r" \g<0> ", text)
    return " ".join(spaced.split()) if count else text
