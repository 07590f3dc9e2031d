"""The predictions of a retrieval evaluation: what each caption and each image found."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from vlp_jax.metrics.recall import DEPTHS
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import relevance_of
from vlp_jax.train.predictions import PredictionTable, Row
from vlp_jax.train.recipe import Runner

Ranking = tuple[np.ndarray, np.ndarray]  # candidates and their scores, the best first
Ranker = Callable[[int], Ranking]  # of a query's place


def in_order(item_K: np.ndarray, score_K: np.ndarray) -> Ranking:
    order_K = np.argsort(-score_K, kind="stable")
    return item_K[order_K], score_K[order_K]


def reordered(ranking: Ranking, depth: int, score: Callable[[np.ndarray], np.ndarray]) -> Ranking:
    """The first `depth` get new scores, and the others keep their places."""
    item_K, score_K = ranking
    first_D, new_D = in_order(item_K[:depth], score(item_K[:depth]))
    return np.append(first_D, item_K[depth:]), np.append(new_D, score_K[depth:])


def by_product(query_QD: np.ndarray, item_ID: np.ndarray) -> Ranker:
    return lambda query: in_order(np.arange(len(item_ID)), item_ID @ query_QD[query])


@dataclasses.dataclass
class Rankings:
    """Makes the rows of a split's predictions, in which an equal caption is right.

    Names and texts are read only if a row is saved.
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
            pairs.image_names,
            lambda: (text for _, text in pairs.captions()),
            relevance_of(data),
            data.prefix + prefix,
        )

    def offer_vectors(self, runner: Runner, text_ND: np.ndarray, image_MD: np.ndarray) -> None:
        self.offer_both(runner, by_product(text_ND, image_MD), by_product(image_MD, text_ND))

    def offer_both(self, runner: Runner, of_caption: Ranker, of_image: Ranker) -> None:
        """For a whole split."""
        captioned = np.unique(self.relevance.image_of_N)
        self.offer_for_captions(runner, np.arange(len(self.relevance.image_of_N)), of_caption)
        self.offer_for_images(runner, captioned, lambda place: of_image(captioned[place]))

    def offer_matrix(self, runner: Runner, scores_NM: np.ndarray, caption_N: np.ndarray, image_M: np.ndarray) -> None:
        column_C = np.flatnonzero(np.isin(image_M, self.relevance.image_of_N[caption_N]))
        self.offer_for_captions(runner, caption_N, lambda n: in_order(image_M, scores_NM[n]))
        self.offer_for_images(runner, image_M[column_C], lambda c: in_order(caption_N, scores_NM[:, column_C[c]]))

    def offer_for_captions(self, runner: Runner, caption_Q: np.ndarray, ranker: Ranker) -> None:
        def row(place: int) -> Row:
            caption, (image_K, score_K) = caption_Q[place], ranker(place)
            right_K = self.relevance.right(caption, image_K)
            return self._caption(caption) | _found(self._image, image_K, score_K, right_K)

        runner.offer(PredictionTable(f"{self.prefix}text_to_{self.noun}", len(caption_Q), row))

    def offer_for_images(self, runner: Runner, image_Q: np.ndarray, ranker: Ranker) -> None:
        def row(place: int) -> Row:
            image, (caption_K, score_K) = image_Q[place], ranker(place)
            right_K = self.relevance.right(caption_K, image)
            return self._image(image) | _found(self._caption, caption_K, score_K, right_K)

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


def _found(
    described: Callable[[int], dict[str, object]], item_K: np.ndarray, score_K: np.ndarray, right_K: np.ndarray
) -> dict[str, object]:
    """As in the recalls, a right candidate without a finite score has no rank."""
    ranks = 1 + np.flatnonzero(right_K & np.isfinite(score_K))
    best = zip(item_K[: max(DEPTHS)], score_K, right_K, strict=False)
    return {
        "rank": ranks[0] if len(ranks) else None,
        "found": [described(item) | {"score": score, "right": right} for item, score, right in best],
    }
