import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vlp_jax.nn import fused
from vlp_jax.nn.attention import plain_attention
from vlp_jax.nn.fused import fused_attention, self_check
from vlp_jax.nn.tiles import Tiles, TritonTiles


def case(queries, keys, width, dtype=jnp.float32, rows=2, one_mask=False):
    """Inputs, and a mask that is near the diagonal but has no symmetry. Every query sees something."""
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(rows, 3, length, width)) for length in (queries, keys, keys)]
    away = np.arange(keys) - (np.arange(1 if one_mask else queries) * keys // queries)[:, None]
    visible = (away == 0) | ((away > -9) & (away < 40) & (rng.random((rows, *away.shape)) < 0.7))
    return [x.astype(dtype) for x in (inputs[0] * width**-0.5, *inputs[1:])], visible


def with_gradients(attend, rate):
    def run(inputs, visible, key):
        mixed, pull_back = jax.vjp(lambda *inputs: attend(*inputs, visible, rate, key), *inputs)
        return mixed, *pull_back(jnp.cos(inputs[0] * 20))

    return jax.jit(run)


def assert_close(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        one, other = np.asarray(one, np.float32), np.asarray(other, np.float32)
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max(), equal_nan=False)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.parametrize(
    ("queries", "keys", "width", "dtype", "one_mask", "rate", "tolerance"),
    [
        (97, 130, 24, jnp.float32, False, 0.3, 1e-5),
        (5, 70, 128, jnp.float32, True, 0.0, 1e-5),
        (70, 33, 16, jnp.float16, False, 0.1, 4e-3),
    ],
)
def test_fused_equals_plain(queries, keys, width, dtype, one_mask, rate, tolerance):
    arguments = (*case(queries, keys, width, dtype, one_mask=one_mask), jax.random.key(3))
    found, expected = (with_gradients(attend, rate)(*arguments) for attend in (fused_attention, plain_attention))
    assert_close(found, expected, tolerance)


def test_blocks_out_of_sight_are_not_read_and_blind_queries_give_zeros():
    inputs, visible = case(70, 96, 16)
    visible[:, :, 64:] = visible[0, 5] = visible[1] = False
    inputs[1][:, :, 64:] = inputs[2][:, :, 64:] = np.nan
    mixed, d_query, *others = map(np.asarray, with_gradients(fused_attention, 0.1)(inputs, visible, None))
    assert all(np.isfinite(x).all() for x in (mixed, d_query, *others))
    for x in (mixed, d_query):
        assert not x.swapaxes(1, 2)[~visible.any(2)].any()


def in_a_step(attend, rate):
    """Under `shard_map`, `scan` and `remat`. The keys and the mask are the same on each device, and the rest vary."""

    def on_device(inputs, visible, key):
        def loss(query, keys, value):
            @jax.checkpoint
            def layer(x, number):
                own = jax.random.fold_in(key, 2 * jax.lax.axis_index("data") + number)
                return attend(x, keys, value, visible, rate, own), None

            return jax.lax.psum(jnp.sin(jax.lax.scan(layer, query, jnp.arange(2))[0]).sum(), "data")

        return jax.grad(loss, (0, 1, 2))(*inputs)

    specs, mesh = (P("data"), P(), P("data")), Mesh(np.array(jax.devices()[:2]), ("data",))
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(specs, P(), P()), out_specs=specs))


def step_case(width=16, dtype=jnp.float32):
    (query, keys, value), visible = case(41, 41, width, dtype)
    return (query, keys[:1], value), visible[:1], jax.random.key(1)


def test_fused_equals_plain_in_a_step():
    assert_close(*(in_a_step(attend, 0.2)(*step_case()) for attend in (fused_attention, plain_attention)))


@pytest.mark.parametrize(("dtype", "width", "rate"), [(jnp.bfloat16, 80, 0.1), (jnp.float32, 24, 0.0)])
def test_the_kernels_lower_for_a_gpu(as_on_a_gpu, monkeypatch, dtype, width, rate):
    monkeypatch.setattr(fused, "_compute_capability", lambda: "9.0")
    step, arguments = in_a_step(fused_attention, rate), step_case(width, dtype)
    if dtype == jnp.float32 and not TritonTiles.exists():
        with pytest.raises(NotImplementedError, match="needs bfloat16"):
            step.trace(*arguments)
        return
    target = "__gpu$xla.gpu.triton" if TritonTiles.exists() else "mosaic_gpu_v2"
    unstable = [jax.export.DisabledSafetyCheck.custom_call(target)]
    text = jax.export.export(step, platforms=["cuda"], disabled_checks=unstable)(*arguments).mlir_module()
    assert text.count(target) >= 3
    assert "stablehlo.dot_general" not in text


def test_what_cudnn_is_given_is_within_its_limits_and_means_the_same(as_on_a_gpu, monkeypatch):
    by_xla, calls = jax.nn.dot_product_attention, []

    def stand_in(query, key, value, *, mask, scale, implementation):
        calls.append(implementation)
        assert query.shape[1] % 2 == key.shape[1] % 2 == query.shape[3] % 8 == 0
        assert mask.shape == (len(query), 1, query.shape[1], key.shape[1])
        mixed = by_xla(query, key, value, mask=mask, scale=scale)
        return jnp.where(mask.any(3).swapaxes(1, 2)[..., None], mixed, jnp.nan)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(fused, "_tiles", Tiles)
    assert self_check(plain_attention, jnp.bfloat16, 20, rates=(0.0,)) is None

    def by_cudnn(dtype, width, rate, key):
        inputs, visible = case(5, 7, width, dtype, one_mask=True)
        calls.clear()
        jax.eval_shape(lambda: fused_attention(*inputs, visible, rate, key))
        return calls == ["cudnn"]

    assert by_cudnn(jnp.float16, 64, 0.1, None)
    assert not by_cudnn(jnp.float16, 64, 0.1, jax.random.key(0))
    assert not by_cudnn(jnp.float16, 136, 0.0, None)
    assert not by_cudnn(jnp.float32, 64, 0.0, None)


def test_the_self_check_passes():
    assert self_check(plain_attention, jnp.bfloat16, rates=(0.1,)) is None


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda q, k, v, seen, rate, key: (q, k, v, seen, rate, jax.random.fold_in(key, 1)), "dropout 0.1 its"),
        (lambda q, k, v, seen, rate, key: (q, jax.lax.stop_gradient(k), v, seen, rate, key), "key gradient is off"),
        (lambda q, k, v, seen, rate, key: (q, k, v * jnp.inf, seen, rate, key), "not finite"),
    ],
)
def test_the_self_check_finds_wrong_results(monkeypatch, fault, reason):
    monkeypatch.setattr(fused, "fused_attention", lambda *arguments: plain_attention(*fault(*arguments)))
    assert reason in self_check(plain_attention, jnp.float32, 16, rates=(0.1,))


def test_the_self_check_finds_kernels_that_cannot_run(as_on_a_gpu):
    if jax.devices()[0].platform != "cpu":
        pytest.skip("needs a device that is no GPU")
    for rate in (0.0, 0.1):
        assert "does not run" in self_check(plain_attention, jnp.bfloat16, rates=(rate,))
