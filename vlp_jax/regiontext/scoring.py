"""Scores chosen pairs of a split with a model that reads a caption and an image together."""

import dataclasses
import functools

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.planning import PackShape
from vlp_jax.metrics.recall import Figures, Standing, matrix_recall, recall_figures, with_equal_text
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.rankings import Rankings, in_order
from vlp_jax.regiontext.tasks import PairTask, relevance_of, share_shape
from vlp_jax.train.recipe import Runner
from vlp_jax.train.runner import PerExample, collected

CANDIDATES = "candidates/"  # stands before the figures that rank only some of a split for each query
PAIRS_PER_PACK = 128  # in evaluation; in training, `examples_per_pack` counts whole groups
_PAIRS_AT_ONCE, _PAIRS_IN_SILENCE, _MANY_PAIRS = 1 << 20, 40_000, 10_000_000


@dataclasses.dataclass
class ListedPairs(PairTask):
    """A task whose examples are given captions, each with a given image."""

    captions: np.ndarray
    images: np.ndarray
    recombines = True

    def __len__(self) -> int:
        return len(self.captions)

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.captions[examples], self.images[examples]


@dataclasses.dataclass(frozen=True)
class PairScorer:
    """Uses the weights that a runner holds."""

    function: PerExample
    view: View
    data: Selection
    examples_per_pack: int

    def __call__(self, runner: Runner, caption_N: np.ndarray, image_N: np.ndarray) -> np.ndarray:
        task = ListedPairs(self.data, self.view, caption_N, image_N)
        task.shape = self._shape
        return collected(runner, "pair_scores", self.function, task)

    def everything(self) -> tuple[np.ndarray, np.ndarray]:
        """The split's captions and its images."""
        return np.arange(len(self.data.pairs.caption_images)), np.arange(len(self.data.pairs.region_counts))

    def matrix(self, runner: Runner, caption_N: np.ndarray, image_M: np.ndarray) -> np.ndarray:
        captions, images = len(caption_N), len(image_M)
        size = np.clip(captions * images // 10, _PAIRS_IN_SILENCE, _PAIRS_AT_ONCE)
        scores_NM, block = np.empty((captions, images), np.float32), max(1, size // captions)
        for start in range(0, images, block):
            if captions * images > _PAIRS_IN_SILENCE:
                log.info(f"Scoring all {captions * images:,} pairs of {self.data.split}: {start / images:.0%}")
            grid = np.array(np.meshgrid(caption_N, image_M[start : start + block], indexing="ij"))
            scores_NM[:, start : start + block] = self(runner, *grid.reshape(2, -1)).reshape(grid.shape[1:])
        return scores_NM

    @functools.cached_property
    def _shape(self) -> PackShape:
        pairs, rng = self.data.pairs, np.random.default_rng(0)
        sizes = (len(pairs.caption_images), len(pairs.region_counts))
        size = min(10_000, sizes[0] * sizes[1])
        typical = ListedPairs(self.data, self.view, *(rng.integers(count, size=size) for count in sizes))
        share_shape([typical], [1], self.examples_per_pack)
        return typical.shape


def places_in(image_M: np.ndarray, image_N: np.ndarray) -> np.ndarray:
    order_M = image_M.argsort()
    return order_M[np.searchsorted(image_M, image_N, sorter=order_M)]


def warn_if_many(pairs: int) -> None:
    """For the split that is scored again and again."""
    if pairs > _MANY_PAIRS:
        log.warning(f"Each evaluation will score {pairs:,} pairs. To score fewer, set config.eval_candidates=400.")


def among_all(runner: Runner, scorer: PairScorer, caption_N: np.ndarray, image_M: np.ndarray) -> Figures:
    """Score every given caption with every given image, and return the recalls."""
    scores_NM = scorer.matrix(runner, caption_N, image_M)
    Rankings.of(scorer.data).offer_matrix(runner, scores_NM, caption_N, image_M)
    return matrix_recall(scores_NM, relevance_of(scorer.data), caption_N, image_M)


def among_candidates(
    runner: Runner, scorer: PairScorer, caption_N: np.ndarray, image_M: np.ndarray, count: int
) -> Figures:
    """Score each caption with its own image and with those that follow it, and return the recalls."""
    image_of_N, count = scorer.data.pairs.caption_images[caption_N], min(count, len(image_M))
    image_NK = image_M[(places_in(image_M, image_of_N)[:, None] + np.arange(count)[::-1]) % len(image_M)]
    scores_NK = scorer(runner, caption_N.repeat(count), image_NK.ravel()).reshape(-1, count)
    Rankings.of(scorer.data).offer_for_captions(runner, caption_N, lambda n: in_order(image_NK[n], scores_NK[n]))
    return candidate_figures("text_to_image", scores_NK, scorer.data, caption_N[:, None], image_NK)


def candidate_figures(
    way: str, scores_QK: np.ndarray, data: Selection, caption: np.ndarray, image: np.ndarray
) -> Figures:
    """Return the recalls of one direction over lists of candidates. `caption` and `image` broadcast to the scores."""
    figures = with_equal_text(
        lambda one: recall_figures({way: Standing.of(scores_QK, one.right(caption, image))}), relevance_of(data)
    )
    return {CANDIDATES + name: value for name, value in figures.items()}
