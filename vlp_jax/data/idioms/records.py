"""The checks that lexicons, lists and passages of idioms share."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from vlp_jax.data.annotations.decoding import read_text
from vlp_jax.data.annotations.fields import FormatError, scalar, spelt_value
from vlp_jax.data.idioms.idiom import MAX_IDIOM_CHARACTERS, MAX_IDIOM_PIECES
from vlp_jax.data.tokenizer import fewest_pieces

_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u2060\ud800-\udfff]")


def list_in(path: Path, encoding: str | None = None) -> list[Any] | None:
    """Returns the list that a file holds as JSON or as a Python literal, or else None."""
    value = spelt_value(read_text(path, encoding).strip())
    return value if isinstance(value, list) else None


def tidy(value: Any) -> str:
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", scalar(value)).split()))


def checked_idiom(value: Any) -> str:
    if not (text := tidy(value)):
        raise FormatError("the idiom is missing. Fill it in, or leave out that entry.")
    if len(text) > MAX_IDIOM_CHARACTERS:
        raise FormatError(
            f"the idiom has {len(text):,} characters, and the limit is {MAX_IDIOM_CHARACTERS}. Shorten it."
        )
    if len(text) > MAX_IDIOM_PIECES and (pieces := fewest_pieces(text)) > MAX_IDIOM_PIECES:
        raise FormatError(
            f"the idiom has at least {pieces} word pieces, and the limit is {MAX_IDIOM_PIECES}. Shorten it."
        )
    return text
