"""The words with which a dual encoder tags pictures, and the standardising of their zero-shot scores.

N counts pictures, R regions and W words.
"""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from vlp_jax.metrics.words import UNSPACED

MOST_WORDS = 500
TAGS = 10  # of a picture
_SHARPNESS = 2  # It multiplies the standardised scores in the softmax that gives the class probabilities.
_LINK = re.compile(r"https?://\S+|@\w+")
_UNSPACED_RUN = re.compile(f"([{UNSPACED}]+)")
# Those of other languages stay among the words. They rarely become tags, since no picture suits them much.
_ENGLISH_FUNCTION_WORDS = frozenset(
    """
    about above across after again against all along also among and another any are around because been before behind
    being below beside between both but can could did does down during each few for from had has have her here him his
    how into its just many more most near next not off onto other others our out over she some something such than that
    the their them then there these they this those through too toward towards under very was were what when where which
    while who whose why will with would you your
    """.split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class TagWords:
    """The words that a picture may get as tags, with each one's mean cosine and deviation over training pictures.

    Some words have a high cosine with every picture. A tag is a word whose cosine is high for that word.
    """

    words: tuple[str, ...] = ()
    word_means: tuple[float, ...] = ()
    word_deviations: tuple[float, ...] = ()

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> Self:
        """Return the words that a data set or model recorded."""
        return cls(*(tuple(recorded[field.name]) for field in dataclasses.fields(cls)))

    @classmethod
    def measure(cls, words: Iterable[str], cosine_NW: np.ndarray) -> Self:
        """Return the words with the statistics of their cosines with some pictures."""
        deviation_W = cosine_NW.std(0)
        deviation_W = np.maximum(deviation_W, deviation_W.mean() / 10 or 1)  # Equal pictures have none.
        return cls(tuple(words), _rounded(cosine_NW.mean(0)), _rounded(deviation_W))

    def recorded(self) -> dict[str, list[Any]]:
        """Return what `of` reads."""
        return {name: list(values) for name, values in vars(self).items()}

    def tags(self, cosine_W: np.ndarray) -> tuple[str, ...]:
        """Return a picture's best words, the best first."""
        return tuple(self.words[number] for number in np.argsort(-self._standardised(cosine_W), kind="stable")[:TAGS])

    def class_probs(self, cosine_RW: np.ndarray) -> np.ndarray:
        """Return each region's probabilities of the background, which are 0, and then of each word."""
        logit_RW = _SHARPNESS * self._standardised(cosine_RW)
        weight_RW = np.exp(logit_RW - logit_RW.max(1, keepdims=True))
        return np.insert(weight_RW / weight_RW.sum(1, keepdims=True), 0, 0, axis=1)

    def _standardised(self, cosines: np.ndarray) -> np.ndarray:
        return (cosines - np.array(self.word_means)) / np.array(self.word_deviations)


def commonest_words(captions: Iterable[str]) -> list[str]:
    """Return the content words that the most captions have, in lower case."""
    counts = collections.Counter(word for caption in captions for word in set(_content_words(caption)))
    return sorted(counts, key=lambda word: (-counts[word], word))[:MOST_WORDS]


def _content_words(caption: str) -> Iterator[str]:
    """Yield a caption's words. In a script without spaces, every two neighbouring characters stand in for one."""
    text = _LINK.sub(" ", caption).lower()
    letters = "".join(char if unicodedata.category(char)[0] in "LM" else " " for char in text)
    for word in _UNSPACED_RUN.sub(r" \1 ", letters).split():
        if _UNSPACED_RUN.match(word):
            yield from (word[start : start + 2] for start in range(max(1, len(word) - 1)))
        elif len(word.encode()) > 2 and word not in _ENGLISH_FUNCTION_WORDS:  # One Korean syllable may be a noun.
            yield word


def _rounded(value_W: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.4g}") for value in value_W)
