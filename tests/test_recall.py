import numpy as np
import pytest

from vlp_jax.metrics import recall
from vlp_jax.metrics.recall import chance_mean_recall, retrieval_recall


@pytest.mark.parametrize("seed", range(10))
def test_recall_equals_a_stable_sort_ties_included(seed, monkeypatch):
    monkeypatch.setattr(recall, "_SCORES_AT_ONCE", 100)
    rng = np.random.default_rng(seed)
    text, images = (rng.integers(-1, 2, (count, 3)).astype(np.float32) for count in (40, 25))
    owner = rng.integers(0, 25, 40)  # Some images have no caption, and are only distractors.
    scores, expected = text @ images.T, {}
    for k in (1, 5, 10):
        found = [owner[i] in np.argsort(-scores[i], kind="stable")[:k] for i in range(40)]
        expected[f"text_to_image_r{k}"] = 100 * np.mean(found)
        found = [j in owner[np.argsort(-scores[:, j], kind="stable")[:k]] for j in set(owner)]
        expected[f"image_to_text_r{k}"] = 100 * np.mean(found)
    assert retrieval_recall(text, images, owner) == pytest.approx(
        expected | {"mean_recall": np.mean([*expected.values()])}
    )


def test_nan_vectors_find_nothing():
    assert retrieval_recall(np.full((4, 2), np.nan), np.ones((4, 2)), np.arange(4))["mean_recall"] == 0


def test_chance_is_what_random_vectors_get():
    rng, owner = np.random.default_rng(0), np.repeat(np.arange(20), 3)
    scores = [retrieval_recall(rng.normal(size=(60, 8)), rng.normal(size=(20, 8)), owner) for _ in range(300)]
    assert chance_mean_recall(owner, 20) == pytest.approx(np.mean([s["mean_recall"] for s in scores]), abs=0.8)
    assert chance_mean_recall(np.arange(1), 1) == 100
