import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vlp_jax.nn.attention import plain_attention
from vlp_jax.nn.flash import flash_attention
from vlp_jax.nn.fused import AttentionCase, cudnn_attention, fused_kernel, self_check

emulated_flash_attention = functools.partial(flash_attention, emulated=True)


def case(queries, keys, width, dtype=jnp.float32, rows=2, one_mask=False):
    """Inputs, and a mask that is near the diagonal but has no symmetry. Every query sees something."""
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(rows, 3, length, width)) for length in (queries, keys, keys)]
    away = np.arange(keys) - (np.arange(1 if one_mask else queries) * keys // queries)[:, None]
    visible = (away == 0) | ((away > -9) & (away < 40) & (rng.random((rows, *away.shape)) < 0.7))
    return [x.astype(dtype) for x in inputs], visible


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


@pytest.mark.parametrize(
    ("queries", "keys", "width", "dtype", "one_mask", "rate", "tolerance"),
    [
        (97, 130, 32, jnp.float32, False, 0.3, 1e-5),
        (5, 70, 128, jnp.float32, True, 0.0, 1e-5),
        (70, 33, 16, jnp.float16, False, 0.1, 4e-3),
    ],
)
def test_fused_equals_plain(queries, keys, width, dtype, one_mask, rate, tolerance):
    arguments = (*case(queries, keys, width, dtype, one_mask=one_mask), jax.random.key(3))
    found = with_gradients(emulated_flash_attention, rate)(*arguments)
    assert_close(found, with_gradients(plain_attention, rate)(*arguments), tolerance)


def test_a_query_that_sees_nothing_gives_zeros():
    inputs, visible = case(70, 96, 16)
    visible[0, 5] = visible[1] = False
    mixed, d_query, *others = map(np.asarray, with_gradients(emulated_flash_attention, 0.1)(inputs, visible, None))
    assert all(np.isfinite(x).all() for x in (mixed, d_query, *others))
    for x in (mixed, d_query):
        assert not x.swapaxes(1, 2)[~visible.any(2)].any()


def in_a_step(attend, rate, mesh=None, check_vma=True):
    """Under `shard_map`, `scan` and `remat`. The keys and the mask are the same on each device, and the rest vary."""

    def on_device(inputs, visible, key):
        def loss(query, keys, value):
            @jax.checkpoint
            def layer(x, number):
                own = jax.random.fold_in(key, 2 * jax.lax.axis_index("data") + number)
                return attend(x, keys, value, visible, rate, own), None

            return jax.lax.psum(jnp.sin(jax.lax.scan(layer, query, jnp.arange(2))[0]).sum(), "data")

        return jax.grad(loss, (0, 1, 2))(*inputs)

    specs, mesh = (P("data"), P(), P("data")), mesh or Mesh(np.array(jax.devices()[:2]), ("data",))
    return jax.jit(
        jax.shard_map(on_device, mesh=mesh, in_specs=(specs, P(), P()), out_specs=specs, check_vma=check_vma)
    )


def step_case(width=16, dtype=jnp.float32):
    (query, keys, value), visible = case(41, 41, width, dtype)
    return (query, keys[:1], value), visible[:1], jax.random.key(1)


def test_fused_equals_plain_in_a_step():
    # Pallas's interpreter fails under the check of varying axes. The test of lowering has that check on.
    found = in_a_step(emulated_flash_attention, 0.2, check_vma=False)(*step_case())
    assert_close(found, in_a_step(plain_attention, 0.2, check_vma=False)(*step_case()))


@pytest.mark.parametrize(("dtype", "width", "rate"), [(jnp.bfloat16, 64, 0.1), (jnp.float32, 16, 0.0)])
def test_the_kernels_lower_for_a_gpu(dtype, width, rate):
    pytest.importorskip("jax.experimental.pallas.triton", reason="this JAX has no Triton, and no CUDA plugin either")
    target = "__gpu$xla.gpu.triton"
    unstable = [jax.export.DisabledSafetyCheck.custom_call(target)]
    h100 = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,), abstract_device=h100)
    with jax.sharding.use_abstract_mesh(mesh):
        step = in_a_step(flash_attention, rate, mesh)
        text = jax.export.export(step, platforms=["cuda"], disabled_checks=unstable)(
            *step_case(width, dtype)
        ).mlir_module()
    assert text.count(target) >= 2
    assert "stablehlo.dot_general" not in text


PICTURE = AttentionCase("bfloat16", 50, 50, 64, masked=False, rate=0.0)
TEXT = AttentionCase("bfloat16", 41, 41, 16, masked=True, rate=0.1)


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({}, cudnn_attention),
        ({"width": 72}, cudnn_attention),
        ({"rate": 0.1}, flash_attention),
        ({"masked": True}, flash_attention),
        ({"queries": 1}, flash_attention),
        ({"queries": 197, "keys": 197}, flash_attention),
        ({"dtype": "float32"}, flash_attention),
        ({"width": 72, "rate": 0.1}, plain_attention),
        ({"width": 136}, plain_attention),
    ],
)
def test_cudnn_is_preferred_where_it_can_serve(changes, kernel):
    assert fused_kernel(PICTURE._replace(**changes)) is kernel


def test_cudnn_lowers_for_a_gpu_on_a_group_of_packs(monkeypatch):
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")  # It asks the library and the device.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda least: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda capability: capability == "9.0")

    def loss(group):
        return jax.vmap(lambda x: cudnn_attention(x, 2 * x, 3 * x, None, 0, None))(group).astype("float32").sum()

    mesh = Mesh(np.array(jax.devices()[:1]), ("data",))
    step = jax.jit(jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=P("data"), out_specs=P("data")))
    traced = step.trace(jax.ShapeDtypeStruct((2, 4, 3, 50, 64), jnp.bfloat16))
    assert "__cudnn$fmhaSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_what_cudnn_is_given_means_the_same(monkeypatch):
    by_xla, calls = jax.nn.dot_product_attention, []
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, implementation: calls.append(implementation) or by_xla(*x)
    )
    assert self_check(cudnn_attention, PICTURE) is None
    assert calls == ["cudnn"]


@pytest.mark.parametrize(
    "case",
    [TEXT._replace(queries=149, keys=149, width=64), *(PICTURE._replace(queries=n, keys=n) for n in (196, 197))],
    ids=str,
)
def test_the_kernels_agree_with_xla_on_this_device(case):
    kernel = fused_kernel(case) if jax.default_backend() == "gpu" else emulated_flash_attention
    assert self_check(kernel, case) is None


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda q, k, v, seen, rate, key: (q, k, v, seen, rate, jax.random.fold_in(key, 1)), "is off by"),
        (lambda q, k, v, seen, rate, key: (q, jax.lax.stop_gradient(k), v, seen, rate, key), "key gradient is off"),
        (lambda q, k, v, seen, rate, key: (q, k, v * jnp.inf, seen, rate, key), "not finite"),
    ],
)
def test_the_self_check_finds_wrong_results(fault, reason):
    assert reason in self_check(lambda *arguments: plain_attention(*fault(*arguments)), TEXT)


def test_the_self_check_finds_kernels_that_cannot_run():
    if jax.devices()[0].platform != "cpu":
        pytest.skip("needs a device that is no GPU")
    assert "does not run" in self_check(cudnn_attention, PICTURE)
    assert "does not run" in self_check(flash_attention, TEXT)
