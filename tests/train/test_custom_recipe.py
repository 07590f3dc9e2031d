"""Training from code, extra losses, and recipes of a user's own."""

import functools
import itertools
import json
import re
import signal
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vlp_jax
from tests.train.runs import entries, signalled, without_timings
from vlp_jax import UserError, catalogue
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.main import main
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.train.distributed import mesh
from vlp_jax.train.recipe import Training

POINTS = np.random.default_rng(0).normal(size=(27, 3))
TARGETS = POINTS @ [1, -2, 0.5] + 4


class Linear(nn.Module):
    widths: tuple[int, ...] = (1,)

    @nn.compact
    def __call__(self, batch):
        hidden = batch["x"]
        for number, width in enumerate(self.widths):  # named as our blocks are, which FSDP treats apart
            hidden = nn.Dense(width, name=f"layer_{number}", kernel_init=nn.initializers.constant(0.1))(hidden)
        return hidden[:, 0]


class Line(vlp_jax.CustomRecipe):
    network = Linear

    def examples(self, path):
        rows = [{"x": x, "y": y} for x, y in zip(POINTS, TARGETS, strict=True)]
        return {"train": rows[:20], "val": rows[20:]}

    def loss(self, outputs, batch):
        return {"loss": ((outputs - batch["y"]) / batch["y"]) ** 2, "error": abs(outputs - batch["y"])}  # NaN on zeros


SETTINGS = {"recipe": Line, "steps": 6, "log_every": 1, "examples_per_pack": 8, "optimizer.learning_rate": 0.1}
WHOLE = {"packs_per_step": 3, "optimizer": {"clip_norm": 0, "learning_rate": 0.1}}  # a step is the training split


def fit(folder, overrides=None, **settings):
    return vlp_jax.fit(SETTINGS | settings, overrides, workdir=folder, verbose=False)


def test_the_scores_are_means_over_the_examples_of_the_loaded_model(tmp_path, capsys):
    scores = fit(tmp_path, {"keep.predictions": "all"})
    errors = abs(np.asarray(Line.load(tmp_path)({"x": POINTS[20:]})) - TARGETS[20:])
    assert scores["val"] == pytest.approx({"loss": np.mean((errors / TARGETS[20:]) ** 2), "error": errors.mean()})
    assert vlp_jax.evaluate(SETTINGS, workdir=tmp_path, verbose=False) == scores
    assert entries(tmp_path)[-1]["train/skipped_steps"] == 0
    (predictions,) = (tmp_path / "predictions").rglob("*.jsonl")
    assert len(predictions.read_text().splitlines()) == 7
    assert not capsys.readouterr().out and "Scores after step 6" in (tmp_path / "log.txt").read_text()


def test_ctrl_c_saves_and_reaches_the_program_and_the_run_resumes_exactly(tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    expected = fit(tmp_path / "whole")
    with signalled(3, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "cut")
    assert fit(tmp_path / "cut") == expected
    assert "Resuming" in (tmp_path / "cut/log.txt").read_text()


def test_a_config_file_may_hold_the_recipe(tmp_path):
    (tmp_path / "mine.py").write_text(f"{Path(__file__).read_text()}\ndef get_config():\n    return {{'recipe': Line}}")
    flags = [f"--config.{key}={value}" for key, value in SETTINGS.items() if key != "recipe"]
    assert main([f"--config={tmp_path / 'mine.py'}", f"--workdir={tmp_path / 'command'}", *flags]) == 0
    fit(tmp_path / "code")
    assert without_timings(tmp_path / "command") == without_timings(tmp_path / "code")


@pytest.mark.parametrize(("devices", "fsdp"), [(1, False), (4, True)])
def test_extra_losses_have_their_value_and_gradient(tmp_path, monkeypatch, devices, fsdp):
    monkeypatch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, devices))
    extra = {
        "size": {"function": lambda forward: forward.outputs["outputs"] ** 2 * forward.step, "weight": 3},
        "norm": {"function": lambda forward: (forward.params["layer_0/kernel"] ** 2).sum(), "weight": 0.5},
    }
    fit(tmp_path, WHOLE, steps=1, extra_losses=extra, fsdp=fsdp, model={"widths": [4, 1]})

    def parts(params):
        outputs = ((POINTS[:20] @ params[0] + params[1]) @ params[2] + params[3])[:, 0]
        return jnp.array([((outputs / TARGETS[:20] - 1) ** 2).mean(), (outputs**2).mean(), (params[0] ** 2).sum()])

    start, weights = [jnp.full((3, 4), 0.1), jnp.zeros(4), jnp.full((4, 1), 0.1), jnp.zeros(1)], jnp.array([1, 3, 0.5])
    gradient, (_, size, norm) = jax.grad(lambda params: parts(params) @ weights)(start), parts(start)
    expected = {
        "train/loss": parts(start) @ weights,
        "train/main/main/loss": parts(start) @ weights,
        "train/grad_norm": np.sqrt(sum((one**2).sum() for one in gradient)),
        "train/main/main/size": size,
        "train/main/main/weighted_size": 3 * size,
        "train/main/main/norm": norm,
    }
    for key, value in expected.items():
        assert entries(tmp_path)[0][key] == pytest.approx(float(value), rel=1e-5), key


def test_a_resumed_run_keeps_its_extra_losses(tmp_path):
    def size(forward):
        return forward.outputs["outputs"] ** 2

    fit(tmp_path, extra_losses={"size": {"function": functools.partial(size)}}, steps=1)
    with pytest.raises(UserError, match=r"extra_losses\.size\.function was size and is now unset"):
        fit(tmp_path)


def changed(**members):
    return type("Changed", (Line,), members)


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, batch):
        return nn.BatchNorm(use_running_average=True)(batch["x"])


def test_a_loss_without_weight_cannot_spoil_a_step(tmp_path):
    fit(tmp_path, **extra(lambda forward: jnp.linalg.norm(forward.params["layer_0/bias"]), weight=0), steps=1)
    assert [entries(tmp_path)[0][f"train/{key}"] for key in ("skipped_steps", "main/main/mine")] == [0, 0]


def test_a_quiet_run_warns_of_steps_that_were_not_finite(tmp_path, capsys):
    fit(tmp_path, **extra(lambda forward: jnp.linalg.norm(forward.params["layer_0/bias"])), steps=1)
    assert "none was finite" in capsys.readouterr().err


@pytest.mark.parametrize(("members", "pick"), [({"minimise": "error"}, min), ({"maximise": "error"}, max)])
def test_the_best_checkpoint_follows_the_recipes_direction(tmp_path, members, pick):
    scores = fit(tmp_path, recipe=changed(**members), eval_every=2, final_checkpoint="best")
    errors = [entry["val/error"] for entry in entries(tmp_path) if "val/error" in entry]
    assert len(set(errors)) == 3 and scores["val"]["error"] == pytest.approx(pick(errors))


def test_another_recipe_starts_from_the_weights_that_fit(tmp_path, capsys):
    fit(tmp_path / "first", {"model.widths": "4,1"})
    loss = lambda self, outputs, batch: {"loss": self.options["scale"] * outputs}  # noqa: E731
    second, frozen = changed(options={"scale": 1}, loss=loss), {"optimizer": {"freeze": "layer_0"}}
    settings = {"recipe": second, "init": tmp_path / "first", "model.widths": (4, 2), "options.scale": "0"}
    assert fit(tmp_path / "second", frozen, **settings) == {"val": {"loss": 0}}
    assert "layer_1/bias, layer_1/kernel, so those start afresh" in capsys.readouterr().err
    kernels = [Line.load(tmp_path / name).variables["params"]["layer_0"]["kernel"] for name in ("first", "second")]
    np.testing.assert_array_equal(*kernels)
    other = vlp_jax.evaluate(SETTINGS | {"init": tmp_path / "second"}, workdir=tmp_path / "first", verbose=False)
    assert other != vlp_jax.evaluate(SETTINGS, workdir=tmp_path / "first", verbose=False)
    with pytest.raises(UserError, match=r"YourRecipe\.load"):
        vlp_jax.load(tmp_path / "first")


def test_a_run_lists_its_examples_once(tmp_path):
    paths = []
    recipe = changed(examples=lambda self, path: paths.append(path) or Line.examples(self, path))
    for name in ("first", "second"):
        fit(tmp_path / name, {"data.path": name}, recipe=recipe, steps=1)
    assert paths == ["first", "second"]


def test_a_run_on_random_examples_resumes(tmp_path):
    class Noisy(list):
        def __getitem__(self, number):
            return {"x": np.random.default_rng().normal(size=3), "y": 4.0}

    recipe = changed(examples=lambda self, path: {"train": Noisy(range(9)), "val": Noisy(range(3))})
    for steps in (1, 2):
        fit(tmp_path, recipe=recipe, steps=steps)
    assert "Resuming" in (tmp_path / "log.txt").read_text()


def test_a_nested_override_keeps_the_rest_of_its_section():
    config = vlp_jax.get_config("retrieval:small", {"optimizer": {"weight_decay": 0.5}})
    assert (config.optimizer.weight_decay, config.optimizer.learning_rate) == (0.5, 1.5e-4)


def extra(function, name="mine", **settings):
    return {"extra_losses": {name: {"function": function, **settings}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (extra(lambda forward: forward.outputs["text"]), "reads outputs['text'], and that objective has only outputs"),
        (extra(lambda forward: jnp.ones((8, 2))), "returns the shape (8, 2)"),
        (extra(lambda forward: None), "returns a NoneType"),
        (extra(abs, "error"), "has the name of a figure that is logged already"),
        (extra(abs, objectives="mian"), "Did you mean main?"),
        (extra("module.function"), "config.extra_losses.mine.function='module.function' is not allowed"),
        ({"model.width": 3}, "config.model.width is not a field of Linear. Did you mean widths?"),
        ({"eval_split": "dev"}, "is not a split"),
        ({"options.scale": 2}, "config.options.scale is not in Line.options"),
        ({"recipe": changed(network=Linear())}, "not an instance"),
        ({"recipe": changed(network=Stateful)}, "Stateful keeps batch_stats"),
        ({"recipe": changed(examples=lambda self, path: {"train": {"x": POINTS}})}, "Make it a sequence"),
        ({"recipe": changed(examples=lambda self, path: {"train": [{"x": 2**31}]})}, "does not fit in 32 bits"),
        ({"recipe": vlp_jax.CustomRecipe}, "lacks the method examples"),
        ({"recipe": changed(loss=lambda self, outputs, batch: outputs)}, "must return a dict"),
        ({"recipe": changed(loss=lambda self, outputs, batch: {"loss": outputs.mean()})}, "leave the mean"),
        ({"recipe": changed(examples=lambda self, path: {"val": []})}, "gives no training examples"),
        ({"recipe": changed(examples=lambda self, path: {"train": [{"x": "text"}]})}, "is not a dict of numbers"),
        (
            {"recipe": changed(examples=lambda self, path: {"train": [{"x": [1]}, {"x": [0.5]}]})},
            "Example 1 of the split train of Changed.examples is x: float32[1], and example 0 is x: int32[1]",
        ),
    ],
)
def test_a_fault_is_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        fit(tmp_path, **settings)


FURTHER = {"uniter_pretrain": {"tasks.mrc": 1, "tasks.mrm_nce": 1, "neg_size": 2}}


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.recipes())
def test_every_objective_has_the_outputs_that_the_manual_lists(tiny_recipe, name):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    rows, configs = [], ""
    for line in itertools.takewhile(bool, manual.partition("| Config | Objective |")[2].splitlines()[2:]):
        cells = line.split("|")[1:-1]
        configs = cells[0].strip() or configs
        rows += [(cells[1], cells[3])] * (f"`{name}`" in configs)
    recipe, _ = tiny_recipe(FURTHER.get(name, {}), name)
    params, training = shapes_of(recipe.model), Training.of(0, 1, 0)
    for source in recipe.sources():
        objective, pack = recipe.objectives[source.objective], PackStream(source.task, "", 0).load(Cursor())
        if objective.proposal:
            proposed = jax.eval_shape(objective.proposal.propose, params, pack, training)
            pack["judged"] = objective.proposal.judge(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), proposed))
        outputs = dict(jax.eval_shape(objective.loss, params, pack, training).outputs)
        real = outputs.pop("real")
        (listed,) = (cell for objectives, cell in rows if f"`{source.objective}`" in objectives or "Each" in objectives)
        assert real.dtype == bool and len(outputs) >= 1
        for key, array in outputs.items():
            assert array.shape[:1] == real.shape
            assert f"`{key}`" in listed or f"`HEAD_{key.rpartition('_')[2]}`" in listed


def test_examples_without_a_validation_split_give_up_some_under_their_own_numbers(tmp_path):
    rows = [{"x": np.float32([number // 2]), "y": np.float32(1)} for number in range(40)]  # each of them twice
    recipe = changed(examples=lambda self, path: {"train": rows})
    fit(tmp_path, recipe=recipe, data={"held_out": 0.1}, keep={"predictions": "all"})
    lines = (tmp_path / "predictions" / "val.examples.jsonl").read_text().splitlines()
    first, second, third, fourth = sorted(json.loads(line)["example"] for line in lines)
    assert (first % 2, second, third % 2, fourth) == (0, first + 1, 0, third + 1) and fourth > 3
