"""Recorded runs of Oscar's scripts for pre-training, VQA and GQA, and the checks that their tests share."""

import functools
from pathlib import Path

import jax
import numpy as np

from tests.parity.recorded import Recording, base_settings, close, start_recipe
from vlp_jax import catalogue
from vlp_jax.data.packing import plan_packs
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.oscar.weights import key_table
from vlp_jax.train.distributed.mesh import shard_packs
from vlp_jax.train.pack_runner import means
from vlp_jax.weights.tables import export_tensors, untied

GOLDEN = Path(__file__).parents[1] / "golden" / "oscar"  # for the cases that VLP_GOLDEN lacks


class Run(Recording):
    """A recorded run of one of the original's scripts, from the checkpoint and on the data in its folder."""

    def __init__(self, golden, name, recipe):
        folder = golden / "oscar" / name
        super().__init__(folder if folder.is_dir() else GOLDEN / name)
        (self.checkpoint,) = (path.parent for path in self.folder.glob("*/pytorch_model.bin"))
        self.name = recipe

    def recipe(self, overrides=()):
        """Return a new run's recipe in the published preset, with the recorded lengths and schedule."""
        schedule = dict(self.meta["trajectory"])
        given = {"steps": schedule.pop("steps")} | {f"optimizer.{key}": value for key, value in schedule.items()}
        given |= {"init": str(self.checkpoint), "data.path": str(self.folder / "data"), "data.held_out": 0}
        given |= {"model.dropout": 0, "model.attention_dropout": 0, "model.max_seq_length": None, "data.max_bb": None}
        given |= {"packs_per_step": 1, "optimizer.pack_mean_divisor": 1, "examples_per_pack": 16}
        settings = base_settings(self.name, given | dict(overrides))
        start = catalogue.recipes()[self.name].starting_model(settings)
        recipe = catalogue.recipes()[self.name](settings, start.card)
        recipe.weights = start.weights
        return recipe

    def check_inputs(self, batch, pack):
        """Compare the examples of a pack with the rows of a recorded batch."""
        stream, text = pack["joint"], batch["input_ids"].shape[1]
        assert pack["real"].sum() == len(batch["input_ids"])
        for row, real in enumerate(batch["attention_mask"].astype(bool)):
            slots = np.flatnonzero(stream["segments"].ravel() == row + 1)
            words, regions = slots[~stream["is_region"][slots]], slots[stream["is_region"][slots]]
            np.testing.assert_array_equal(stream["ids"][words], batch["input_ids"][row, real[:text]])
            np.testing.assert_array_equal(stream["parts"][words], batch["token_type_ids"][row, real[:text]])
            np.testing.assert_array_equal(stream["positions"][words], np.flatnonzero(real[:text]))
            ours = np.concatenate([stream["features"][regions], stream["geometry"][regions, :6]], axis=1)
            np.testing.assert_array_equal(ours, batch["img_feats"][row, real[text:]])

    def check_gradients(self, key, recipe, pack):
        stepper, state, mesh = start_recipe(recipe)
        (objective,) = recipe.objectives
        grads, outcome = jax.jit(functools.partial(stepper.gradients, objective))(state, shard_packs([pack], mesh))
        close(means(outcome)["loss"], self.case[f"{key}/loss"])
        self._check_tensors(recipe, grads, f"{key}/grad")
        return means(outcome)

    def check_trajectory(self, recipe, packs, devices):
        (stepper, state, mesh), (objective,) = start_recipe(recipe, devices), recipe.objectives
        expected = self.under("traj/")
        assert len(packs) == len(expected["loss"])
        for update, pack in enumerate(packs):
            state, report = stepper.steps[objective](state, shard_packs([pack], mesh))
            close(means(report.outcome)["loss"], expected["loss"][update])
            close(report.grad_norm, expected["grad_norm"][update])
            close(report.rate, expected["lr"][update], atol=2e-8)  # We have 1e-8 in place of zero.
        self._check_tensors(recipe, jax.device_get(state.params), "traj/final")

    def _check_tensors(self, recipe, weights, key):
        tensors = export_tensors(weights, untied(key_table(recipe.model.config)))
        assert tensors.keys() == set(self.meta["param_names"])
        for name, norm in zip(self.meta["param_names"], self.case[f"{key}_norms"], strict=True):
            if not name.endswith("attention.self.key.bias"):  # Its true gradient is 0, so Adam follows rounding noise.
                close(np.linalg.norm(tensors[name]), norm, err_msg=name)
        for name, tensor in self.under(f"{key}/").items():
            close(tensors[name], tensor, err_msg=name)


def load_one_pack(task, drawn):
    """Return the pack of these examples, in their order."""
    (placement,) = plan_packs(drawn, task.shape)
    assert placement.members.tolist() == sorted(placement.members)
    return task.load(PackPlan(drawn, placement.starts), np.random.default_rng(0))
