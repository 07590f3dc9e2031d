"""Retrieval evaluation: the recalls of a cross-encoder, and the rankings that any retriever saves as its predictions.

N counts captions, M images, Q the queries of either kind, and K a query's candidates.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.packing import PackShape
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.reranking import Rescored, Shortlists
from vlp_jax.metrics.retrieval import DEPTHS, Figures, Standing, matrix_recall, recall_figures, with_equal_text
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.train.pack_runner import PerExample, collect
from vlp_jax.train.recipe import PredictionTable, Row, Runner

CANDIDATES = "candidates/"  # stands before the figures that rank only some of a split for each query
PAIRS_PER_PACK = 128  # in evaluation; in training, `examples_per_pack` counts whole groups
_PAIRS_AT_ONCE = 1 << 20
_PAIRS_IN_SILENCE = 40_000  # With more, progress is logged.
_MANY_PAIRS = 10_000_000

Ranking = tuple[np.ndarray, np.ndarray]  # candidates and their scores, the best first
Ranker = Callable[[int], Ranking]  # It ranks the candidates of the query at that place.


@dataclasses.dataclass
class _ListedPairs(PairTask):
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
    """A cross-encoder's scores for any pairs of one split, with the weights that a runner holds."""

    function: PerExample
    view: View
    data: Selection
    examples_per_pack: int

    def __call__(self, runner: Runner, caption_N: np.ndarray, image_N: np.ndarray) -> np.ndarray:
        task = _ListedPairs(self.data, self.view, caption_N, image_N)
        task.shape = self._shape
        return collect(runner, "pair_scores", self.function, task)

    def rescore(self, runner: Runner, text_ND: np.ndarray, image_MD: np.ndarray, depth: int) -> Rescored:
        """Score each query's `depth` best candidates by the inner product of these vectors."""
        score = functools.partial(self, runner)
        return Rescored.of(text_ND, image_MD, self.data.relevance, depth, score, runner.mesh)

    def whole_split(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of all the split's captions, and of all its images."""
        return np.arange(len(self.data.pairs.caption_images)), np.arange(len(self.data.pairs.region_counts))

    def matrix(self, runner: Runner, caption_N: np.ndarray, image_M: np.ndarray) -> np.ndarray:
        """Return the score of every given caption with every given image."""
        captions, images = len(caption_N), len(image_M)
        size = np.clip(captions * images // 10, _PAIRS_IN_SILENCE, _PAIRS_AT_ONCE)
        block = max(1, size // captions)
        scores_NM = np.empty((captions, images), np.float32)
        for start in range(0, images, block):
            if captions * images > _PAIRS_IN_SILENCE:
                log.info(f"Scoring all {captions * images:,} pairs of {self.data.split}: {start / images:.0%}")
            grid = np.array(np.meshgrid(caption_N, image_M[start : start + block], indexing="ij"))
            scores_NM[:, start : start + block] = self(runner, *grid.reshape(2, -1)).reshape(grid.shape[1:])
        return scores_NM

    @functools.cached_property
    def _shape(self) -> PackShape:
        """The shape of all its packs, from a sample of pairs, so that one program serves every call."""
        rng = np.random.default_rng(0)
        sizes = (len(self.data.pairs.caption_images), len(self.data.pairs.region_counts))
        size = min(10_000, sizes[0] * sizes[1])
        typical = _ListedPairs(self.data, self.view, *(rng.integers(count, size=size) for count in sizes))
        share_shape([typical], [1], self.examples_per_pack)
        return typical.shape


def among_all(runner: Runner, scorer: PairScorer, caption_N: np.ndarray, image_M: np.ndarray) -> Figures:
    """Score every given caption with every given image, and return the recalls."""
    scores_NM = scorer.matrix(runner, caption_N, image_M)
    Rankings.of(scorer.data).offer_matrix(runner, scores_NM, caption_N, image_M)
    return matrix_recall(scores_NM, scorer.data.relevance, caption_N, image_M)


def among_candidates(
    runner: Runner, scorer: PairScorer, caption_N: np.ndarray, image_M: np.ndarray, count: int
) -> Figures:
    """Score each caption with its own image and with those that follow it, and return the recalls."""
    count = min(count, len(image_M))
    true_N = places_in(image_M, scorer.data.pairs.caption_images[caption_N])
    image_NK = image_M[(true_N[:, None] + np.arange(count)[::-1]) % len(image_M)]
    scores_NK = scorer(runner, caption_N.repeat(count), image_NK.ravel()).reshape(-1, count)
    Rankings.of(scorer.data).offer_for_captions(runner, caption_N, lambda n: best_first(image_NK[n], scores_NK[n]))
    return candidate_figures("text_to_image", scores_NK, scorer.data, caption_N[:, None], image_NK)


def candidate_figures(
    direction: str, scores_QK: np.ndarray, data: Selection, caption: np.ndarray, image: np.ndarray
) -> Figures:
    """Return the recalls of one direction over lists of candidates. `caption` and `image` broadcast to the scores."""
    figures = with_equal_text(
        lambda relevance: recall_figures({direction: Standing.of(scores_QK, relevance.right(caption, image))}),
        data.relevance,
    )
    return {CANDIDATES + name: value for name, value in figures.items()}


def warn_if_many(pairs: int) -> None:
    """Warn if the split that is scored again and again has very many pairs."""
    if pairs > _MANY_PAIRS:
        log.warning(f"Each evaluation will score {pairs:,} pairs. To score fewer, set config.eval_candidates=400.")


def places_in(image_M: np.ndarray, image_N: np.ndarray) -> np.ndarray:
    """Return where each of `image_N` stands in `image_M`."""
    order_M = image_M.argsort()
    return order_M[np.searchsorted(image_M, image_N, sorter=order_M)]


@dataclasses.dataclass
class Rankings:
    """The tables of what each caption and each image of a split found, which a runner is offered for saving.

    Queries are ranked, and names and texts are read, only if a row is saved. An equal caption counts as right.
    """

    read_names: Callable[[], Iterable[str]]
    read_texts: Callable[[], Iterable[str]]
    relevance: Relevance
    prefix: str = ""
    noun: str = "image"

    @classmethod
    def of(cls, data: Selection, prefix: str = "") -> "Rankings":
        pairs = data.pairs
        return cls(
            pairs.image_names, lambda: (text for _, text in pairs.captions()), data.relevance, data.prefix + prefix
        )

    def offer_vectors(self, runner: Runner, text_ND: np.ndarray, image_MD: np.ndarray) -> None:
        self.offer_both(runner, by_product(text_ND, image_MD), by_product(image_MD, text_ND))

    def offer_reranked(
        self, runner: Runner, text_ND: np.ndarray, image_MD: np.ndarray, rescored: Rescored, depth: int, weight: float
    ) -> None:
        """Offer the rankings by these vectors, with each query's first `depth` candidates in their new order."""
        of_caption = _reordered(by_product(text_ND, image_MD), rescored.of_captions, depth, weight)
        of_image = _reordered(by_product(image_MD, text_ND), rescored.of_images, depth, weight)
        self.offer_both(runner, of_caption, of_image)

    def offer_both(self, runner: Runner, of_caption: Ranker, of_image: Ranker) -> None:
        """Offer the tables of both directions for a whole split."""
        captioned = np.unique(self.relevance.image_of_N)
        self.offer_for_captions(runner, np.arange(len(self.relevance.image_of_N)), of_caption)
        self.offer_for_images(runner, captioned, lambda place: of_image(captioned[place]))

    def offer_matrix(self, runner: Runner, scores_NM: np.ndarray, caption_N: np.ndarray, image_M: np.ndarray) -> None:
        column_C = np.flatnonzero(np.isin(image_M, self.relevance.image_of_N[caption_N]))
        self.offer_for_captions(runner, caption_N, lambda n: best_first(image_M, scores_NM[n]))
        self.offer_for_images(runner, image_M[column_C], lambda c: best_first(caption_N, scores_NM[:, column_C[c]]))

    def offer_for_captions(self, runner: Runner, caption_Q: np.ndarray, ranker: Ranker) -> None:
        def row(place: int) -> Row:
            caption = caption_Q[place]
            image_K, score_K = ranker(place)
            right_K = self.relevance.right(caption, image_K)
            return self._caption(caption) | _ranking_row(self._image, image_K, score_K, right_K)

        runner.offer(PredictionTable(f"{self.prefix}text_to_{self.noun}", len(caption_Q), row))

    def offer_for_images(self, runner: Runner, image_Q: np.ndarray, ranker: Ranker) -> None:
        def row(place: int) -> Row:
            image = image_Q[place]
            caption_K, score_K = ranker(place)
            right_K = self.relevance.right(caption_K, image)
            return self._image(image) | _ranking_row(self._caption, caption_K, score_K, right_K)

        runner.offer(PredictionTable(f"{self.prefix}{self.noun}_to_text", len(image_Q), row))

    @functools.cached_property
    def _names(self) -> Sequence[str]:
        return list(self.read_names())

    @functools.cached_property
    def _texts(self) -> Sequence[str]:
        return list(self.read_texts())

    def _image(self, image: int) -> dict[str, object]:
        return {"image": self._names[image]}

    def _caption(self, caption: int) -> dict[str, object]:
        return {"caption": self._texts[caption]} | self._image(self.relevance.image_of_N[caption])


def _ranking_row(
    describe: Callable[[int], dict[str, object]], item_K: np.ndarray, score_K: np.ndarray, right_K: np.ndarray
) -> dict[str, object]:
    """Return a query's rank and best candidates. As in the recalls, a right one needs a finite score to rank."""
    ranks = 1 + np.flatnonzero(right_K & np.isfinite(score_K))
    best = zip(item_K[: max(DEPTHS)], score_K, right_K, strict=False)
    return {
        "rank": ranks[0] if len(ranks) else None,
        "found": [describe(item) | {"score": score, "right": right} for item, score, right in best],
    }


def best_first(item_K: np.ndarray, score_K: np.ndarray) -> Ranking:
    """Return the items and their scores, the best first."""
    order_K = np.argsort(-score_K, kind="stable")
    return item_K[order_K], score_K[order_K]


def _reordered(ranker: Ranker, lists: Shortlists, depth: int, weight: float) -> Ranker:
    """Return the ranker that begins with each query's re-ranked shortlist, and goes on as `ranker` does."""
    item_QK, score_QD = lists.reordered(depth, weight)

    def ranking(query: int) -> Ranking:
        row = np.searchsorted(lists.query_Q, query)
        item_I, score_I = ranker(query)
        rest_I = ~np.isin(item_I, item_QK[row, :depth])
        return np.append(item_QK[row, :depth], item_I[rest_I]), np.append(score_QD[row], score_I[rest_I])

    return ranking


def by_product(query_QD: np.ndarray, item_ID: np.ndarray) -> Ranker:
    """Return the ranker that scores by the inner product of vectors."""
    return lambda query: best_first(np.arange(len(item_ID)), item_ID @ query_QD[query])
