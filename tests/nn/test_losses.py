import numpy as np

from vlp_jax.nn.losses import ranks_first


def test_ranks_first_agrees_with_argmax_in_ties():
    rng = np.random.default_rng(0)
    scores, classes = rng.integers(3, size=(500, 4)).astype(np.float32), rng.integers(4, size=500)
    np.testing.assert_array_equal(ranks_first(scores, classes), scores.argmax(1) == classes)
    assert not ranks_first(np.full((1, 4), np.nan), classes[:1])[0]
