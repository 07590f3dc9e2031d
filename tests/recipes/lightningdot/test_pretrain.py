"""LightningDOT's pre-training: what the recordings do not cover."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from vlp_jax.data.packing import plan_packs
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.errors import UserError
from vlp_jax.main import main
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.lightningdot.objectives import ContrastiveMatching
from vlp_jax.regiontext.packs import lay_out
from vlp_jax.regiontext.settings import Tasks

ALL_TASKS = {"tasks": dict.fromkeys(Tasks.model_fields, 1), "model.text.layers": 2, "model.image.layers": 2}


def packed_and_alone(task):
    stream = PackStream(task, "test", 0)
    plan = stream.plan(Cursor())
    examples = task.sample(plan, np.random.default_rng(0))
    assert len(examples) > max(rows.count for rows in task.shape.streams.values())  # Some must share a row.
    alone = []
    for i, example in enumerate(examples):
        (placement,) = plan_packs({name: need[i : i + 1] for name, need in plan.drawn.items()}, task.shape)
        alone.append(lay_out([example], placement.starts, task.shape, task.view.class_probs))
    return lay_out(examples, plan.starts, task.shape, task.view.class_probs), alone


@pytest.fixture(scope="module")
def everything(tiny_recipe, random_weights):
    recipe, _ = tiny_recipe(ALL_TASKS)
    return (
        recipe,
        {source.objective: source.task for source in recipe.sources()},
        jax.device_put(random_weights(recipe.model)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("objective", [name for name in Tasks.model_fields if name != "itm"])
def test_a_pack_scores_as_its_examples_do_alone(everything, objective):
    recipe, tasks, weights = everything
    packed, alone = packed_and_alone(tasks[objective])
    loss = jax.jit(lambda pack: recipe.objectives[objective].loss(weights, pack, None).sums())
    expected = jax.tree.map(lambda *parts: sum(parts), *map(loss, alone))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), loss(packed), expected)


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["text", "regions"])
def test_packed_vectors_equal_those_of_each_example_alone(everything, stream):
    recipe, tasks, weights = everything
    packed, alone = packed_and_alone(tasks["itm"])
    vectors = jax.jit(lambda pack: recipe.model.apply(variables(weights), pack, stream, method="vectors"))
    found = np.asarray(vectors(packed))[packed["real"]]
    np.testing.assert_allclose(found, [vectors(pack)[0] for pack in alone], atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-5)  # The demo's scores are cosines.


def test_variants_read_one_stream_and_count_their_own_examples(everything):
    _, tasks, _ = everything
    assert {name: (tuple(task.shape.streams), len(task)) for name, task in tasks.items()} == {
        **dict.fromkeys(("itm", "mlm", "mrfr", "mrc", "mrckl"), (("text", "regions"), 60)),
        "mlm_blind": (("text",), 60),
        **dict.fromkeys(("mrfr_only_i", "mrc_only_i", "mrckl_only_i"), (("regions",), 30)),
    }


def test_without_fusion_the_other_tower_is_not_read(tiny_recipe):
    streams = {s.objective: tuple(s.task.shape.streams) for s in tiny_recipe({"model.cls_concat": "none"})[0].sources()}
    assert streams == {"itm": ("text", "regions"), "mlm": ("text",), "mrfr": ("regions",), "mrckl": ("regions",)}


def test_itm_divides_by_the_temperature_and_spares_captions_of_one_image(everything):
    recipe, tasks, weights = everything
    pack, _ = packed_and_alone(tasks["itm"])
    pack["image"][:] = pack["described"][:] = [0, 0, *range(2, len(pack["image"]))]
    text, images = (
        np.asarray(jax.jit(lambda s=s: recipe.model.apply(variables(weights), pack, s, method="vectors"))())[
            pack["real"]
        ]
        for s in ("text", "regions")
    )
    for as_negatives in (True, False):
        odds = np.exp(text @ images.T / 0.1)
        if not as_negatives:
            odds[0, 1] = odds[1, 0] = 0
        expected = -np.log(odds.diagonal() ** 2 / odds.sum(0) / odds.sum(1)).sum() / 2
        outcome = jax.jit(ContrastiveMatching(recipe.model, as_negatives).objective(False).loss)(weights, pack, None)
        assert float(outcome.terms["itm"].total) == pytest.approx(expected, rel=1e-4)


def test_retrieval_puts_each_vector_with_its_caption_and_image(tiny_recipe, make_dataset):
    recipe, _ = tiny_recipe({"data.more.vg.path": make_dataset(seed=1, train=9)})

    class Oracle:
        """Answers with the one-hot vector of each example's image."""

        def map(self, name, function, task):
            stream = PackStream(task, name, 0)
            return [(stream.plan(c), np.eye(30)[stream.load(c)["image"]]) for c in stream.first_epoch()]

        def outcome(self, name, loss, task, predictions):
            return {}

        def offer(self, table):
            pass

    scores = recipe.evaluator("train", True)(Oracle())
    assert scores["mean_recall"] == scores["vg/mean_recall"] == 100
    rows = [line.split() for line in recipe.table({"train": scores}).splitlines()[2:4]]
    assert [(row[0], row[-1]) for row in rows] == [
        ("train", f"{scores['chance_mean_recall']:.1f}"),
        ("vg/train", f"{scores['vg/chance_mean_recall']:.1f}"),
    ]


def test_long_captions_are_left_out_aloud(tiny_recipe, messages):
    task = tiny_recipe({"data.max_txt_len": 5, "data.long_captions": "drop"})[0].sources()[0].task
    too_long = (task.pairs.caption_lengths > 5).sum()
    assert 0 < too_long == 60 - len(task)
    assert f"{too_long} captions have over 5 word pieces" in messages.text


def test_data_sets_mix_in_one_shape_per_objective(tiny_recipe, make_dataset):
    more = {"vg": {"path": make_dataset(seed=1, train=2), "weight": 0.5, "tasks": {"itm": 2, "mrc": 6}}}
    sources = {source.name: source for source in tiny_recipe({"tasks": {"itm": 4}, "data.more": more})[0].sources()}
    assert {name: source.weight for name, source in sources.items()} == {"itm/main": 4, "itm/vg": 1, "mrc/vg": 3}
    assert sources["itm/main"].task.shape == sources["itm/vg"].task.shape
    assert PackStream(sources["itm/vg"].task, "", 0).load(Cursor())["real"].sum() == 4


def test_data_that_does_not_fit_is_named(tiny_recipe, make_dataset):
    with pytest.raises(UserError, match="has 9-wide features, but the model reads 20"):
        tiny_recipe({"data.more.other.path": make_dataset(width=9)})
    with pytest.raises(UserError, match=r"Set --config\.tasks\.mrckl=0"):
        tiny_recipe({"data.path": make_dataset(classes=0)})


def test_layers_of_each_tower(everything):
    recipe, _, _ = everything
    paths = ["image/trunk/regions/mask", "text/trunk/encoder/layer_1/ffn_in/bias", "text/projection/norm/scale"]
    assert [dataclasses.astuple(recipe.parameter_rule(path))[:3] for path in paths] == [
        (True, 0, 3),
        (False, 2, 3),
        (True, 3, 3),
    ]


@pytest.mark.slow
def test_the_demo_runs_with_sizes_in_examples_and_epochs(tmp_path, capsys):
    flags = ["--config.examples_per_step=100", "--config.epochs=0.1", "--config.final_splits="]
    assert main(["--config=configs/pretrain.py", f"--workdir={tmp_path}", *flags]) == 0
    assert "synthetic" in capsys.readouterr().out
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["steps"], config["packs_per_step"], config["examples_per_pack"]) == (6, 2, 50)
    recalls = {f"{way}_r{k}" for way in ("text_to_image", "image_to_text") for k in (1, 5, 10)}
    figures = {"itm/loss", "itm/acc", "mlm/loss", "mlm/acc", "mrfr/loss", "mrckl/loss", "mrckl/acc"}
    scores = json.loads((tmp_path / "eval.json").read_text())
    recalls |= {"mean_recall", "chance_mean_recall"}
    assert scores["val"].keys() == {*recalls, *(f"equal_text/{name}" for name in recalls), *figures}
