"""CIDEr-D on whitespace-tokenised strings: the caption metric, and the reward of self-critical training."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from vlp_jax.metrics.words import scored_words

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


METRICS = (*(f"Bleu_{order}" for order in ORDERS), "ROUGE_L", "CIDEr")
_RECALL_WEIGHT = 1.2**2


def caption_scores(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """From raw text, one candidate per image. CIDEr weighs n-grams by these images, so one image alone scores 0."""
    given = [scored_words(text) for text in candidates]
    wanted = [[scored_words(text) for text in texts] for texts in references]
    images, frequencies = list(zip(given, wanted, strict=True)), Frequencies.of(wanted)
    rouge = fmean(rouge_l(text, texts) for text, texts in images)
    consensus = fmean(cider([text], texts, frequencies)[0] for text, texts in images)
    return dict(zip(METRICS, [*bleu(given, wanted), rouge, consensus], strict=True))


def chance_cider(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Return the CIDEr of these captions when each is given to another image, as if the images had been ignored.

    The images form one fixed random cycle, since neighbours in a data set are often alike.
    """
    wanted = [[scored_words(text) for text in texts] for texts in references]
    frequencies = Frequencies.of(wanted)
    cycle = np.random.default_rng(0).permutation(len(wanted)).tolist()
    moves = zip(cycle, cycle[1:] + cycle[:1], strict=True)
    return fmean(cider([scored_words(candidates[own])], wanted[other], frequencies)[0] for own, other in moves)


def bleu(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Corpus BLEU of orders 1 to 4, from tokenised text with one candidate per image."""
    matched, proposed, wanted_length = dict.fromkeys(ORDERS, 0), dict.fromkeys(ORDERS, 0), 0
    for text, texts in zip(candidates, references, strict=True):
        words, others = text.split(), [other.split() for other in texts]
        wanted_length += min((abs(len(other) - len(words)), len(other)) for other in others)[1]
        allowed = [_gram_counts(other) for other in others]
        for gram, count in _gram_counts(words).items():
            matched[len(gram)] += min(count, max(counts.get(gram, 0) for counts in allowed))
            proposed[len(gram)] += count
    precisions = [_ratio(matched[order], proposed[order]) for order in ORDERS]
    brevity = math.exp(min(0, 1 - 1 / _ratio(proposed[1], wanted_length)))
    return [brevity * math.prod(precisions[:order]) ** (1 / order) for order in ORDERS]


def rouge_l(candidate: str, references: Sequence[str]) -> float:
    """Of one image, from tokenised text. The best precision and the best recall may come from different references."""
    # As in pycocoevalcap, an empty string is one empty word.
    words, others = candidate.split(" "), [text.split(" ") for text in references]
    common = [_longest_common_subsequence(words, other) for other in others]
    precision = max(common) / len(words)
    recall = max(length / len(other) for length, other in zip(common, others, strict=True))
    return (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision) if precision else 0.0


def _gram_counts(words: Sequence[str]) -> Counter[Gram]:
    return Counter(gram for order in ORDERS for gram in ngrams(words, order))


def _ratio(part: int, whole: int) -> float:
    """With pycocoevalcap's smoothing, which decides the score when an order has no match."""
    return (part + 1e-15) / (whole + 1e-9)


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for at, other in enumerate(second):
            row.append(above[at] + 1 if word == other else max(above[at + 1], row[at]))
    return row[-1]
