import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlp_jax.nn.layers import Dropout, keep_mask


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_the_rate_and_are_independent(rate):
    first, second = (np.asarray(keep_mask(jax.random.key(seed), rate, (1024, 768))) for seed in (0, 1))
    assert first.mean() == pytest.approx(1 - rate, abs=0.002)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, 64, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.005
    assert first.mean(0).std() == pytest.approx((rate * (1 - rate) / 1024) ** 0.5, rel=0.1)


def test_dropout_needs_a_key_and_keeps_the_mean():
    ones = jnp.ones(10_000)
    np.testing.assert_array_equal(Dropout(0.2).apply({}, ones), ones)
    dropped = Dropout(0.2).apply({}, ones, rngs={"dropout": jax.random.key(0)})
    assert set(np.unique(dropped)) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.02)
