import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlp_jax.nn.dropout import keep_mask
from vlp_jax.nn.plain import plain_attention


def textbook(query, key, value, visible, rate, seed):
    weights = jax.nn.softmax(jnp.where(visible[:, None], query @ key.mT, -1e30))
    return (weights * keep_mask(seed, rate, weights.shape) / (1 - rate)) @ value


@pytest.mark.parametrize(
    ("rate", "mask_rows", "dtype", "tolerance"),
    [(0.0, 5, "float32", 1e-5), (0.3, 5, "float32", 1e-5), (0.3, 1, "bfloat16", 0.06), (0.3, 5, "float16", 0.01)],
)
def test_the_written_backward_pass_is_the_derived_one(rate, mask_rows, dtype, tolerance):
    rng = np.random.default_rng(0)
    query, key, value, cotangent = (jnp.asarray(rng.normal(size=(2, 3, n, 4)), dtype) for n in (5, 7, 7, 5))
    visible = rng.random((2, mask_rows, 7)) < 0.6
    visible[1, 0] = False  # a query that sees nothing

    def results(attend, dtype):
        inputs = (x.astype(dtype) for x in (query, key, value))
        mixed, pull_back = jax.vjp(lambda *x: attend(*x, visible, rate, jax.random.key(3)), *inputs)
        return mixed, *pull_back(cotangent.astype(dtype))

    for found, expected in zip(results(plain_attention, dtype), results(textbook, "float32"), strict=True):
        assert found.dtype == dtype
        np.testing.assert_allclose(found.astype("float32"), expected, atol=tolerance, rtol=tolerance)
