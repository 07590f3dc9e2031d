import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from vlp_jax.errors import UserError
from vlp_jax.train.optimizers import LossScale, make_optimizer, make_schedule, trainable_rules
from vlp_jax.train.recipe import ParameterRule
from vlp_jax.train.settings import OptimizerSettings

START = np.array([1.0, -2.0, 0.5], np.float32)
GRADS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32) * np.float32([1, 1e-3, 1e-7])
TOP = ParameterRule(decayed=True, layer=2, top=2)


def descend(optimizer, grads, paths=("w",), **extra):
    params = dict.fromkeys(paths, jnp.asarray(START))
    state = optimizer.init(params)
    for grad in grads:
        updates, state = optimizer.update(dict.fromkeys(paths, jnp.asarray(grad)), state, params, **extra)
        params = optax.apply_updates(params, updates)
    return params


def ours(grads, rules=None, **settings):
    rules = rules or {"w": TOP}
    return descend(make_optimizer(OptimizerSettings(**{"clip_norm": 0} | settings), rules), grads, rules, rate=0.1)


def test_adamw_is_the_originals_and_not_optaxs():
    p, m, v = START.astype(float), 0, 0
    for k, g in enumerate(GRADS, 1):
        m, v = 0.9 * m + 0.1 * g, 0.98 * v + 0.02 * g * g
        p = (p - 0.1 * np.sqrt(1 - 0.98**k) / (1 - 0.9**k) * m / (np.sqrt(v) + 1e-6)) * (1 - 0.1 * 0.3)
    np.testing.assert_allclose(ours(GRADS, weight_decay=0.3)["w"], p, rtol=1e-5)
    assert not np.allclose(descend(optax.adamw(0.1, 0.9, 0.98, 1e-6, weight_decay=0.3), GRADS)["w"], p, rtol=1e-3)


@pytest.mark.parametrize("name", ["adam", "adamax"])
def test_adam_and_adamax_add_decay_to_the_clipped_gradient(name):
    rule = getattr(optax, name)(0.1, 0.9, 0.98, 1e-8)
    expected = descend(optax.chain(optax.clip_by_global_norm(0.5), optax.add_decayed_weights(0.01), rule), GRADS)
    np.testing.assert_allclose(ours(GRADS, name=name, clip_norm=0.5)["w"], expected["w"], rtol=1e-4)


@pytest.mark.parametrize("name", ["adamw", "adam", "adamax"])
def test_a_tensor_waits_for_its_first_gradient_and_then_keeps_moving(name):
    silent = np.zeros((3, 3), np.float32)
    np.testing.assert_array_equal(ours(silent, name=name)["w"], START)
    np.testing.assert_allclose(ours([*silent, *GRADS], name=name)["w"], ours(GRADS, name=name)["w"], rtol=1e-6)
    assert not np.allclose(ours([*GRADS, *silent], name=name)["w"], ours(GRADS, name=name)["w"])


def test_layer_decay_scales_each_layers_rate():
    rules = {str(layer): ParameterRule(False, layer, 2) for layer in range(3)}
    moved = {path: START - p for path, p in ours(GRADS[:1], rules, layer_decay=0.5).items()}
    assert [moved[path][0] / moved["2"][0] for path in rules] == pytest.approx([0.25, 0.5, 1], rel=1e-4)


def test_freezing():
    rules = {
        "text/a/w": ParameterRule(True, 0, 2),
        "text/b/w": ParameterRule(True, 1, 2),
        "image/a/w": TOP,
        "x": ParameterRule(True, 2, 2, False),
    }

    def trained(**settings):
        return list(trainable_rules(rules, OptimizerSettings(**settings)))

    assert trained(freeze_below=1) == ["text/b/w", "image/a/w"]
    assert trained(freeze="text") == ["image/a/w"]
    assert trained(freeze="*/a") == ["text/b/w"]
    with pytest.raises(UserError, match="'txt' matches no parameter"):
        trained(freeze="txt")
    with pytest.raises(UserError, match="nothing to train"):
        trained(freeze="text,image")


@pytest.mark.parametrize(
    ("decay", "warmup", "expected"),
    [
        ("linear", 4, {1: 0.25, 4: 1, 6: 0.75, 12: 1e-8}),
        ("cosine", 4, {2: 0.5, 4: 1, 6: 0.853553, 8: 0.5, 12: 1e-8}),
        ("invsqrt", 4, {2: 0.5, 4: 1, 9: 2 / 3}),
        ("constant", 4, {3: 0.75, 4: 1, 12: 1}),
        ("linear", 0, {3: 0.75}),
        ("invsqrt", 0, {1: 1, 4: 0.5}),
        ("cosine", 24, {12: 0.5}),
    ],
)
def test_schedules(decay, warmup, expected):
    schedule = make_schedule(OptimizerSettings(learning_rate=1, warmup_steps=warmup, decay=decay), steps=12)
    assert {step: float(schedule(jnp.int32(step))) for step in expected} == pytest.approx(expected, rel=1e-5)


def test_the_last_linear_rate_is_the_floor_whatever_the_rounding():
    for steps in (604, 1001, 300_000):
        schedule = make_schedule(OptimizerSettings(learning_rate=1e-3, warmup_steps=50), steps)
        assert float(jax.jit(schedule)(steps)) == pytest.approx(1e-8, rel=1e-5)


def test_a_loss_scale_doubles_after_a_quiet_interval_and_halves_on_overflow():
    scale, values = LossScale(jnp.float32(4), jnp.int32(0)), []
    for finite in [True, True, True, False, True, True, False, False, False, False]:
        scale = scale.after(jnp.array(finite), growth_interval=2)
        values.append(float(scale.value))
    assert values == [4, 8, 8, 4, 4, 8, 4, 2, 1, 1]
