"""FSDP and rematerialisation change where things lie and what is kept, and no result."""

import re

import pytest

from tests.train.test_step import Rig, assert_same
from vlp_jax import catalogue
from vlp_jax.nn import products
from vlp_jax.nn.block import is_in_block
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.train import check_mode
from vlp_jax.train.distributed.mesh import shard_packs

RECIPE = "oscar_retrieval"


@pytest.fixture(scope="module")
def rig(tiny_recipe, random_weights):
    def make(devices, **overrides):
        recipe, settings = tiny_recipe({"optimizer.eps": 1e-3} | overrides, RECIPE)
        return Rig(recipe, settings, random_weights(recipe.model), devices)

    return make


def test_sliced_and_rematerialised_steps_equal_plain_ones(rig, monkeypatch):
    results, sizes = [], []
    for run, least in ((rig(1), products.LEAST_SIZE), (rig(4, fsdp=True, remat=True), 1)):
        monkeypatch.setattr(products, "LEAST_SIZE", least)  # The second takes the products of a large model.
        (objective,), state = run.recipe.objectives, run.state()
        for _ in range(2):
            state, report = run.step(objective, state, run.packs(objective, 5))
        results.append((state, report))
        sizes.append(check_mode.held_bytes(state))
    assert_same(*results, rtol=1e-4, atol=1e-5)
    assert sizes[1] < 0.35 * sizes[0]


@pytest.mark.parametrize("name", catalogue.recipes())
def test_only_blocks_are_named_as_blocks(tiny_recipe, name):
    """Any other module would be handed slices that it does not gather."""
    paths = shapes_of(tiny_recipe((), name)[0].model)
    blocks = {re.match(r".*layer_\d+/", path)[0] for path in paths if is_in_block(path)}
    assert blocks and blocks == {path.removesuffix("ffn_in/kernel") for path in paths if path.endswith("ffn_in/kernel")}


def test_rematerialising_needs_less_room(rig):
    def room(remat):
        run = rig(1, remat=remat, examples_per_pack=30, **{"model.layers": 4})
        (objective,) = run.recipe.objectives
        packs = shard_packs(run.packs(objective, 1), run.mesh)
        return check_mode.working_bytes(run.stepper.gradient_programs[objective].lower(run.state(), packs).compile())

    assert room(True) < 0.7 * room(False)
