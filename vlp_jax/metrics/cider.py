"""CIDEr-D on whitespace-tokenised strings: the caption metric, and the reward of self-critical training."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6
Gram = tuple[str, ...]


def ngrams(words: Sequence[str], order: int) -> Iterator[Gram]:
    return zip(*[words[start:] for start in range(order)], strict=False)


@dataclass(frozen=True)
class Frequencies:
    """For each n-gram, how many of the `images` have it in a reference."""

    counts: Mapping[Gram, float]
    images: int

    @classmethod
    def of(cls, references: Iterable[Sequence[str]]) -> Self:
        """From the references of each image."""
        counts: Counter[Gram] = Counter()
        images = 0
        for texts in references:
            counts.update({gram for words in map(str.split, texts) for n in ORDERS for gram in ngrams(words, n)})
            images += 1
        return cls(counts, images)


class _Vector(NamedTuple):
    weights: dict[Gram, float]
    norms: list[float]  # one per order
    bigrams: int  # The original scorer's measure of length, so no word and one word are equally long.


def cider(candidates: Sequence[str], references: Sequence[str], frequencies: Frequencies) -> list[float]:
    """The score, from 0 to 10, of each of several candidates for one image."""
    wanted = [_vector(text, frequencies) for text in references]
    given = (_vector(text, frequencies) for text in candidates)
    return [10 * sum(_similarity(vector, other) for other in wanted) / len(wanted) for vector in given]


def _vector(text: str, frequencies: Frequencies) -> _Vector:
    words, log_images, images_with = text.split(), math.log(frequencies.images), frequencies.counts.get
    weights: dict[Gram, float] = {}
    norms = []
    for order in ORDERS:
        own: dict[Gram, float] = {}
        for gram in ngrams(words, order):
            seen = images_with(gram, 0)
            own[gram] = own.get(gram, 0.0) + (log_images - math.log(seen) if seen > 1 else log_images)
        weights |= own
        norms.append(math.hypot(*own.values()) or 1.0)
    return _Vector(weights, norms, max(len(words) - 1, 0))


def _similarity(candidate: _Vector, reference: _Vector) -> float:
    total = 0.0
    # Not a set intersection, whose order, and so the rounding of the sum, would differ between processes.
    for gram in filter(reference.weights.__contains__, candidate.weights):
        weight, at = reference.weights[gram], len(gram) - 1
        total += min(candidate.weights[gram], weight) * weight / (candidate.norms[at] * reference.norms[at])
    return total / len(ORDERS) * math.exp(-((candidate.bigrams - reference.bigrams) ** 2) / (2 * _LENGTH_SIGMA**2))
