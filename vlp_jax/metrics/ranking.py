"""Exact ranking by inner product in bounded memory, and re-ranking. Ties go to the lower index."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vlp_jax.metrics.recall import DEPTHS, Figures, with_equal_text
from vlp_jax.metrics.relevance import Relevance

_QUERIES_AT_ONCE, _ITEMS_AT_ONCE = 2048, 32768


def nearest(query_D: np.ndarray, item_ID: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """One query's best items and their scores, in a single pass over `item_ID`, which may be a mapped file."""
    best_K, score_K = np.zeros(0, np.int64), np.zeros(0, np.float32)
    for start in range(0, len(item_ID), _ITEMS_AT_ONCE):
        score_I = item_ID[start : start + _ITEMS_AT_ONCE] @ query_D
        contenders = np.flatnonzero(score_I > (score_K[-1] if len(best_K) == count else -np.inf))
        best_K, score_K = np.append(best_K, start + contenders), np.append(score_K, score_I[contenders])
        order = np.argsort(-score_K, kind="stable")[:count]
        best_K, score_K = best_K[order], score_K[order]
    return best_K, score_K


def top_items(query_QD: np.ndarray, item_ID: np.ndarray, count: int, mesh: Mesh | None = None) -> np.ndarray:
    """The best items of many queries, the best first. The devices of `mesh` share out the queries."""
    mesh, count = mesh or Mesh(np.array(jax.local_devices()[:1]), ("queries",)), min(count, len(item_ID))
    whole, shared_out = (NamedSharding(mesh, spec) for spec in (PartitionSpec(), PartitionSpec(mesh.axis_names)))

    def put(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    blocks = {start: put(item_ID[start:][:_ITEMS_AT_ONCE], whole) for start in range(0, len(item_ID), _ITEMS_AT_ONCE)}
    found = []
    for first in range(0, len(query_QD), _QUERIES_AT_ONCE * mesh.size):
        some_QD = query_QD[first : first + _QUERIES_AT_ONCE * mesh.size]
        queries = put(np.pad(some_QD, ((0, -len(some_QD) % mesh.size), (0, 0))), shared_out)
        best = tuple(put(np.full((len(queries), count), v), shared_out) for v in (np.float32(-np.inf), np.int32(0)))
        for start, items in blocks.items():
            best = _merger(mesh, count)(best, queries, items, start)
        found.append(np.asarray(jax.device_put(best[1], whole))[: len(some_QD)])
    return np.concatenate(found)


@functools.cache
def _merger(mesh: Mesh, count: int) -> Callable[..., tuple[jax.Array, jax.Array]]:
    def merged(best: tuple[jax.Array, jax.Array], query_QD: jax.Array, item_ID: jax.Array, start: jax.Array) -> tuple:
        score_QI = jnp.matmul(query_QD, item_ID.T, precision="highest")
        score_QK, item_QK = jax.lax.top_k(score_QI, min(count, len(item_ID)))
        score_QK, kept_QK = jax.lax.top_k(jnp.concatenate([best[0], score_QK], 1), count)
        return score_QK, jnp.take_along_axis(jnp.concatenate([best[1], start + item_QK], 1), kept_QK, 1)

    own, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    return jax.jit(jax.shard_map(merged, mesh=mesh, in_specs=(own, own, whole, whole), out_specs=own))


def reranked_recall(
    text_ND: np.ndarray,
    image_MD: np.ndarray,
    relevance: Relevance,
    depths: Sequence[int],
    score: Callable[[np.ndarray, np.ndarray], np.ndarray],
    mesh: Mesh | None = None,
) -> dict[int, Figures]:
    """Recall when each query's top candidates are put in the order of `score(captions, images)` alone, by depth.

    The order is that of a search: ties, and items beyond the depth, keep their places.
    `score` is called once, with each candidate pair once.
    """
    images, captioned, deepest = len(image_MD), np.unique(relevance.image_of_N), max(depths)
    image_NK = top_items(text_ND, image_MD, max(deepest, *DEPTHS), mesh)
    caption_CK = top_items(image_MD[captioned], text_ND, max(deepest, *DEPTHS), mesh).astype(np.int64)
    keys = (np.arange(len(text_ND))[:, None] * images + image_NK, caption_CK * images + captioned[:, None])
    distinct = np.union1d(*(key[:, :deepest] for key in keys))
    scores = score(*np.divmod(distinct, images))
    t2i_NK, i2t_CK = (scores[np.searchsorted(distinct, key[:, :deepest])] for key in keys)

    def figures_at(depth: int, one: Relevance) -> Figures:
        right_NK = one.right(np.arange(len(text_ND))[:, None], image_NK)
        right_CK = one.right(caption_CK, captioned[:, None])
        ranks = {
            "text_to_image": _ranks_after(t2i_NK, right_NK, depth),
            "image_to_text": _ranks_after(i2t_CK, right_CK, depth),
        }
        recalls = {f"{way}_r{k}": 100 * float(np.mean(rank_Q < k)) for way, rank_Q in ranks.items() for k in DEPTHS}
        return recalls | {"mean_recall": float(np.mean(list(recalls.values())))}

    return {depth: with_equal_text(functools.partial(figures_at, depth), relevance) for depth in depths}


def _ranks_after(scores_QK: np.ndarray, right_QK: np.ndarray, depth: int) -> np.ndarray:
    """Return the place of each query's first right item, once its first `depth` items are sorted by their scores."""
    order_QD = np.argsort(-scores_QK[:, :depth], axis=1, kind="stable")
    scored_right_QD = right_QK[:, :depth] & np.isfinite(scores_QK[:, :depth])
    sorted_QK = np.concatenate([np.take_along_axis(scored_right_QD, order_QD, 1), right_QK[:, depth:]], axis=1)
    return np.where(sorted_QK.any(1), sorted_QK.argmax(1), np.inf)
