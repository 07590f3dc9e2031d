"""Gradient caching gives the gradient of one loss over the whole step."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlp_jax.data.packing import PackShape, Rows, plan_packs
from vlp_jax.data.streams import PackStream
from vlp_jax.nn.parameters import variables
from vlp_jax.regiontext.packs import lay_out
from vlp_jax.train.distributed.mesh import make_mesh, replicated, shard_packs
from vlp_jax.train.pack_runner import means
from vlp_jax.train.step import Stepper

PACKS, GROUP = 7, 2  # On four devices, seven packs are topped up with an empty one.


class Rig:
    def __init__(self, recipe, settings, weights):
        self.recipe, self.settings, self.weights = recipe, settings, weights
        self.task = recipe.sources()[0].task
        stream = PackStream(self.task, "", 0)
        self.plans = [stream.plan(cursor) for cursor in itertools.islice(stream.first_epoch(), PACKS)]
        self.packs = [self.task.load(plan, None) for plan in self.plans]
        self._programs = {}

    def compiled(self, packs, devices, objective=None):
        mesh, rules = make_mesh(devices), {path: self.recipe.parameter_rule(path) for path in self.weights}
        stepper = Stepper({"itm": objective or self.recipe.objectives["itm"]}, rules, self.settings, mesh)
        inputs = stepper.initial_state(jax.device_put(self.weights, replicated(mesh))), shard_packs(packs, mesh)
        return jax.jit(functools.partial(stepper.gradients, "itm")).lower(*inputs).compile(), inputs

    def repeating(self, count, devices):
        """Return the program for `count` of the packs, repeated if need be, which is compiled only once."""
        if (count, devices) not in self._programs:
            packs = list(itertools.islice(itertools.cycle(self.packs), count))
            self._programs[count, devices] = self.compiled(packs, devices)
        return self._programs[count, devices]


def loss_and_gradients(program):
    function, inputs = program
    grads, outcome = function(*inputs)
    return means(outcome)["loss"], grads


@pytest.fixture(scope="module")
def rig(tiny_recipe, random_weights):
    def make(dropout):
        recipe, settings = tiny_recipe({"model.dropout": dropout, "hard_negatives": GROUP - 1}, "retrieval")
        return Rig(recipe, settings, random_weights(recipe.model))

    return functools.cache(make)


def direct_loss(model, packs, params):
    """Written without the engine or the recipe's loss."""
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *packs)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(jax.random.key(0), 1), np.arange(len(packs)))

    def encode(key, pack):
        bound = model.bind(variables(params), rngs={"dropout": key})
        return bound.vectors(pack, "text"), bound.vectors(pack, "regions")

    text, images = (vectors[stacked["real"]] for vectors in jax.vmap(encode)(keys, stacked))
    image, described = (stacked[name][stacked["real"]] for name in ("image", "described"))
    own, total = np.arange(0, len(text), GROUP), 0
    for queries, items, shows in ((text, images, image), (images, text, described)):
        allowed = (image[own, None] != shows) | (own[:, None] == np.arange(len(text)))
        scores = queries[own] @ items.T / model.config.temperature
        total += jnp.mean(jax.nn.logsumexp(scores, 1, where=allowed) - scores[np.arange(len(own)), own]) / 2
    return total


def assert_same(found, expected):
    assert found[0] == pytest.approx(float(expected[0]), rel=1e-5)
    assert max(np.abs(grad).max() for grad in found[1].values()) > 0.1
    for path, grad in found[1].items():
        np.testing.assert_allclose(grad, expected[1][path], rtol=1e-4, atol=1e-5, err_msg=path)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "layouts"), [(PACKS, (1, 4)), (3, (4,))], ids=["two passes", "one pass"])
def test_it_equals_autodiff_through_the_same_packs_and_dropout(rig, count, layouts):
    run = rig(0.1)
    loss = functools.partial(direct_loss, run.recipe.model, run.packs[:count])
    expected = jax.jit(jax.value_and_grad(loss))(run.weights)
    for devices in layouts:
        assert_same(loss_and_gradients(run.repeating(count, devices)), expected)


@pytest.mark.slow
def test_without_dropout_it_equals_one_large_pack(rig):
    run = rig(0.0)
    shape = run.task.shape
    large = PackShape(
        PACKS * shape.examples, {n: Rows(2 * PACKS * r.count, r.length) for n, r in shape.streams.items()}
    )
    (placement,) = plan_packs({n: np.concatenate([plan.drawn[n] for plan in run.plans]) for n in shape.streams}, large)
    pack = lay_out([example for plan in run.plans for example in run.task.sample(plan, None)], placement.starts, large)
    uncached = dataclasses.replace(run.recipe.objectives["itm"], contrast=None)
    assert_same(loss_and_gradients(run.repeating(PACKS, 4)), loss_and_gradients(run.compiled([pack], 1, uncached)))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_packs_activations(rig):
    run = rig(0.1)
    few, many = (run.repeating(PACKS * times, 1)[0].memory_analysis().temp_size_in_bytes for times in (1, 4))
    assert many < 1.5 * few
