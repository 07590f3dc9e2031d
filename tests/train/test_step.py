"""Equalities of the compiled step, on the real recipe."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.cases import in_turn
from vlp_jax import catalogue
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.train import memory
from vlp_jax.train.distributed.mesh import make_mesh, shard_packs
from vlp_jax.train.gradients import StepGradient
from vlp_jax.train.pack_runner import means
from vlp_jax.train.recipe import Training
from vlp_jax.train.step import Stepper


class Rig:
    def __init__(self, recipe, settings, weights, devices):
        self.recipe, self.weights, self.mesh = recipe, weights, make_mesh(devices)
        self.stepper = Stepper(
            recipe.objectives, {path: recipe.parameter_rule(path) for path in weights}, settings, self.mesh
        )

    def state(self):
        return self.stepper.initial_state(jax.device_put(self.weights, self.stepper.layout.shardings(self.weights)))

    def packs(self, objective, count):
        stream = PackStream(next(s.task for s in self.recipe.sources() if s.objective == objective), objective, 0)
        return [stream.load(cursor) for cursor in itertools.islice(stream.first_epoch(), count)]

    def step(self, objective, state, packs):
        return self.stepper.steps[objective](state, shard_packs(packs, self.mesh))


@pytest.fixture(scope="module")
def rig(tiny_recipe, random_weights):
    """Makes the rig of a layout once, so that tests share its compiled steps."""

    @functools.cache
    def make(devices, **overrides):
        # A large eps, so that Adam does not magnify rounding noise.
        overrides = {"optimizer.eps": 1e-3} | {key.replace("__", "."): value for key, value in overrides.items()}
        recipe, settings = tiny_recipe(overrides)
        return Rig(recipe, settings, random_weights(recipe.model), devices)

    return make


def assert_same(first, second, **tolerances):
    check = functools.partial(np.testing.assert_allclose, **tolerances) if tolerances else np.testing.assert_array_equal
    jax.tree.map(check, jax.device_get(first), jax.device_get(second))


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["itm", "mlm"])
def test_four_packs_give_the_same_steps_on_one_three_and_four_devices(rig, objective):
    results = []
    for devices in (1, 3, 4):
        run = rig(devices)
        state, packs, reports = run.state(), run.packs(objective, 8), []
        for group in (packs[:4], packs[4:], packs[:4]):
            state, report = run.step(objective, state, group)
            reports.append(report)
        results.append((state, reports))
    assert run.recipe.model.dropout > 0
    assert_same(results[0], results[1], rtol=1e-4, atol=1e-5)
    assert_same(results[0], results[2], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(catalogue.recipes(), always=["pretrain", "retrieval"]))
def test_packs_in_groups_give_the_step_of_packs_one_by_one(tiny_recipe, random_weights, name):
    recipe, settings = tiny_recipe({"optimizer.eps": 1e-3}, name)
    weights, objective, results = random_weights(recipe.model), recipe.sources()[-1].objective, []
    for size in (1, 2, 4):
        run = Rig(recipe, settings.model_copy(update={"packs_at_once": size}), weights, 1)
        results.append(run.step(objective, run.state(), run.packs(objective, 4)))
    assert_same(results[0], results[1], rtol=1e-4, atol=1e-5)
    assert_same(results[0], results[2], rtol=1e-4, atol=1e-5)


def test_a_group_has_the_most_packs_that_fit_and_that_divide_the_step():
    weights, numbers, packs = jnp.ones((5, 10)), jnp.arange(6), jnp.ones((6, 10, 5))

    def size(**limits):
        gradient = StepGradient(None, (), 0, None, **limits)
        return gradient._group_size(lambda weights, number, pack: pack @ weights, weights, numbers, packs)

    assert [size(room=100 * packs) for packs in (-1, 0, 1, 2, 3, 5, 6, 100)] == [1, 1, 1, 2, 3, 3, 6, 6]
    assert [size(room=300, packs_at_once=most) for most in (1, 4, 9)] == [1, 3, 6]


def test_float32_has_half_the_room_and_remat_has_none(tiny_recipe, random_weights, monkeypatch):
    monkeypatch.setattr(memory, "accelerator_bytes", lambda mesh: 10**9)

    def room(**overrides):
        recipe, settings = tiny_recipe(overrides)
        weights = random_weights(recipe.model)
        return Rig(recipe, settings, weights, 1).stepper._room_beside(weights)

    assert 10**9 / 17 < room(precision="float32") == room(precision="bfloat16") // 2 < 10**9 / 16
    assert room(remat=True) == 0


def test_the_gradient_is_that_of_one_mean_over_all_packs(rig):
    run = rig(2)
    packs, loss = run.packs("mrfr", 3), run.recipe.objectives["mrfr"].loss
    assert len({pack["scored"]["real"].sum() for pack in packs}) > 1

    def whole(params):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(jax.random.key(0), 1), np.arange(3))
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *packs)
        term = jax.vmap(lambda key, pack: loss(params, pack, Training(1, key)).terms["mrfr"])(keys, stacked)
        return term.total.sum() / term.count.sum()

    expected = jax.jit(jax.grad(whole))(run.weights)
    grads, _ = jax.jit(functools.partial(run.stepper.gradients, "mrfr"))(run.state(), shard_packs(packs, run.mesh))
    assert_same(grads, {path: expected[path] for path in run.stepper.trainable}, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_dropout_differs_by_pack_and_by_step(rig):
    run = rig(1)
    (pack,) = run.packs("itm", 1)
    empty = jax.tree.map(np.zeros_like, pack)

    def loss(place, step):
        state = run.state()
        packs = [pack if number == place else empty for number in range(4)]
        return means(run.step("itm", state._replace(step=state.step + step), packs)[1].outcome)["loss"]

    assert loss(0, 0) == loss(0, 0)
    assert len({loss(0, 0), loss(1, 0), loss(0, 1)}) == 3


def test_devices_are_summed_once_a_step_and_not_once_a_pack(rig):
    run = rig(2)
    jaxpr = jax.make_jaxpr(functools.partial(run.stepper.gradients, "itm"))(
        run.state(), shard_packs(run.packs("itm", 4), run.mesh)
    )
    body = next(eqn for eqn in jaxpr.eqns if eqn.primitive.name == "shard_map").params["jaxpr"]
    scans = [str(eqn.params["jaxpr"]) for eqn in body.eqns if eqn.primitive.name == "scan"]
    assert scans and "psum" in str(body)
    assert not any("psum" in scan for scan in scans)


@pytest.mark.slow
def test_a_float16_overflow_skips_the_step_and_halves_that_objectives_scale(rig):
    run = rig(1, precision="float16", stability__loss_scale=2.0**24)
    packs, before = run.packs("itm", 1), jax.device_get(run.state())
    state, report = run.step("itm", run.state(), packs)

    assert_same((state.params, state.moments), (before.params, before.moments))
    assert (int(state.step), int(report.skipped), int(report.skipped_in_a_row)) == (1, 1, 1)
    assert {name: float(scale.value) for name, scale in state.loss_scales.items()} == {
        "itm": 2.0**23,
        **dict.fromkeys(("mlm", "mrfr", "mrckl"), 2.0**24),
    }
    while report.skipped_in_a_row and state.step < 24:
        state, report = run.step("itm", state, packs)
    assert report.loss_scale == 2.0**24 / 2 ** int(report.skipped) > 1
    assert not np.array_equal(
        state.params["text/projection/output/kernel"], before.params["text/projection/output/kernel"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32_and_empty_packs_add_nothing(rig, precision):
    def report_of(run, spare):
        packs = run.packs("mrckl", 1)
        state, report = run.step("mrckl", run.state(), packs + spare * [jax.tree.map(np.zeros_like, packs[0])])
        assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {np.dtype("float32")}
        return means(report.outcome)["loss"], float(report.grad_norm)

    half = report_of(rig(1, precision=precision, stability__loss_scale=256), 1)
    assert half == pytest.approx(report_of(rig(1), 0), rel=0.03)
    assert half != report_of(rig(1), 0)


@pytest.mark.slow
def test_a_nan_skips_its_own_step_only(rig):
    run = rig(1)
    good, bad = run.packs("mrckl", 2)
    bad["regions"]["features"][bad["regions"]["is_region"]] = np.nan
    state, report = run.step("mrckl", run.state(), [good, bad])
    assert_same(state.params, run.weights)
    state, report = run.step("mrckl", state, [good, good])
    assert (int(report.skipped), int(report.skipped_in_a_row)) == (1, 0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", in_turn(catalogue.recipes(), always=["oscar_caption"]))
def test_packs_with_nothing_to_score_give_no_loss_and_no_gradient(tiny_recipe, random_weights, name, precision):
    recipe, settings = tiny_recipe({"precision": precision, "stability.loss_scale": 1}, name)
    run = Rig(recipe, settings, random_weights(recipe.model), 1)
    state = run.state()
    for source in recipe.sources():
        gradients = jax.jit(functools.partial(run.stepper.gradients, source.objective))  # No optimiser to compile.
        stream = PackStream(source.task, source.name, 0)
        packs = [stream.empty]
        if not source.mined and "scored" in (pack := stream.load(Cursor())):
            flags = ("scored", "real") if name == "oscar_pretrain" else ("scored",)  # It also scores each example.
            packs.append(pack | {key: stream.empty[key] for key in flags})
        for pack in packs:
            inputs = shard_packs([pack], run.mesh)
            if proposer := run.stepper.proposers.get(source.objective):
                inputs["judged"] = proposer(state.params, state.step, inputs)
            grads, outcome = jax.device_get(gradients(state, inputs))
            assert all(term.total == 0 for term in outcome.terms.values()), source.name
            assert not [path for path, grad in grads.items() if grad.any()], source.name  # NaN counts as nonzero.


def test_frozen_parameters_have_no_state_and_do_not_move(rig):
    run = rig(1, optimizer__freeze="text", optimizer__freeze_below=1)
    state, _ = run.step("itm", run.state(), run.packs("itm", 1))
    moved = {path for path, weight in run.weights.items() if not np.array_equal(state.params[path], weight)}
    assert {"/".join(path.split("/")[:3]) for path in moved} == {
        "image/trunk/encoder",
        *(f"image/projection/{name}" for name in ("expand", "norm", "output")),
    }
    assert not any(
        path.startswith(("text/", "image/trunk/embeddings", "image/trunk/regions")) for path in state.moments.first
    )
