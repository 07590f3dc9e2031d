"""Utilisation, traces, the choice of attention and the compilation cache. Nothing here is timed."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from clu.metrics import Average

from tests.train.runs import arguments, entries, finish, launch
from vlp_jax.errors import UserError
from vlp_jax.main import main
from vlp_jax.nn import fused
from vlp_jax.nn.attention import plain_attention
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.profiling import FlopMeter, peak_flops, product_flops, profiled_steps
from vlp_jax.train.recipe import Objective, Outcome
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import choose_attention

RECIPE = "affection"  # the quickest to compile


@pytest.mark.parametrize(
    ("name", "dtype", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989),
        ("NVIDIA H100 PCIe", "float16", 756),
        ("NVIDIA A100-SXM4-40GB", "float32", 156),
        ("NVIDIA L40S", "bfloat16", 362),
        ("NVIDIA L40", "bfloat16", None),
        ("cpu", "float32", None),
    ],
)
def test_a_devices_peak_is_found_by_its_name(name, dtype, tflops):
    assert peak_flops(types.SimpleNamespace(device_kind=name), dtype) == (tflops and tflops * 1e12)


def test_products_are_counted_inside_loops_and_calls():
    def three_times(x_BMK, w_BKK):
        return jax.lax.scan(lambda x_BMK, _: (jax.jit(jnp.matmul)(x_BMK, w_BKK), None), x_BMK, length=3)

    assert product_flops(jax.make_jaxpr(three_times)(np.ones((2, 5, 7)), np.ones((2, 7, 7))).jaxpr) == 6 * 2 * 5 * 49


def test_utilisation_counts_real_tokens_and_no_backward_pass_of_frozen_layers():
    def loss(params, pack, training):
        return Outcome({"own": Average((pack["x"] @ params["frozen"] @ params["trained"]).sum(), 1)}, {})

    params, packs = {"frozen": jnp.ones((7, 11)), "trained": jnp.ones((11, 13))}, {"x": jnp.ones((4, 5, 7))}
    contents = types.SimpleNamespace(objective="own", tokens=12, slots=15)

    def seconds(peak_tflops):
        settings = Settings(recipe="", packs_per_step=3, peak_tflops=peak_tflops)
        meter = FlopMeter({"own": Objective(loss)}, ["trained"], settings, make_mesh(2))
        meter.count("own", params, packs)
        return meter.seconds_at_peak(contents)

    assert seconds(1e-9) == pytest.approx(12 * 2 * (7 * 11 + 2 * 11 * 13) / (2 * 1000))
    assert seconds(0) == 0


@pytest.mark.parametrize(
    ("first", "done", "steps", "expected"),
    [
        (None, 0, 99, []),
        (0, 0, 99, range(21, 26)),
        (0, 50, 60, range(56, 61)),
        (0, 0, 3, [1, 2, 3]),
        (9, 0, 10, [9, 10]),
    ],
)
def test_which_steps_are_traced(first, done, steps, expected):
    assert list(profiled_steps(first, done, steps)) == list(expected)


def test_a_step_that_is_past_lets_the_run_go_on_and_one_after_its_end_is_refused(messages):
    assert not profiled_steps(3, 4, 9) and not profiled_steps(0, 9, 9)
    assert messages.text.count("traces nothing") == 2
    with pytest.raises(UserError, match="one of 5 to 9"):
        profiled_steps(10, 4, 9)


def mesh_of(platform):
    return types.SimpleNamespace(devices=np.array([types.SimpleNamespace(platform=platform)]))


def test_a_kernel_that_fails_its_check_is_not_used(monkeypatch, messages):
    monkeypatch.setattr(fused, "flash_attention", lambda *x: plain_attention(*x) * (1.5 if x[4] else 1.001))
    attend = jax.jit(choose_attention(Settings(recipe="", attention="fused"), mesh_of("gpu")), static_argnums=4)
    for rate, factor in ((0.0, 1.001), (0.2, 1)):
        inputs = (*[jnp.ones((1, 1, 4, 16))] * 3, jnp.ones((1, 4, 4), bool), rate, jax.random.key(0))
        np.testing.assert_allclose(attend(*inputs), factor * plain_attention(*inputs), rtol=1e-5)
    assert messages.text.count("failed its check") == 1 and "dropout 0.2, so XLA's is used" in messages.text


@pytest.mark.parametrize(
    ("platform", "precision", "attention", "is_fused"),
    [
        ("gpu", "bfloat16", "auto", True),
        ("gpu", "float32", "auto", False),
        ("gpu", "bfloat16", "xla", False),
        ("gpu", "float32", "fused", True),
        ("cpu", "bfloat16", "fused", False),
    ],
)
def test_attention_is_fused_by_default_only_in_16_bits_on_a_gpu(platform, precision, attention, is_fused):
    attend = choose_attention(Settings(recipe="", attention=attention, precision=precision), mesh_of(platform))
    assert (attend is not plain_attention) == is_fused


@pytest.mark.slow
def test_a_second_start_compiles_nothing(tiny_config, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", raising=False)
    run = {"steps": 4, "log_every": 2, "peak_tflops": 1}

    def compiled(folder, *flags):
        out = finish(launch([*arguments(RECIPE, folder, tiny_config(run, RECIPE)), *flags], JAX_LOG_COMPILES="1"))
        return out.count("Finished XLA compilation") - out.count("compilation cache hit")

    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    assert compiled(tmp_path / "first") > 0
    assert compiled(tmp_path / "second", "--profile=2") == 0
    assert all(entry["train/utilisation"] > 0 for entry in entries(tmp_path / "second"))
    (trace,) = (tmp_path / "second" / "tensorboard").glob("plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    events = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert events.count("train") == 3


def test_only_training_is_profiled(capsys):
    with pytest.raises(SystemExit):
        main(["--config=pretrain", "--mode=eval", "--profile"])
    assert "--profile goes with --mode=train" in capsys.readouterr().err
