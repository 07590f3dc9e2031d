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
_PRIOR = 0.6  # So much of the logarithm of its count is added to a word's standardised cosine.
_SHARPNESS = 2  # It multiplies the scores in the softmax that gives the class probabilities.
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
    """The words that a picture may get as tags, and what the training data says of each.

    Some words have a high cosine with every picture, so a word scores by how high its cosine is for that word.
    A common word also has a head start, or else a dog would be tagged "greyhound" and "goat" before "dog".
    """

    words: tuple[str, ...] = ()
    word_counts: tuple[int, ...] = ()  # the captions that have it
    word_means: tuple[float, ...] = ()  # of its cosine with pictures
    word_deviations: tuple[float, ...] = ()

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> Self:
        """Return the words that a data set or model recorded."""
        return cls(*(tuple(recorded[field.name]) for field in dataclasses.fields(cls)))

    @classmethod
    def measure(cls, counts: Mapping[str, int], cosine_NW: np.ndarray) -> Self:
        """Return the counted words with the statistics of their cosines with some pictures."""
        deviation_W = cosine_NW.std(0)
        deviation_W = np.maximum(deviation_W, deviation_W.mean() / 10 or 1)  # Equal pictures have none.
        return cls(tuple(counts), tuple(counts.values()), _rounded(cosine_NW.mean(0)), _rounded(deviation_W))

    def recorded(self) -> dict[str, list[Any]]:
        """Return what `of` reads."""
        return {name: list(values) for name, values in vars(self).items()}

    def tags(self, cosine_W: np.ndarray) -> tuple[str, ...]:
        """Return a picture's best words, the best first."""
        return tuple(self.words[number] for number in np.argsort(-self._scores(cosine_W), kind="stable")[:TAGS])

    def class_probs(self, cosine_RW: np.ndarray) -> np.ndarray:
        """Return each region's probabilities of the background, which are 0, and then of each word."""
        logit_RW = _SHARPNESS * self._scores(cosine_RW)
        weight_RW = np.exp(logit_RW - logit_RW.max(1, keepdims=True))
        return np.insert(weight_RW / weight_RW.sum(1, keepdims=True), 0, 0, axis=1)

    def _scores(self, cosines: np.ndarray) -> np.ndarray:
        standardised = (cosines - np.array(self.word_means)) / np.array(self.word_deviations)
        return standardised + _PRIOR * np.log(self.word_counts)


def commonest_words(captions: Iterable[str]) -> dict[str, int]:
    """Return the content words that the most captions have, in lower case, each with the number of those."""
    counts = collections.Counter(word for caption in captions for word in set(_content_words(caption)))
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MOST_WORDS])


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
