"""`vlp-jax predict` and `vlp_jax.load` with idiom models."""

import csv
import json

import numpy as np
import pytest

import vlp_jax
from vlp_jax.cli import main
from vlp_jax.errors import UserError
from vlp_jax.recipes.affection.report import build_tree, tree_text

IDIOM, CONTEXT = "paint the moon", "Sadly we PAINT the moon again"


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("affection", {"model.variant": "compose-masked-latent-idiom"})


@pytest.fixture(scope="module")
def model(folder):
    return vlp_jax.load(folder)


def test_a_prediction_does_not_depend_on_the_others_but_on_its_context(model):
    (alone,) = model.predict([IDIOM], [CONTEXT])
    idioms = ["moon", IDIOM, "the sweet moon", IDIOM, IDIOM]
    found = model.predict(idioms, [None, CONTEXT, "#idiom# now", "sadly we #idiom# again", "happily #idiom#"])
    chances = [one.probabilities["sentiment"] for one in (alone, *found)]
    assert chances[0] == pytest.approx(chances[2]) == chances[4] and chances[0] != pytest.approx(chances[5])
    assert sum(chances[0].values()) == pytest.approx(1) and alone.labels == {
        "sentiment": max(chances[0], key=chances[0].get)
    }
    assert (alone.merges, alone.pieces, alone.context) == (found[1].merges, ("paint", "the", "moon"), CONTEXT)
    assert len(alone.candidates) == 5 and found[0].tree.split() == ["moon", "│", "moon"] and model.predict([]) == []


def test_the_command_gives_the_same_from_flags_and_from_a_file(folder, model, tmp_path, capsys):
    (expected,) = model.predict([IDIOM], [CONTEXT])
    (tmp_path / "uses.csv").write_text(f"Idiom;Sentence\n{IDIOM};{CONTEXT}\n")
    for given in (["--text", IDIOM, "--context", CONTEXT], [str(tmp_path / "uses.csv")]):
        assert main(["predict", folder, *given, "--json"]) == 0
        (row,) = json.loads(capsys.readouterr().out)
        assert (row["probabilities"], row["tree"]) == (expected.probabilities, expected.tree)
    assert main(["predict", folder, "--text", IDIOM, "--context", CONTEXT]) == 0
    first, _, tree = capsys.readouterr().out.split("\n", 2)
    assert first.startswith(f"{IDIOM}\tsentiment\t{expected.labels['sentiment']} 0.") and tree == expected.tree + "\n"


def test_an_imported_model_gives_the_originals_probabilities(golden, tmp_path):
    root = golden / "affection"
    bert, run = root / "data" / "tiny-bert", root / "run-slide"
    hints = ["--model-config", str(bert / "config.json"), "--tokenizer", str(bert)]
    assert main(["convert", str(run), str(tmp_path / "model"), *hints]) == 0
    uses = json.loads((root / "data/annotations/slide/data.json").read_text())["piece of cake"]
    found = vlp_jax.load(tmp_path / "model").predict([u["groundTruth"][0] for u in uses], [u["content"] for u in uses])
    rows = csv.reader((run / "results_solo/val_affection_results_4_rank0.csv").read_text(encoding="utf-8").splitlines())
    odds = np.exp([list(map(float, row[2:])) for row in rows if row[1] == "piece of cake"])
    ours = [[one.probabilities["sentiment"][name] for name in ("neutral", "positive", "negative")] for one in found]
    np.testing.assert_allclose(ours, odds / odds.sum(1, keepdims=True), atol=1e-4)


def test_wide_characters_take_two_cells_in_a_drawing():
    narrow, wide = (tree_text(build_tree(pieces, [1, 0])) for pieces in (["aa", "bb", "cc"], ["心", "花", "放"]))
    assert wide.replace("心", "aa").replace("花", "bb").replace("放", "cc") == narrow


@pytest.mark.parametrize(
    ("idioms", "contexts", "message"),
    [
        (IDIOM, None, "Give a list"),
        ([IDIOM], [], "1 idioms and 0 contexts"),
        ([IDIOM, " "], [None, None], "Idiom 2: the idiom is missing"),
        ([IDIOM], ["we painted it"], "Idiom 1: 'paint the moon' is not in 'we painted it'"),
        (["a " * 49], [None], "49 word pieces, and the limit is 48"),
        (["心花怒放"], [None], "cannot read '心花怒放'.*bert-base-chinese"),
    ],
)
def test_faults(model, idioms, contexts, message):
    with pytest.raises(UserError, match=message):
        model.predict(idioms, contexts)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "reads idioms"),
        ("--text a --text b --context a", "Give one for each"),
        ("--num-beams 2", "is an idiom model. Remove it."),
    ],
)
def test_faults_of_the_command(folder, capsys, flags, message):
    assert main(["predict", folder, *flags.split()]) == 2
    assert message in capsys.readouterr().err
