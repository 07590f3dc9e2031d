import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlp_jax.nn.attention import Attention, plain_attention
from vlp_jax.nn.layers import keep_mask


def textbook(query, key, value, visible, rate, seed):
    weights = jax.nn.softmax(jnp.where(visible[:, None], query @ key.mT / query.shape[-1] ** 0.5, -1e30))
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


@pytest.mark.parametrize("options", [{}, {"use_bias": False, "head_width": 5}])
def test_one_query_a_row_is_answered_as_it_is_among_all(options):
    rng, attention = np.random.default_rng(0), Attention(heads=2, **options)
    x_TD, visible_B1K = rng.normal(size=(3 * 7, 8)).astype("f4"), rng.random((3, 1, 7)) < 0.6
    shapes, read_B = attention.init(jax.random.key(0), x_TD, x_TD, x_TD, visible_B1K), np.array([2, 7, 20])
    weights = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f4"), shapes)

    def alone(weights, x_TD):
        return jnp.sin(attention.apply(weights, x_TD[read_B], x_TD, x_TD, visible_B1K)).sum()

    def among_all(weights, x_TD):
        return jnp.sin(attention.apply(weights, x_TD, x_TD, x_TD, visible_B1K, read_B)).sum()

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(weights, x_TD) for f in (alone, among_all))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-5), found, expected)
    assert not found[1][0]["params"]["key"].get("bias", np.zeros(1)).any()  # Otherwise it is rounding noise.
