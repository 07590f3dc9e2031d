import numpy as np
import pytest

from vlp_jax.metrics import ranking
from vlp_jax.metrics.relevance import Relevance


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 5), (2, 20), (3, 100)])
def test_blocks_give_what_one_stable_sort_does(seed, count, monkeypatch):
    monkeypatch.setattr(ranking, "_ITEMS_AT_ONCE", 16)
    monkeypatch.setattr(ranking, "_QUERIES_AT_ONCE", 5)
    queries, items = (np.random.default_rng(seed).integers(-2, 3, (n, 3)).astype(np.float32) for n in (10, 40))
    expected = np.argsort(-queries @ items.T, kind="stable")[:, :count]
    np.testing.assert_array_equal(ranking.top_items(queries, items, count), expected)
    for query, best in zip(queries, expected, strict=True):
        np.testing.assert_array_equal(ranking.nearest(query, items, count), [best, items[best] @ query])


def test_re_ranking_scores_each_candidate_pair_once_and_no_other():
    rng, asked = np.random.default_rng(0), []
    text, images = rng.normal(size=(60, 4)).astype(np.float32), rng.normal(size=(30, 4)).astype(np.float32)

    def score(captions, pictures):
        asked.extend(zip(captions.tolist(), pictures.tolist(), strict=True))
        return np.zeros(len(captions))

    ranking.reranked_recall(text, images, Relevance(np.arange(60) // 2, 30), [2, 3], score)
    scores = text @ images.T
    candidates = (scores >= np.sort(scores, 1)[:, -3:-2]) | (scores >= np.sort(scores, 0)[-3:-2])
    assert sorted(asked) == list(map(tuple, np.argwhere(candidates).tolist()))
