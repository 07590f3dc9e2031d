import re

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.decoding.decoder import Shaping, top_k


def test_a_drawn_token_keeps_a_finite_log_probability_outside_the_top_k():
    logits, ids = jnp.array([3.0, 2.0, 1.0]), jnp.zeros(1, int)
    found = np.exp(Shaping(top_k=1).log_probs(logits, ids, 1, spared=jnp.array(2)))
    np.testing.assert_allclose(found, [1 / (1 + np.e**-2), 0, 1 / (1 + np.e**2)], rtol=1e-5)


def test_top_k_sorts_nothing_when_its_results_are_sliced():
    def best(scores):
        values, places = top_k(scores, 10)
        return values[:, 0] + 1, values * places

    scores = np.random.default_rng(0).random((4, 5000), np.float32)
    program = jax.jit(best).lower(scores).compile()
    np.testing.assert_array_equal(program(scores)[0], scores.max(1) + 1)
    assert not re.search(r"\bsort\(", program.as_text())
