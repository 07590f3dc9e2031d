"""Re-ranking: each query's shortlist from a first stage, put in order by a mix of that stage's scores and a second's.

Both stages' scores are logits. The mix is (1 - weight) x first + weight x second.

Shapes: N captions, M images, Q queries, K candidates, of which the first D are scored again, and P a vector's width.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.retrieval import DEPTHS, Figures, top_items, with_equal_text, with_mean

if TYPE_CHECKING:
    from jax.sharding import Mesh

UNFITTED_WEIGHT = 0.5  # Without validation data, the two logits count alike.
_WEIGHTS = np.linspace(0, 1, 21)
_SHARPNESSES = np.geomspace(1 / 16, 16, 17)  # Factors on the mix, which change its likelihood but not its order.


class Shortlists(NamedTuple):
    """The best candidates of the queries of one direction, in the first stage's order."""

    query_Q: np.ndarray
    item_QK: np.ndarray
    first_QD: np.ndarray
    second_QD: np.ndarray

    def reordered(self, depth: int, weight: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the items with the first `depth` sorted by their mixed scores, and those scores. Ties stay."""
        score_QD = mix(self.first_QD, self.second_QD, weight)[:, :depth]
        order_QD = np.argsort(-score_QD, axis=1, kind="stable")
        item_QK = np.concatenate([np.take_along_axis(self.item_QK, order_QD, 1), self.item_QK[:, depth:]], axis=1)
        return item_QK, np.take_along_axis(score_QD, order_QD, 1)


@dataclasses.dataclass(frozen=True)
class Rescored:
    """A split's shortlists in both directions, with the scores of both stages."""

    of_captions: Shortlists
    of_images: Shortlists
    relevance: Relevance

    @classmethod
    def of(
        cls,
        text_NP: np.ndarray,
        image_MP: np.ndarray,
        relevance: Relevance,
        depth: int,
        score: Callable[[np.ndarray, np.ndarray], np.ndarray],
        mesh: "Mesh | None" = None,
    ) -> "Rescored":
        """Find the shortlists by inner product. `score(captions, images)` is called once, with each pair once."""
        images = len(image_MP)
        caption_N = np.arange(len(text_NP))
        image_C = np.unique(relevance.image_of_N)  # the images that have a caption
        image_NK = top_items(text_NP, image_MP, max(depth, *DEPTHS), mesh)
        caption_CK = top_items(image_MP[image_C], text_NP, max(depth, *DEPTHS), mesh).astype(np.int64)

        # A pair is written as one number, so that those which both directions propose are scored once.
        pair_ND = (caption_N[:, None] * images + image_NK)[:, :depth]
        pair_CD = (caption_CK * images + image_C[:, None])[:, :depth]
        distinct = np.union1d(pair_ND, pair_CD)
        second = score(*np.divmod(distinct, images))

        def shortlists(query_Q: np.ndarray, item_QK: np.ndarray, pair_QD: np.ndarray) -> Shortlists:
            first = [np.sum(text_NP[pair_Q // images] * image_MP[pair_Q % images], axis=1) for pair_Q in pair_QD.T]
            return Shortlists(query_Q, item_QK, np.stack(first, axis=1), second[np.searchsorted(distinct, pair_QD)])

        return cls(shortlists(caption_N, image_NK, pair_ND), shortlists(image_C, caption_CK, pair_CD), relevance)

    def recall(self, depth: int, weight: float) -> Figures:
        """Return the recalls once each query's first `depth` candidates are sorted by their mixed scores."""
        return with_equal_text(lambda rule: self._recall(rule, depth, weight), self.relevance)

    def fitted_weight(self, depth: int) -> float:
        """Return the weight under which the right candidates are likeliest, of those that do no harm on this split.

        The likelihood decides because recall moves in steps of one query. No harm means that neither the mean recall
        nor the recall at 1 falls, which the weight 0 always satisfies.
        """

        def recalls(weight: float) -> np.ndarray:
            figures = self._recall(self.relevance, depth, weight)
            return np.array([figures["mean_recall"], figures["text_to_image_r1"] + figures["image_to_text_r1"]])

        before = recalls(0)
        harmless = [weight for weight in _WEIGHTS.round(2).tolist() if (recalls(weight) >= before).all()]
        return max(harmless, key=lambda weight: self._log_likelihood(depth, weight))

    def _right(self, rule: Relevance, lists: Shortlists, item_QK: np.ndarray) -> np.ndarray:
        query_Q1 = lists.query_Q[:, None]
        return rule.right(query_Q1, item_QK) if lists is self.of_captions else rule.right(item_QK, query_Q1)

    def _recall(self, rule: Relevance, depth: int, weight: float) -> Figures:
        recalls: Figures = {}
        for way, lists in (("text_to_image", self.of_captions), ("image_to_text", self.of_images)):
            item_QK, score_QD = lists.reordered(depth, weight)
            right_QK = self._right(rule, lists, item_QK)
            right_QK[:, : score_QD.shape[1]] &= np.isfinite(score_QD)
            recalls |= {f"{way}_r{k}": 100 * float(right_QK[:, :k].any(1).mean()) for k in DEPTHS}
        return with_mean(recalls)

    def _log_likelihood(self, depth: int, weight: float) -> float:
        """Return the mean log-probability of a right candidate among a query's, at the sharpness that suits best."""
        total_S = np.zeros(len(_SHARPNESSES))
        for lists in (self.of_captions, self.of_images):
            item_QK, score_QD = lists.reordered(depth, weight)
            right_QD = self._right(self.relevance, lists, item_QK[:, :depth])
            found_Q = right_QD.any(1)
            score_QD = np.where(np.isfinite(score_QD), score_QD.astype(float), -1e9)
            for number, sharpness in enumerate(_SHARPNESSES):
                logit_QD = sharpness * score_QD[found_Q]
                right_Q = np.logaddexp.reduce(np.where(right_QD[found_Q], logit_QD, -np.inf), axis=1)
                total_S[number] += np.sum(right_Q - np.logaddexp.reduce(logit_QD, axis=1)) / len(found_Q)
        return float(total_S.max())


def mix(first: np.ndarray, second: np.ndarray, weight: float) -> np.ndarray:
    """Return the mixed scores. A stage without any weight is not read, so that its NaN does no harm."""
    if weight in (0, 1):
        return second if weight else first
    return (1 - weight) * first + weight * second
