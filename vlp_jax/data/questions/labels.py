"""The right answers to a split's texts. A class label counts as an answer, and a text that has one as a question."""

import unicodedata
from collections.abc import Mapping
from typing import NamedTuple


class Label(NamedTuple):
    """What a data set knows of one text, besides its words and its picture."""

    scores: Mapping[str, float] | None  # Each right answer's worth, up to 1. None if the answers are withheld.
    answer_type: str = ""  # such as "yes/no" or "open"
    second_image: int | None = None  # The number of the other image in the split, if the text is about two.


def answer_key(answer: str) -> str:
    """Return what two spellings of one answer have in common."""
    return " ".join(unicodedata.normalize("NFKC", answer).casefold().split())
