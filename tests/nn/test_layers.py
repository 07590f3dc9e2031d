import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlp_jax.nn.layers import Dropout, gelu, keep_mask, layer_norm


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


def test_the_gelu_of_a_gpu_is_as_near_the_exact_one_as_bfloat16_comes(monkeypatch):
    x = jnp.linspace(-6, 6, 2001).astype(jnp.bfloat16)

    def value_and_slope(x):
        return np.float32(jax.vmap(jax.value_and_grad(lambda x: gelu(x)))(x))

    exact = value_and_slope(x.astype(jnp.float32))
    assert np.abs(jax.nn.gelu(x.astype(jnp.float32)) - exact[0]).max() < 0.0005
    usual = np.abs(value_and_slope(x) - exact).mean(1)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    found = np.abs(value_and_slope(x) - exact).mean(1)
    assert (found != usual).all() and (found < 1.2 * usual).all()


@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [(jnp.float32, 1000, 1e-3), (jnp.bfloat16, 30, 2e-2)])
def test_a_norm_survives_a_large_mean(dtype, offset, tolerance):
    x = jnp.asarray(offset + np.random.default_rng(0).normal(size=(4, 768)), dtype)
    found, _ = layer_norm(1e-12, dtype).init_with_output(jax.random.key(0), x)
    wide = np.float64(x)
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    np.testing.assert_allclose(np.float64(found), expected, atol=tolerance)
