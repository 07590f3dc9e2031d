import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlp_jax.nn import products
from vlp_jax.nn.layers import dense
from vlp_jax.nn.products import product
from vlp_jax.nn.resampling import resized
from vlp_jax.train.profiling import product_flops


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("exact", "tolerance"), [(False, 1e-2), (True, 3e-5)])
def test_a_narrow_product_and_its_gradients_are_near_the_wide_ones(dtype, exact, tolerance):
    rng = np.random.default_rng(0)
    x, y, cotangent = (rng.standard_normal(shape, np.float32) for shape in ((5, 16), (3, 7, 16), (5, 3, 7)))

    def results(dtype):
        output, pull_back = jax.vjp(lambda x, y: product("bp,knp->bkn", x, y, dtype, exact), x, y)
        return output, *pull_back(cotangent)

    for found, expected in zip(*jax.jit(lambda: (results(dtype), results(jnp.float32)))(), strict=True):
        assert found.dtype == jnp.float32
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def test_a_scaled_loss_does_not_overflow_the_scores_in_float16():
    x, y = np.full((2, 4), 0.5, np.float32), np.full((3, 4), 0.25, np.float32)
    gradient = jax.grad(lambda x: 1e6 * product("bp,np->bn", x, y, jnp.float16, exact=True).sum())(x)
    np.testing.assert_allclose(gradient, 0.75e6)


def test_a_crop_in_bfloat16_is_within_a_hundredth_of_a_grey_level():
    frames, box = np.random.default_rng(0).integers(256, size=(2, 12, 20, 3)), jnp.array([1, 3, 9, 14])
    narrow, wide = jax.jit(lambda: [resized(frames, (12, 20), box, dtype) for dtype in (jnp.bfloat16, jnp.float32)])()
    np.testing.assert_allclose(narrow, wide, atol=0.01)


@pytest.mark.parametrize("widths", [(1, 2), (2, 1)], ids=["widening", "narrowing"])
@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)], ids=["input", "kernel", "both"])
def test_a_large_dense_layer_computes_the_gradients_that_are_wanted_and_no_other(widths, wanted):
    rng, (tokens, inner, outer) = np.random.default_rng(0), products.LEAST_SIZE * np.array([1, *widths]) + (3, 0, 0)
    x, kernel, d = (rng.standard_normal(s, np.float32) for s in ((tokens, inner), (inner, outer), (tokens, outer)))
    layer = dense(int(outer), 0.02, jnp.float32, use_bias=False)
    gradients = jax.grad(lambda x, kernel: jnp.sum(d * layer.apply({"params": {"kernel": kernel}}, x)), wanted)
    for found, place in zip(jax.jit(gradients)(x, kernel), wanted, strict=True):
        np.testing.assert_allclose(found, (d @ kernel.T, x.T @ d)[place], atol=1e-3)
    assert product_flops(jax.make_jaxpr(gradients)(x, kernel).jaxpr) == 2 * x.size * outer * (1 + len(wanted))


def test_on_a_gpu_a_dense_kernels_gradient_is_summed_in_float32_over_all_packs(monkeypatch):
    rng, layer = np.random.default_rng(0), dense(8, 1.0, jnp.bfloat16)
    packs, cotangent = (jnp.asarray(rng.normal(size=(3, 50, width)), jnp.bfloat16) for width in (16, 8))
    params = layer.init(jax.random.key(0), packs[0])

    def results():
        output, pull_back = jax.vjp(jax.vmap(layer.apply, (None, 0)), params, packs)
        d_params, d_packs = pull_back(cotangent)
        return output, d_packs, d_params["params"]["kernel"]

    usual = results()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    found = results()
    np.testing.assert_array_equal(found[0], usual[0])
    np.testing.assert_array_equal(found[1], usual[1])
    exact = np.einsum("ptd,ptf->df", np.float64(packs), np.float64(cotangent))
    assert np.abs(found[2] - exact).max() < 1e-4 < 1e-2 < np.abs(usual[2] - exact).max()
