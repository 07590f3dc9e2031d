"""The weight that mixes a re-ranker's scores with the first stage's."""

import numpy as np
import pytest

from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.reranking import Rescored
from vlp_jax.metrics.retrieval import retrieval_recall

IMAGES = 150
RELEVANCE = Relevance(np.arange(2 * IMAGES) // 2, IMAGES)


def stages(seed, first_lead, second_lead):
    """Scores of unit noise, in which a right pair is ahead by each stage's lead. Their log-odds are lead x score."""
    rng, right = np.random.default_rng(seed), RELEVANCE.grid(np.arange(2 * IMAGES), np.arange(IMAGES))
    first, second = (rng.normal(size=right.shape) + lead * right for lead in (first_lead, second_lead))
    text, images = first.astype(np.float32), np.eye(IMAGES, dtype=np.float32)
    return Rescored.of(text, images, RELEVANCE, 10, lambda n, m: second[n, m]), retrieval_recall(
        text, images, RELEVANCE
    )


@pytest.mark.parametrize(("second_lead", "best"), [(0, 0), (1, 0.25), (3, 0.5)])
def test_the_fitted_weight_is_the_one_that_adds_the_log_odds(second_lead, best):
    assert stages(0, 3, second_lead)[0].fitted_weight(10) == pytest.approx(best, abs=0.101)


def test_a_weaker_re_ranker_helps_on_new_data_where_alone_it_would_harm():
    weight = stages(0, 3, 1.5)[0].fitted_weight(10)
    rescored, before = stages(1, 3, 1.5)
    alone, mixed = (rescored.recall(10, share)["text_to_image_r1"] for share in (1, weight))
    assert alone < before["text_to_image_r1"] < mixed - 2


@pytest.mark.parametrize("seed", range(8))
def test_the_fitted_weight_never_lowers_its_own_split(seed):
    rescored, before = stages(seed, *np.random.default_rng(seed).uniform((1, -1), (4, 1)))
    assert rescored.recall(10, 0)["mean_recall"] == pytest.approx(before["mean_recall"])
    assert rescored.recall(10, rescored.fitted_weight(10))["mean_recall"] >= before["mean_recall"] - 1e-9


def test_a_re_ranker_that_gives_nan_gets_no_weight():
    rescored, before = stages(0, 3, np.nan)
    assert rescored.fitted_weight(10) == 0
    assert rescored.recall(10, 0)["mean_recall"] == pytest.approx(before["mean_recall"])
