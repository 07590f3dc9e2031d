import re

import jax
import numpy as np

from vlp_jax.nn.extremes import ranks_first, top_k


def test_ranks_first_agrees_with_argmax_in_ties():
    rng = np.random.default_rng(0)
    scores, classes = rng.integers(3, size=(500, 4)).astype(np.float32), rng.integers(4, size=500)
    np.testing.assert_array_equal(ranks_first(scores, classes), scores.argmax(1) == classes)
    assert not ranks_first(np.full((1, 4), np.nan), classes[:1])[0]


def test_top_k_sorts_nothing_when_its_results_are_sliced():
    def best(scores):
        values, places = top_k(scores, 10)
        return values[:, 0] + 1, values * places

    scores = np.random.default_rng(0).random((4, 5000), np.float32)
    program = jax.jit(best).lower(scores).compile()
    np.testing.assert_array_equal(program(scores)[0], scores.max(1) + 1)
    assert not re.search(r"\bsort\(", program.as_text())
