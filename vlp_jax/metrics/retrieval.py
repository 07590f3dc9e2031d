"""Retrieval: two-way recall over a whole split, and exact ranking by inner product.

In recall, candidates with equal scores count as if they were in random order, and a query gets its expected credit. So
the order of the data does not matter, and a model that scores everything alike is exactly at chance. In a ranking,
ties go to the lower index. Both work in bounded memory, and only `top_items` needs JAX.

Shapes: N captions, M images, Q queries, K candidates, I items, D width.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlp_jax.iterators import load_ahead
from vlp_jax.metrics.relevance import Relevance

if TYPE_CHECKING:
    import jax
    from jax.sharding import Mesh

DEPTHS = (1, 5, 10)
EQUAL_TEXT = "equal_text/"  # stands before the figures that accept an equal caption
_SCORES_AT_ONCE = 1 << 24
_QUERIES_AT_ONCE = 2048
_ITEMS_AT_ONCE = 32768
_ITEMS_A_THREAD = 8192

Figures = dict[str, float]
_ScoreRows = Callable[[np.ndarray], np.ndarray]  # from some queries' numbers to their scores with every candidate


def retrieval_recall(text_ND: np.ndarray, image_MD: np.ndarray, relevance: Relevance) -> Figures:
    """Return the recalls of a split by inner product. An image is found through any caption that is right for it."""
    return with_equal_text(lambda rule: recall_figures(vector_standings(text_ND, image_MD, rule)), relevance)


def matrix_recall(scores_NM: np.ndarray, relevance: Relevance, caption_N: np.ndarray, image_M: np.ndarray) -> Figures:
    """Return the recalls of some captions and images of a split, from the score of every pair of them."""
    return with_equal_text(
        lambda rule: recall_figures(matrix_standings(scores_NM, rule, caption_N, image_M)), relevance
    )


def with_equal_text(figures_of: Callable[[Relevance], Figures], relevance: Relevance) -> Figures:
    """Return the papers' figures and, if texts repeat, the same figures with an equal caption accepted."""
    figures = figures_of(relevance.own_image_only)
    if relevance.repeats:
        figures |= {EQUAL_TEXT + name: value for name, value in figures_of(relevance).items()}
    return figures


def selecting_recall(relevance: Relevance) -> str:
    """Return the name of the figure that picks the best checkpoint on a split."""
    return f"{EQUAL_TEXT}mean_recall" if relevance.repeats else "mean_recall"


class Standing(NamedTuple):
    """Where each query's best right candidate stands. Every field has an entry for each query."""

    ahead: np.ndarray  # candidates with a higher score; infinite if no right one has a finite score
    tied: np.ndarray  # candidates with that very score, itself included
    tied_right: np.ndarray  # the right ones among those
    candidates: np.ndarray
    right: np.ndarray  # the right ones among all candidates

    @classmethod
    def of(cls, scores_QK: np.ndarray, right_QK: np.ndarray) -> "Standing":
        best_Q1 = np.fmax.reduce(scores_QK, axis=1, where=right_QK, initial=-np.inf, keepdims=True)
        tied_QK = scores_QK == best_Q1
        return cls(
            ahead=np.where(np.isfinite(best_Q1[:, 0]), np.count_nonzero(scores_QK > best_Q1, axis=1), np.inf),
            tied=np.count_nonzero(tied_QK, axis=1),
            tied_right=np.count_nonzero(tied_QK & right_QK, axis=1),
            candidates=np.full(len(right_QK), right_QK.shape[1]),
            right=np.count_nonzero(right_QK, axis=1),
        )

    @classmethod
    def joined(cls, parts: Iterable["Standing"]) -> "Standing":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def at_chance(self) -> "Standing":
        """The standing under a model that gives all candidates one score."""
        return Standing(np.zeros(len(self.ahead)), self.candidates, self.right, self.candidates, self.right)

    def recall_at(self, k: int) -> np.ndarray:
        """Return each query's chance of having a right candidate among its first `k`."""
        missed_Q = np.ones(len(self.ahead))
        for place in range(k):
            right_here_Q = np.minimum(1, self.tied_right / np.maximum(1, self.tied - place))
            missed_Q *= np.where(self.ahead + place < k, 1 - right_here_Q, 1)
        return 1 - missed_Q

    def expected_ranks(self) -> np.ndarray:
        """Return the mean rank, from 0, of each query's first right candidate. Without a score it comes last."""
        among_tied_Q = (self.tied - self.tied_right) / (self.tied_right + 1)
        return np.minimum(self.ahead + among_tied_Q, self.candidates - self.right)


def recall_figures(ways: Mapping[str, Standing]) -> Figures:
    """Return each direction's recalls in percent, their mean, and that mean for a random ranking."""
    recalls = {f"{way}_r{k}": 100 * float(ways[way].recall_at(k).mean()) for way in ways for k in DEPTHS}
    chances = [100 * standing.at_chance.recall_at(k).mean() for standing in ways.values() for k in DEPTHS]
    return with_mean(recalls) | {"chance_mean_recall": float(np.mean(chances))}


def with_mean(recalls: Figures) -> Figures:
    """Return the recalls together with their mean."""
    return recalls | {"mean_recall": float(np.mean(list(recalls.values())))}


def vector_standings(text_ND: np.ndarray, image_MD: np.ndarray, relevance: Relevance) -> dict[str, Standing]:
    """Return the standings in both directions, by inner product."""
    caption_N, image_M = np.arange(len(text_ND)), np.arange(len(image_MD))
    return _both_ways(
        lambda n: text_ND[n] @ image_MD.T, lambda m: image_MD[m] @ text_ND.T, relevance, caption_N, image_M
    )


def matrix_standings(
    scores_NM: np.ndarray, relevance: Relevance, caption_N: np.ndarray, image_M: np.ndarray
) -> dict[str, Standing]:
    """Return the standings in both directions, from the score of every pair."""
    return _both_ways(lambda n: scores_NM[n], lambda m: scores_NM[:, m].T, relevance, caption_N, image_M)


def _both_ways(
    of_captions: _ScoreRows, of_images: _ScoreRows, relevance: Relevance, caption_N: np.ndarray, image_M: np.ndarray
) -> dict[str, Standing]:
    # An image without a caption among `caption_N` is a candidate, but no query.
    captioned = np.flatnonzero(np.isin(image_M, relevance.image_of_N[caption_N]))
    text_to_image = Standing.joined(
        Standing.of(of_captions(n), relevance.grid(caption_N[n], image_M))
        for n in _chunks(np.arange(len(caption_N)), len(image_M))
    )
    image_to_text = Standing.joined(
        Standing.of(of_images(m), relevance.grid(caption_N, image_M[m]).T) for m in _chunks(captioned, len(caption_N))
    )
    return {"text_to_image": text_to_image, "image_to_text": image_to_text}


def _chunks(query_Q: np.ndarray, candidates: int) -> list[np.ndarray]:
    size = max(1, _SCORES_AT_ONCE // candidates)
    return [query_Q[start : start + size] for start in range(0, len(query_Q), size)]


def unit_vectors(x_ND: np.ndarray) -> np.ndarray:
    """Scale each row to length 1 on the host, where a new number of rows compiles nothing. Zeros stay as they are."""
    return x_ND / np.maximum(np.linalg.norm(x_ND, axis=-1, keepdims=True), 1e-12)


def nearest(query_D: np.ndarray, item_ID: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one query's best items and their scores, in a single pass over `item_ID`, which may be a mapped file."""
    best_K, score_K = np.zeros(0, np.int64), np.zeros(0, np.float32)
    starts = range(0, len(item_ID), _ITEMS_A_THREAD)

    def scores_from(start: int) -> np.ndarray:
        # A matrix product would start BLAS's threads, which then spin while the next query's text needs the cores.
        return np.einsum("id,d->i", item_ID[start : start + _ITEMS_A_THREAD], query_D)

    for start, score_I in zip(starts, load_ahead(scores_from, starts), strict=True):
        to_beat = score_K[-1] if len(best_K) == count else -np.inf
        contenders = np.flatnonzero(score_I > to_beat)
        best_K, score_K = np.append(best_K, start + contenders), np.append(score_K, score_I[contenders])
        order = np.argsort(-score_K, kind="stable")[:count]
        best_K, score_K = best_K[order], score_K[order]
    return best_K, score_K


def top_items(query_QD: np.ndarray, item_ID: np.ndarray, count: int, mesh: "Mesh | None" = None) -> np.ndarray:
    """Return the best items of many queries, the best first. The devices of `mesh` share out the queries."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = mesh or Mesh(np.array(jax.local_devices()[:1]), ("queries",))
    count = min(count, len(item_ID))
    replicated = NamedSharding(mesh, PartitionSpec())
    by_query = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def put(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    starts = range(0, len(item_ID), _ITEMS_AT_ONCE)
    blocks = {start: put(item_ID[start : start + _ITEMS_AT_ONCE], replicated) for start in starts}
    rankings = []
    for first in range(0, len(query_QD), _QUERIES_AT_ONCE * mesh.size):
        batch_QD = query_QD[first : first + _QUERIES_AT_ONCE * mesh.size]
        queries = put(np.pad(batch_QD, ((0, -len(batch_QD) % mesh.size), (0, 0))), by_query)
        score_QK = put(np.full((len(queries), count), -np.inf, np.float32), by_query)
        best_QK = put(np.zeros((len(queries), count), np.int32), by_query)
        for start, items in blocks.items():
            score_QK, best_QK = _block_merger(mesh, count)(score_QK, best_QK, queries, items, start)
        rankings.append(np.asarray(jax.device_put(best_QK, replicated))[: len(batch_QD)])
    return np.concatenate(rankings)


@functools.cache
def _block_merger(mesh: "Mesh", count: int) -> "Callable[..., tuple[jax.Array, jax.Array]]":
    """Return a program that merges a block of items, numbered from `start`, into each query's best so far."""
    import jax
    import jax.numpy as jnp

    def merge(
        score_QK: jax.Array, best_QK: jax.Array, query_QD: jax.Array, item_ID: jax.Array, start: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        score_QI = jnp.matmul(query_QD, item_ID.T, precision="highest")
        new_score_QK, item_QK = jax.lax.top_k(score_QI, min(count, len(item_ID)))
        score_QK, place_QK = jax.lax.top_k(jnp.concatenate([score_QK, new_score_QK], 1), count)
        return score_QK, jnp.take_along_axis(jnp.concatenate([best_QK, start + item_QK], 1), place_QK, 1)

    by_query = jax.sharding.PartitionSpec(mesh.axis_names)
    replicated = jax.sharding.PartitionSpec()
    in_specs = (by_query, by_query, by_query, replicated, replicated)
    return jax.jit(jax.shard_map(merge, mesh=mesh, in_specs=in_specs, out_specs=by_query))
