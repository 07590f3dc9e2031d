"""LightningDOT fine-tuning, distillation and re-ranking."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import vlp_jax
from tests.train.predicted import assert_predictions_give_the_scores
from vlp_jax import catalogue
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.errors import UserError
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.retrieval import matrix_recall
from vlp_jax.nn.parameters import variables
from vlp_jax.regiontext.mining import mine_negatives
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.checkpoint.storage import read_mined, saved_steps
from vlp_jax.train.recipe import Training

TRAINING = Training(1, jax.random.key(0))
RUN = {"hard_negatives": 2, "packs_per_step": 3, "steps": 11, "checkpoint_every": 1, "keep.last": 11, "log_every": 1}


@pytest.fixture(scope="module")
def teacher(tiny_model):
    return tiny_model("uniter_pretrain", {"tasks.mrfr": 1})


@pytest.fixture(scope="module")
def tuned(tiny_model, tiny_run, teacher, tiny_recipe, tmp_path_factory):
    """A run with everything switched on: its folder, its settings, and the weights that it began with."""
    folder, start = tmp_path_factory.mktemp("tuned"), tiny_model("pretrain")
    names = tiny_recipe()[0].sources()[0].task.pairs.image_names()
    generated = {name: {"caption_multiple": ["a dog", "the red ball"][: 1 + i % 2]} for i, name in enumerate(names)}
    (folder / "generated.json").write_text(json.dumps(generated), encoding="utf-8-sig")
    settings = RUN | {"init": start, "teacher.model": teacher, "teacher.images": 2, "optimizer.freeze": "text"}
    settings |= {"data.generated": {"path": str(folder / "generated.json"), "weight": 0.3}, "final_splits": ""}
    assert tiny_run("retrieval", folder / "run", settings) == 0
    return folder / "run", settings, load_model(start, catalogue.families()).weights


def losses(folder):
    entries = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in entry.items() if "second" not in key} for entry in entries]


@pytest.mark.slow
def test_it_mines_every_epoch_and_trains_only_the_free_tower(tuned):
    folder, _, start = tuned
    mined = [read_mined(folder, step)["itm/main"] for step in saved_steps(folder)]
    assert sorted({one.epoch for one in mined}) == [0, 1, 2]
    assert not np.array_equal(mined[0].table, mined[-1].table)
    final = load_model(str(folder), catalogue.families()).weights
    assert {path.split("/")[0] for path in start if not np.array_equal(start[path], final[path])} == {"image"}
    assert final.keys() == start.keys()  # The teacher is not saved.
    assert [entry["train/itm/main/distillation"] > 0 for entry in losses(folder)] == [True] * RUN["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("at_the_end_of_an_epoch", [False, True])
def test_resuming_is_exact(tuned, tiny_run, tmp_path, at_the_end_of_an_epoch):
    folder, settings, _ = tuned
    second_epoch = [step for step in saved_steps(folder) if read_mined(folder, step)["itm/main"].epoch == 1]
    copy = shutil.copytree(folder, tmp_path / "copy")
    for step in range(1 + second_epoch[-1 if at_the_end_of_an_epoch else 0], 12):
        shutil.rmtree(copy / "checkpoints" / str(step))
    assert tiny_run("retrieval", copy, settings | {"data.workers": int(at_the_end_of_an_epoch)}) == 0
    assert losses(copy) == losses(folder)
    jax.tree.map(
        np.testing.assert_array_equal, *(load_model(str(run), catalogue.families()).weights for run in (copy, folder))
    )


@pytest.mark.slow
def test_another_teacher_is_not_resumed_with(tuned, tiny_run, tiny_model, tmp_path, capsys):
    other = tiny_model("uniter_retrieval", {"model.ffn_width": 8})
    copy = shutil.copytree(tuned[0], tmp_path / "copy")
    assert tiny_run("retrieval", copy, tuned[1] | {"teacher.model": other}) == 2
    assert "the other model that training reads have changed" in capsys.readouterr().err


@pytest.mark.slow
def test_re_ranking_everything_gives_the_cross_encoders_own_recall(tuned, tiny_run, tiny_recipe, teacher, tmp_path):
    settings = {"init": tuned[0], "rerank.model": teacher, "rerank.depths": "1,14", "keep.predictions": "all"}
    assert tiny_run("retrieval", tmp_path, settings | {"rerank.weight": 1}, "eval") == 0
    scores, recipe = json.loads((tmp_path / "eval.json").read_text())["val"], tiny_recipe()[0]
    pairs, cross = recipe.main.pairs("val", recipe.tokenizer, 100), vlp_jax.load(teacher)
    matrix = np.array([cross.score([text], list(map(pairs.regions, range(7)))) for _, text in pairs.captions()])
    expected = matrix_recall(matrix, pairs.relevance(recipe.tokenizer, 510), np.arange(14), np.arange(7))
    assert {key: scores[f"rerank14/{key}"] for key in expected} == pytest.approx(expected)
    assert {key: scores[f"rerank1/{key}"] for key in expected} == {key: scores[key] for key in expected}
    assert "rerank14_image_to_text" in assert_predictions_give_the_scores(tmp_path)


@pytest.mark.parametrize(("images", "each", "count"), [(200, 5, 3), (2, 1, 4), (3, 70, 2), (60, 2, 30)])
def test_mined_negatives_are_hard_and_never_of_the_positives_image(images, each, count):
    rng, image_of = np.random.default_rng(0), np.arange(images).repeat(each)
    pictures = rng.normal(size=(images, 16)).astype(np.float32)
    text = pictures[image_of] + 0.1 * rng.normal(size=(len(image_of), 16)).astype(np.float32)
    table = mine_negatives(text, pictures, np.arange(len(text)), Relevance(image_of, images), count, rng)
    captions, others = table.transpose(1, 0, 2)
    assert (image_of[captions] != image_of[:, None]).all() and (others != image_of[:, None]).all()
    if images == 200:
        for drawn, scores in ((others, text @ pictures.T), (captions, pictures[image_of] @ text.T)):
            ranks = np.take_along_axis((-scores).argsort(1).argsort(1), drawn, 1)
            assert 45 < ranks.max() < 50 and all(len(set(row)) == count for row in drawn.tolist())


def test_packs_hold_the_mined_negatives(tiny_recipe):
    task = tiny_recipe({"hard_negatives": 2, "data.max_txt_len": 8}, "retrieval")[0].sources()[0].task
    table = np.random.default_rng(0).integers(20, size=(len(task), 2, 2))
    stream = PackStream(task.with_mined(table), "", 0)
    numbers, pack = stream.plan(Cursor()).drawn["example"], stream.load(Cursor())
    image, described = (pack[key][pack["real"]].reshape(-1, 3) for key in ("image", "described"))
    np.testing.assert_array_equal(image[:, 0], described[:, 0])
    np.testing.assert_array_equal(image[:, 1:], table[numbers, 1])
    np.testing.assert_array_equal(described[:, 1:], task.pairs.caption_images[task.items[table[numbers, 0]]])


@pytest.mark.slow
def test_the_teacher_ranks_the_packs_captions_for_its_first_images(tiny_recipe, random_weights, teacher):
    settings = {"teacher": {"model": teacher, "images": 3, "temperature": 2, "weight": 0.7}, "model.dropout": 0}
    terms = {}
    for mean in ("element", "row"):
        recipe, _ = tiny_recipe(settings | {"teacher.mean": mean}, "retrieval")
        weights, stream = random_weights(recipe.model), PackStream(recipe.sources()[0].task, "", 0)
        pack, drawn = stream.load(Cursor()), stream.plan(Cursor()).drawn
        outcome = jax.jit(recipe.objectives["itm"].loss)(weights | recipe.fixed_weights(), pack, TRAINING)
        terms[mean] = float(outcome.terms["distillation"].compute())

    pairs, cross = stream.task.pairs, vlp_jax.load(teacher)
    captions = np.array([text for _, text in pairs.captions()])[drawn["item"][:, 0]].tolist()
    taught = log_softmax([cross.score(captions, [pairs.regions(i)]) / 2 for i in drawn["image"][:3, 0]], 1)
    vectors = jax.jit(lambda w: [recipe.model.bind(variables(w)).vectors(pack, s) for s in ("text", "regions")])(
        weights
    )
    text, images = (np.asarray(of_tower)[pack["real"]][::2] for of_tower in vectors)
    row = 0.7 * 4 * (np.exp(taught) * (taught - log_softmax(images[:3] @ text.T / 0.1 / 2, 1))).sum() / 3
    assert terms == pytest.approx({"row": row, "element": row / len(captions)}, rel=1e-4)


@pytest.mark.slow
def test_in_pre_training_the_per_row_mean_is_the_vocabulary_times_the_element_mean(
    tiny_recipe, random_weights, teacher
):
    terms = {}
    for mean in ("element", "row"):
        settings = {"teacher": {"model": teacher, "mean": mean}, "tasks": {"mlm": 1}, "model.cls_concat": "none"}
        recipe, _ = tiny_recipe(settings)
        pack = PackStream(recipe.sources()[0].task, "", 0).load(Cursor())
        assert "regions" not in pack and pack["joint"]["is_region"].any()  # The teacher alone sees the image.
        params = random_weights(recipe.model) | recipe.fixed_weights()
        terms[mean] = float(jax.jit(recipe.objectives["mlm"].loss)(params, pack, TRAINING).terms["distillation"].total)
    assert terms["row"] == pytest.approx(terms["element"] * len(recipe.tokenizer), rel=1e-5) and terms["row"] > 0


def test_a_teacher_that_does_not_fit_is_named(tiny_recipe, tiny_model, make_dataset, golden, teacher):
    five_classes = {"data.path": make_dataset(classes=5), "tokenizer": teacher}
    faults = {
        "has no mlm_head": tiny_model("uniter_pretrain", without="mlm_head"),
        "did not train its mlm_head": tiny_model("uniter_retrieval"),
        "did not train its mrfr_head": tiny_model("uniter_pretrain", {"tasks.mrfr": 0}),
        "reads 9-wide features": tiny_model(
            "uniter_pretrain", {"data.path": make_dataset(width=9), "tokenizer": teacher}
        ),
        "predicts 5 classes, and the student 11": tiny_model("uniter_pretrain", five_classes),
        "has another vocabulary": tiny_model("uniter_pretrain", {"tokenizer": str(golden / "uniter/data/vocab.txt")}),
        "is of the kind oscar, and a .*lightningdot.* model is needed": tiny_model("oscar_caption"),
    }
    for message, model in faults.items():
        with pytest.raises(UserError, match=message):
            recipe, _ = tiny_recipe({"teacher.model": model, "tasks.mrfr": int("mrfr" in message)})
            recipe.check_inputs(["train", "val"], training=True)
            recipe.sources()


def test_generated_captions_are_read_only_if_they_count_and_must_be_complete(tiny_recipe, tmp_path):
    (tmp_path / "few.json").write_text('{"train0": {"caption_multiple": ["a dog"]}}')
    settings = {"data.generated.path": str(tmp_path / "few.json")}
    assert "generated" not in tiny_recipe(settings, "retrieval")[0].sources()[0].task.shape.streams
    with pytest.raises(UserError, match=r"few\.json has no captions for train1, train2, train3 and 26 more"):
        tiny_recipe(settings | {"data.generated.weight": 0.5}, "retrieval")[0].sources()


def test_scoring_stays_as_the_starting_model_was_trained(tiny_recipe, tiny_model, messages):
    start = tiny_model("pretrain", {"model.temperature": 0.3, "model.cls_concat": "none", "data.max_bb": 4})
    config = tiny_recipe({"init": start, "model": {}}, "retrieval")[0].model.config
    assert dataclasses.asdict(config) == load_model(start, catalogue.families()).card.config
    assert "warning" not in messages.text.lower()
    tiny_recipe({"init": start, "data.max_bb": 2}, "retrieval")
    assert messages.text.count("trained on up to 4 regions of an image, and config.data.max_bb gives it 2") == 1
