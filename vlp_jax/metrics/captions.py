"""The caption metrics of COCO's scorer, pycocoevalcap: BLEU, ROUGE-L and CIDEr-D.

`caption_scores` takes raw text. The single metrics take tokens that are joined by spaces, and `cider` is also the
reward of self-critical training.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from vlp_jax.metrics.words import scored_words

ORDERS = (1, 2, 3, 4)  # of n-grams
METRICS = (*(f"Bleu_{order}" for order in ORDERS), "ROUGE_L", "CIDEr")
_LENGTH_SIGMA = 6  # of CIDEr's penalty for a difference in length
_RECALL_WEIGHT = 1.2**2  # in ROUGE-L

Gram = tuple[str, ...]


def caption_scores(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return the `METRICS` of one candidate per image, and "chance_CIDEr".

    That is the CIDEr of the same captions when each is given to another image, as if the images had been ignored.
    CIDEr weighs n-grams by these images, so one image alone scores 0.
    """
    candidates = [scored_words(text) for text in candidates]
    references = [[scored_words(text) for text in texts] for texts in references]
    rouge = fmean(rouge_l(text, texts) for text, texts in zip(candidates, references, strict=True))
    consensus, chance = _cider_and_chance(candidates, references)
    scores = dict(zip(METRICS, [*bleu(candidates, references), rouge, consensus], strict=True))
    return scores | {"chance_CIDEr": chance}


def _cider_and_chance(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[float, float]:
    """Return the mean CIDEr of each image's own candidate, and that of another image's."""
    frequencies = Frequencies.of(references)
    # The images form one fixed random cycle, since neighbours in a data set are often alike.
    cycle = np.random.default_rng(0).permutation(len(references)).tolist()
    scores = [
        cider([candidates[image], candidates[cycle[place - 1]]], references[image], frequencies)
        for place, image in enumerate(cycle)
    ]
    return fmean(score for score, _ in scores), fmean(chance for _, chance in scores)


def bleu(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Return the corpus BLEU of orders 1 to 4, for one candidate per image."""
    matched = dict.fromkeys(ORDERS, 0)
    proposed = dict.fromkeys(ORDERS, 0)
    reference_length = 0
    for text, texts in zip(candidates, references, strict=True):
        words = text.split()
        others = [other.split() for other in texts]
        _, closest_length = min((abs(len(other) - len(words)), len(other)) for other in others)
        reference_length += closest_length
        allowed = [_gram_counts(other) for other in others]
        for gram, count in _gram_counts(words).items():
            matched[len(gram)] += min(count, max(counts.get(gram, 0) for counts in allowed))
            proposed[len(gram)] += count
    precisions = [_smoothed_ratio(matched[order], proposed[order]) for order in ORDERS]
    brevity = math.exp(min(0, 1 - 1 / _smoothed_ratio(proposed[1], reference_length)))
    return [brevity * math.prod(precisions[:order]) ** (1 / order) for order in ORDERS]


def _ngrams(words: Sequence[str], order: int) -> Iterator[Gram]:
    return zip(*[words[start:] for start in range(order)], strict=False)


def _gram_counts(words: Sequence[str]) -> Counter[Gram]:
    return Counter(gram for order in ORDERS for gram in _ngrams(words, order))


def _smoothed_ratio(part: int, whole: int) -> float:
    """Divide with pycocoevalcap's smoothing, which decides the score when an order has no match."""
    return (part + 1e-15) / (whole + 1e-9)


def rouge_l(candidate: str, references: Sequence[str]) -> float:
    """Return one image's ROUGE-L. The best precision and the best recall may come from different references."""
    # As in pycocoevalcap, an empty string is one empty word.
    words = candidate.split(" ")
    others = [text.split(" ") for text in references]
    common = [_longest_common_subsequence(words, other) for other in others]
    precision = max(common) / len(words)
    recall = max(length / len(other) for length, other in zip(common, others, strict=True))
    return (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision) if precision else 0.0


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for at, other in enumerate(second):
            row.append(above[at] + 1 if word == other else max(above[at + 1], row[at]))
    return row[-1]


@dataclass(frozen=True)
class Frequencies:
    """CIDEr's document frequencies: for each n-gram, how many of the `images` have it in a reference."""

    counts: Mapping[Gram, float]
    images: int

    @classmethod
    def of(cls, references: Iterable[Sequence[str]]) -> Self:
        """Count the n-grams in the references of each image."""
        counts: Counter[Gram] = Counter()
        images = 0
        for texts in references:
            counts.update({gram for words in map(str.split, texts) for n in ORDERS for gram in _ngrams(words, n)})
            images += 1
        return cls(counts, images)


def cider(candidates: Sequence[str], references: Sequence[str], frequencies: Frequencies) -> list[float]:
    """Return the CIDEr-D, from 0 to 10, of each of several candidates for one image."""
    targets = [_tf_idf(text, frequencies) for text in references]
    vectors = (_tf_idf(text, frequencies) for text in candidates)
    return [10 * sum(_similarity(vector, target) for target in targets) / len(targets) for vector in vectors]


class _Vector(NamedTuple):
    weights: dict[Gram, float]
    norms: list[float]  # one per order
    bigrams: int  # The original scorer's measure of length, so no word and one word are equally long.


def _tf_idf(text: str, frequencies: Frequencies) -> _Vector:
    words = text.split()
    log_images = math.log(frequencies.images)
    images_with = frequencies.counts.get
    weights: dict[Gram, float] = {}
    norms = []
    for order in ORDERS:
        of_order: dict[Gram, float] = {}
        for gram in _ngrams(words, order):
            images = images_with(gram, 0)
            of_order[gram] = of_order.get(gram, 0.0) + (log_images - math.log(images) if images > 1 else log_images)
        weights |= of_order
        norms.append(math.hypot(*of_order.values()) or 1.0)
    return _Vector(weights, norms, max(len(words) - 1, 0))


def _similarity(candidate: _Vector, reference: _Vector) -> float:
    """Return the clipped cosine, averaged over the orders and lowered for a difference in length."""
    total = 0.0
    # This is no set intersection, whose order, and so the rounding of the sum, would differ between processes.
    for gram in filter(reference.weights.__contains__, candidate.weights):
        weight = reference.weights[gram]
        at = len(gram) - 1
        total += min(candidate.weights[gram], weight) * weight / (candidate.norms[at] * reference.norms[at])
    return total / len(ORDERS) * math.exp(-((candidate.bigrams - reference.bigrams) ** 2) / (2 * _LENGTH_SIGMA**2))
