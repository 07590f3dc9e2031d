"""Hard negatives: the wrong images and captions that a model scores highest, and the tasks that show them.

If equal captions leave too few among a query's top ranks, mining searches the top 1,000, and then adds random ones.
Data workers import this, so it uses no JAX. N counts captions, M images, Q queries, and P is a vector's width.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np

from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.retrieval import top_items
from vlp_jax.regiontext.tasks import (
    GroupTask,
    PairTask,
    other_captions,
    other_images,
    with_wrong_captions,
    with_wrong_images,
    with_wrong_pairs,
)

if TYPE_CHECKING:
    from jax.sharding import Mesh

_DEEPEST = 1000  # the most candidates of a query that mining looks at
_DEEP_QUERIES_AT_ONCE = 8192

_Relation = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of queries' and items' numbers, which are broadcast


@dataclasses.dataclass
class MinedPairs(PairTask):
    """A `MinedTask`, whose pairs each have wrong captions and wrong images.

    Until it has a table its negatives are random, which is what its shape is worked out from.
    """

    negatives: int = dataclasses.field(default=1, kw_only=True)
    table: np.ndarray | None = dataclasses.field(default=None, kw_only=True)  # from `mine`
    recombines = True

    def mine(self, text_NP: np.ndarray, image_MP: np.ndarray, rng: np.random.Generator, mesh: "Mesh") -> np.ndarray:
        """Return the table for `with_mined`, given the vectors of this task's captions and of all images."""
        return mine_negatives(text_NP, image_MP, self.items, self.relevance, self.negatives, rng, mesh)

    def with_mined(self, table: np.ndarray) -> Self:
        task = copy.copy(self)
        task.table = table
        return task

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a row for each example: its caption and then the wrong ones, and likewise its images."""
        caption_N, image_N = super().choose(examples, rng)
        if self.table is None:
            caption_NK = other_captions(self, image_N, self.negatives, rng)
            image_NK = other_images(self, caption_N, self.negatives, rng)
        else:
            caption_NK = with_wrong_captions(self, image_N, self.items[self.table[examples, 0]], rng)
            image_NK = with_wrong_images(self, caption_N, self.table[examples, 1], rng)
        return np.column_stack([caption_N, caption_NK]), np.column_stack([image_N, image_NK])


@dataclasses.dataclass
class MinedLists(MinedPairs, GroupTask):
    """The groups that a cross-encoder ranks: a pair, its caption with wrong images, its image with wrong captions."""

    taught = True

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        caption_NK, image_NK = super().choose(examples, rng)
        captions = [caption_NK[:, :1].repeat(1 + self.negatives, 1), caption_NK[:, 1:]]
        images = [image_NK, image_NK[:, :1].repeat(self.negatives, 1)]
        return with_wrong_pairs(self, np.hstack(captions), np.hstack(images), rng)


def mine_negatives(
    text_NP: np.ndarray,
    image_MP: np.ndarray,
    caption_N: np.ndarray,
    relevance: Relevance,
    count: int,
    rng: np.random.Generator,
    mesh: "Mesh | None" = None,
) -> np.ndarray:
    """Draw `count` hard negatives of each kind for every pair, from among the best-scoring wrong candidates.

    The result is [captions, 2, count]: places in `caption_N` for each pair's image, and images for its caption.
    None is of the pair's own image. One with an equal text is left only where the search found too few wrong ones.
    """
    depth = min(max(2 * count + 10, 50), _DEEPEST)

    def mined(query_QP: np.ndarray, item_IP: np.ndarray, right: _Relation, paired: _Relation) -> np.ndarray:
        top_QD = top_items(query_QP, item_IP, depth, mesh)
        query_Q1 = np.arange(len(query_QP))[:, None]
        right_QD = right(query_Q1, top_QD)
        if relevance.repeats:  # A good model fills the first places with equal texts, so look behind them.
            short = np.flatnonzero((~right_QD).sum(1) < count)
            for start in range(0, len(short), _DEEP_QUERIES_AT_ONCE):
                query_S = short[start : start + _DEEP_QUERIES_AT_ONCE]
                deep_SE = top_items(query_QP[query_S], item_IP, _DEEPEST, mesh)
                wrong_first_SE = np.argsort(right(query_S[:, None], deep_SE), axis=1, kind="stable")
                top_QD[query_S] = np.take_along_axis(deep_SE, wrong_first_SE[:, :depth], 1)
                right_QD[query_S] = right(query_S[:, None], top_QD[query_S])

        order_QD = np.argsort(rng.random(top_QD.shape, np.float32) + 2 * right_QD, 1)
        drawn_QK = np.take_along_axis(top_QD, order_QD[:, np.arange(count) % top_QD.shape[1]], 1)
        while (paired_QK := paired(query_Q1, drawn_QK)).any():
            drawn_QK[paired_QK] = rng.integers(len(item_IP), size=paired_QK.sum())
        return drawn_QK

    image_of_N = relevance.image_of_N[caption_N]
    caption_MK = mined(
        image_MP, text_NP, lambda m, n: relevance.right(caption_N[n], m), lambda m, n: image_of_N[n] == m
    )
    image_NK = mined(text_NP, image_MP, lambda n, m: relevance.right(caption_N[n], m), lambda n, m: image_of_N[n] == m)
    return np.stack([caption_MK[image_of_N], image_NK], 1).astype(np.int32)
