"""Oscar's question answering, and the files of its models: what the recordings do not cover."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import vlp_jax
from vlp_jax import catalogue, cli
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.pickles import read_torch_file
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.recipes.oscar.tasks import TAG
from vlp_jax.recipes.oscar.vqa import OscarVqa
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.config import check_settings, read_config
from vlp_jax.weights.export import export_to_folder
from vlp_jax.weights.torch_files import read_tensors

GOLDEN = Path(__file__).parents[2] / "golden" / "oscar"
CHECKPOINTS = {name: next((GOLDEN / name).glob("*/config.json")).parent for name in ("pretrain", "vqa", "gqa")}
ANSWERS = tuple(json.loads((GOLDEN / "vqa" / "meta.json").read_text())["answers"])
NAME = "oscar_vqa"
ON_FILES = {"data.path": str(GOLDEN / "vqa" / "data")}


def loaded(folder):
    model = load_model(str(folder), catalogue.families())
    return model, OSCAR.config_of(model.card)


def exported(model, out):
    """Export a model by its key table, and leave only the files that the original knows."""
    export_to_folder("model", dataclasses.replace(model, origin=None), out, catalogue.families(), None)
    (out / "vlp_jax.json").unlink()
    return out


@pytest.mark.parametrize("preset", ["base_gqa", "large"])
def test_the_further_presets_are_valid(preset):
    settings = check_settings(OscarVqa.settings_type, read_config(f"{NAME}:{preset}", {}))
    assert settings.loss == ("softmax" if preset == "base_gqa" else "bce")


@pytest.mark.parametrize(
    ("name", "task", "slots", "classes", "loss", "hidden_scale"),
    [("pretrain", "pretraining", 16, 3, None, 0), ("vqa", "vqa", 17, 0, "bce", 0), ("gqa", "vqa", 17, 0, "softmax", 3)],
)
def test_a_checkpoint_converts_whole_and_exports_as_it_was(name, task, slots, classes, loss, hidden_scale, tmp_path):
    source = CHECKPOINTS[name]
    model, config = loaded(source)
    assert (config.task, config.lengths.text, config.max_regions, config.contrast_classes) == (task, slots, 4, classes)
    assert (config.answering and config.answering.loss, config.answer_hidden_scale) == (loss, hidden_scale)
    assert not model.origin.unused

    out = exported(model, tmp_path / "out")
    theirs, ours = (read_tensors(folder / "pytorch_model.bin") for folder in (source, out))
    assert ours.keys() == theirs.keys() and all(np.array_equal(ours[key], theirs[key]) for key in theirs)
    assert loaded(out)[1] == config
    theirs, ours = (json.loads((folder / "config.json").read_text()) for folder in (source, out))
    builds = ("num_labels", "loss_type", "classifier", "finetuning_task") if loss else ("num_contrast_classes",)
    assert [ours[key] for key in builds] == [theirs[key] for key in builds]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("trainval_ans2label.pkl", {answer: number for number, answer in enumerate(ANSWERS)}),
        ("trainval_testdev_all_label2ans.pkl", dict(enumerate(ANSWERS))),
        ("label2ans.json", ANSWERS),
    ],
)
def test_a_file_beside_a_checkpoint_names_its_answers(file, content, tmp_path):
    folder = shutil.copytree(CHECKPOINTS["vqa"], tmp_path / "model")
    (folder / file).write_bytes(pickle.dumps(content) if file.endswith(".pkl") else json.dumps(content).encode())
    model, config = loaded(folder)
    assert config.answering.answers == ANSWERS
    out = exported(model, tmp_path / "out")
    assert pickle.loads((out / "label2ans.pkl").read_bytes()) == list(ANSWERS) and loaded(out)[1] == config


def test_a_list_of_another_length_is_not_used(tmp_path, messages):
    folder = shutil.copytree(CHECKPOINTS["vqa"], tmp_path / "model")
    (folder / "label2ans.json").write_text('["yes", "no"]')
    assert loaded(folder)[1].answering.answers[:2] == ("0", "1") and "has 2 answers" in messages.text


@pytest.mark.parametrize(
    ("task", "lengths"), [("vqa_text", (128, 50, True)), ("vqa_text_a", (128, 50, False)), ("gqa", (165, 45, True))]
)
def test_a_checkpoint_without_its_flags_has_its_tasks_published_lengths(task, lengths, tmp_path):
    folder = shutil.copytree(CHECKPOINTS["vqa"], tmp_path / "model", ignore=shutil.ignore_patterns("training_args*"))
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | {"finetuning_task": task}))
    config = loaded(folder)[1]
    assert (config.lengths.text, config.max_regions, config.lengths.tags) == lengths


@pytest.mark.parametrize("tags", [True, False])
def test_a_model_of_two_answers_is_no_retrieval_model_after_export(tiny_model, tmp_path, tags):
    model, config = loaded(tiny_model(NAME, {"answers.most": 2, "model.add_od_labels": tags}))
    out = exported(model, tmp_path / "out")
    again = loaded(out)[1]
    assert (again.task, again.classifier, again.lengths.tags) == ("vqa", None, tags)
    assert again.answering == config.answering and len(config.answering.answers) == 2
    assert read_torch_file(out / "training_args.bin")["num_labels"] == 2


def test_predict_gives_the_originals_probabilities(tmp_path, capsys):
    data, model = GOLDEN / "vqa" / "data", tmp_path / "model"
    answers = data / "trainval_ans2label.pkl"
    assert cli.main(["convert", str(CHECKPOINTS["vqa"]), str(model), "--answers", str(answers)]) == 0
    expected_NA = 1 / (1 + np.exp(-load_file(GOLDEN / "vqa" / "case.safetensors")["logits"]))
    questions = json.loads((data / "val2014_qla_mrcnn.json").read_text())

    answerer = vlp_jax.load(str(model))
    images = dict(answerer.stored_images(open_corpus(str(data)), "val").read_from(0))
    found_NA = answerer.probabilities(
        [one["q"] for one in questions], [images[str(one["img_id"])] for one in questions]
    )
    np.testing.assert_allclose(found_NA, expected_NA, atol=1e-4)

    capsys.readouterr()
    assert cli.main(["predict", str(model), str(data), "--split", "val", "--text", questions[0]["q"], "--json"]) == 0
    first = json.loads(capsys.readouterr().out)[0]
    assert first["answer"] == ANSWERS[expected_NA[0].argmax()]
    assert first["probability"] == pytest.approx(expected_NA[0].max(), abs=1e-4)


@pytest.mark.parametrize("inputs", ["both", "text", "pictures"])
def test_tags_count_as_part_of_the_picture(tiny_recipe, inputs):
    recipe, _ = tiny_recipe(ON_FILES | {"inputs": inputs}, NAME)
    stream = PackStream(recipe.sources()[0].task, "test", 0).load(Cursor())["joint"]
    assert (TAG in stream["parts"]) == ("features" in stream) == (inputs != "text")
    assert (stream["ids"][stream["first"][0] + 1] == recipe.tokenizer.sep_id) == (inputs == "pictures")


def test_a_model_of_texts_alone_answers_without_a_picture_and_does_not_export(tiny_model, tmp_path, capsys):
    folder = tiny_model(NAME, ON_FILES | {"inputs": "text"})
    assert vlp_jax.load(folder).answer(["is it a dog?"])[0].text in ANSWERS
    assert cli.main(["export", folder, "--out", str(tmp_path / "out")]) == 2
    assert "reads only the text" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "scale", "keeps_head"), [("pretrain", 0, False), ("gqa", 3, True), ("gqa", 0, False)])
def test_a_start_gives_its_trunk_and_a_head_of_the_same_shape(tiny_settings, name, scale, keeps_head):
    flags = ON_FILES | {"init": str(CHECKPOINTS[name]), "model": {"max_seq_length": 17, "cls_hidden_scale": scale}}
    start, earlier = OscarVqa.starting_model(tiny_settings(flags, NAME)), loaded(CHECKPOINTS[name])[0].weights
    kept = ("trunk/", "answer_head/") if keeps_head else "trunk/"
    assert start.weights.keys() == {path for path in earlier if path.startswith(kept)}
    assert all(np.array_equal(weight, earlier[path]) for path, weight in start.weights.items())


@pytest.mark.slow
def test_a_pretrained_model_is_fine_tuned_with_exemplars(tiny_model, tiny_run, tmp_path):
    flags = ON_FILES | {"init": tiny_model("oscar_pretrain", ON_FILES), "exemplars.share": 1.0, "loss": "bce"}
    assert tiny_run(NAME, tmp_path / "run", flags | {"steps": 2, "model.standardise_features": True}) == 0
    scores = json.loads((tmp_path / "run" / "eval.json").read_text())["val"]
    assert scores["acc"] > scores["chance_acc"]  # The questions of `val` are those of `train`.
    (entry,) = json.loads((tmp_path / "run" / "eval_logs.json").read_text())
    assert entry["eval_score"] == entry["best_score"] == pytest.approx(scores["acc"] / 100)
    assert loaded(tmp_path / "run")[1].answering.answers == ANSWERS


@pytest.mark.parametrize(
    ("mode", "flags", "message"),
    [
        ("eval", {"init": CHECKPOINTS["pretrain"]}, "Train oscar_vqa from it first"),
        ("train", {"inputs": "text", "model.add_od_labels": True}, "Unset config.model.add_od_labels"),
    ],
)
def test_a_fault_is_named(tiny_run, tmp_path, capsys, mode, flags, message):
    assert tiny_run(NAME, tmp_path, ON_FILES | flags, mode) == 2
    assert message in capsys.readouterr().err
