import itertools
import math

import numpy as np
import pytest

from vlp_jax.metrics import retrieval
from vlp_jax.metrics.relevance import Relevance, shared_text_arrays
from vlp_jax.metrics.reranking import Rescored
from vlp_jax.metrics.retrieval import Standing, matrix_recall, nearest, retrieval_recall, top_items
from vlp_jax.recipes.clip4mc.evaluation import video_text_figures


def random_relevance(seed, captions=40, images=25, texts=15):
    """A random relevance, and whether each caption is right for each image. Some images have no caption."""
    rng = np.random.default_rng(seed)
    owner, text = rng.integers(images, size=captions), rng.integers(texts, size=captions)
    right = np.array([[one in text[owner == image] for image in range(images)] for one in text])
    return Relevance.of(owner, images, shared_text_arrays(text, owner, images)), right


def found(scores, right, k):
    """The chance of a right candidate in the top k, counted over every choice of the tied ones that fit in."""
    cut = np.sort(scores)[::-1][:k][-1]
    above, tied = scores > cut, scores == cut
    room = min(k, len(scores)) - above.sum()
    return 1 if right[above].any() else 1 - math.comb((tied & ~right).sum(), room) / math.comb(tied.sum(), room)


def brute_force(scores, right, owner):
    figures = {}
    for k in (1, 5, 10):
        figures[f"text_to_image_r{k}"] = 100 * np.mean([found(*row, k) for row in zip(scores, right, strict=True)])
        figures[f"image_to_text_r{k}"] = 100 * np.mean([found(scores[:, j], right[:, j], k) for j in set(owner)])
    return figures | {"mean_recall": np.mean([*figures.values()])}


@pytest.mark.parametrize("seed", range(10))
def test_relevance_is_an_equal_text_among_any_of_an_images_captions(seed):
    relevance, right = random_relevance(seed, texts=3 + 20 * seed)
    captions, images = np.arange(40), np.arange(25)
    np.testing.assert_array_equal(relevance.right(captions[:, None], images), right)
    rows, columns = np.random.default_rng(seed).integers(25, size=(2, 12))
    np.testing.assert_array_equal(relevance.grid(rows, columns), right[rows][:, columns])
    np.testing.assert_array_equal(relevance.image_counts(captions), right.sum(1))
    for caption, row in enumerate(right):
        wrong = relevance.nth_wrong_image(np.full((~row).sum(), caption), np.arange((~row).sum()))
        np.testing.assert_array_equal(wrong, np.flatnonzero(~row))


@pytest.mark.parametrize("seed", range(10))
def test_both_recalls_and_their_chance_equal_brute_force_ties_included(seed, monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 100)
    rng, (relevance, right) = np.random.default_rng(seed), random_relevance(seed)
    text, images = (rng.integers(-1, 2, (count, 3)).astype(np.float32) for count in (40, 25))
    owner, scores, expected = relevance.image_of_N, text @ images.T, {}
    for prefix, accepted in (("", owner[:, None] == np.arange(25)), ("equal_text/", right)):
        figures = brute_force(scores, accepted, owner)
        figures["chance_mean_recall"] = brute_force(0 * scores, accepted, owner)["mean_recall"]
        expected |= {prefix + name: value for name, value in figures.items()}
    assert retrieval_recall(text, images, relevance) == pytest.approx(expected)
    rows, columns = rng.permutation(40), rng.permutation(25)
    assert matrix_recall(scores[rows][:, columns], relevance, rows, columns) == pytest.approx(expected)
    of_clips = video_text_figures(text, images, relevance)
    assert {name: of_clips[name.replace("image", "video")] for name in expected} == pytest.approx(expected)


def test_ties_are_worth_their_mean_over_every_order():
    scores, right = np.float32([3, 1, 1, 1, 1, 0]), np.array([0, 0, 1, 0, 1, 1], bool)
    orders = [sorted(order, key=lambda item: -scores[item]) for order in itertools.permutations(range(6))]
    ranks, standing = right[orders].argmax(1), Standing.of(scores[None], right[None])
    assert [standing.recall_at(k)[0] for k in range(1, 8)] == pytest.approx([np.mean(ranks < k) for k in range(1, 8)])
    assert standing.expected_ranks()[0] == pytest.approx(ranks.mean())


@pytest.mark.parametrize("seed", range(3))
def test_a_perfect_model_gets_100_where_equal_texts_are_accepted(seed):
    relevance, right = random_relevance(seed)
    text, images = right.astype(np.float32), np.eye(25, dtype=np.float32)
    reranked = Rescored.of(0 * text, images, relevance, 40, lambda n, m: text[n, m]).recall(40, weight=1)
    for figures in (retrieval_recall(text, images, relevance), video_text_figures(text, images, relevance), reranked):
        assert figures["equal_text/mean_recall"] == 100 and figures["mean_recall"] < 90


def test_equal_vectors_are_at_chance_although_the_first_image_has_most_captions():
    owner, text = np.array([0] * 30 + [*range(1, 21)]), np.array([0] * 35 + [*range(1, 16)])
    relevance = Relevance.of(owner, 21, shared_text_arrays(text, owner, 21))
    for score in (retrieval_recall, video_text_figures):
        figures = score(np.ones((50, 2)), np.ones((21, 2)), relevance)
        for prefix in ("", "equal_text/"):
            assert figures[f"{prefix}mean_recall"] == pytest.approx(figures[f"{prefix}chance_mean_recall"])


def test_a_text_that_repeats_on_one_image_adds_no_figures():
    owner = np.array([0, 0, 1])
    assert not Relevance.of(owner, 2, shared_text_arrays(np.array([7, 7, 8]), owner, 2)).repeats


def test_nan_vectors_find_nothing():
    assert retrieval_recall(np.full((4, 2), np.nan), np.ones((4, 2)), Relevance(np.arange(4), 4))["mean_recall"] == 0


def test_chance_is_what_random_vectors_get():
    rng, (relevance, _) = np.random.default_rng(0), random_relevance(0)
    runs = [retrieval_recall(rng.normal(size=(40, 8)), rng.normal(size=(25, 8)), relevance) for _ in range(300)]
    for prefix in ("", "equal_text/"):
        mean = np.mean([figures[f"{prefix}mean_recall"] for figures in runs])
        assert runs[0][f"{prefix}chance_mean_recall"] == pytest.approx(mean, abs=0.8)
    assert retrieval_recall(np.ones((1, 2)), np.ones((1, 2)), Relevance(np.arange(1), 1))["chance_mean_recall"] == 100


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 5), (2, 20), (3, 100)])
def test_blocks_give_what_one_stable_sort_does(seed, count, monkeypatch):
    monkeypatch.setattr(retrieval, "_ITEMS_AT_ONCE", 16)
    monkeypatch.setattr(retrieval, "_ITEMS_A_THREAD", 16)
    monkeypatch.setattr(retrieval, "_QUERIES_AT_ONCE", 5)
    queries, items = (np.random.default_rng(seed).integers(-2, 3, (n, 3)).astype(np.float32) for n in (10, 40))
    expected = np.argsort(-queries @ items.T, kind="stable")[:, :count]
    np.testing.assert_array_equal(top_items(queries, items, count), expected)
    for query, best in zip(queries, expected, strict=True):
        np.testing.assert_array_equal(nearest(query, items, count), [best, items[best] @ query])


def test_re_ranking_scores_each_candidate_pair_once_and_no_other():
    rng, asked = np.random.default_rng(0), []
    text, images = rng.normal(size=(60, 4)).astype(np.float32), rng.normal(size=(30, 4)).astype(np.float32)

    def score(captions, pictures):
        asked.extend(zip(captions.tolist(), pictures.tolist(), strict=True))
        return np.zeros(len(captions))

    Rescored.of(text, images, Relevance(np.arange(60) // 2, 30), 3, score)
    scores = text @ images.T
    candidates = (scores >= np.sort(scores, 1)[:, -3:-2]) | (scores >= np.sort(scores, 0)[-3:-2])
    assert sorted(asked) == list(map(tuple, np.argwhere(candidates).tolist()))
