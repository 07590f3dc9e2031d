"""The list of answers, and the scores and files that an evaluation gives."""

import json

import numpy as np
import pytest

from tests.report.pages import assert_examples_are_drawn, report
from vlp_jax import catalogue
from vlp_jax.data.questions.question import Question
from vlp_jax.metrics.classes import class_figures, confusion_matrix
from vlp_jax.metrics.tables import figure_table
from vlp_jax.regiontext.answering.answers import logits_of
from vlp_jax.regiontext.answering.starting import with_earlier_answers
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.weights.folder import Model, save_model

TRAIN = {
    "a": [Question(str(n), "is it red?", {answer: 1}) for n, answer in enumerate(["no", "Yes", "yes", "2", "yes"])]
}


def always(answer, folder, out):
    """Save a copy of a model that gives one answer to everything."""
    model = load_model(folder, catalogue.families())
    bias = 100.0 * (np.array(model.card.config["answering"]["answers"]) == answer)
    save_model(Model(model.card, model.weights | {"answer_head/output/bias": bias.astype(np.float32)}), out)
    return str(out)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, ["Yes", "2", "no"]), ({"answers.most": 2}, ["Yes", "2"]), ({"answers.path": "list.txt"}, ["maybe", "no"])],
)
def test_a_new_model_lists_the_commonest_training_answers_or_a_files(
    tiny_recipe, write_questions, tmp_path, monkeypatch, settings, expected
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.txt").write_text("maybe\nno\n")
    data = write_questions({"train": TRAIN, "val": {"b": [Question("9", "what?", {"only in val": 1})]}})
    assert list(tiny_recipe(settings | {"data.path": data}, "uniter_vqa")[0].answering.answers) == expected


@pytest.mark.parametrize("recipe", ["uniter_vqa", "oscar_vqa"])
def test_accuracy_is_the_mean_score_of_the_given_answers(tiny_model, tiny_run, write_questions, tmp_path, recipe):
    val = [
        Question("10", "is it red?", {"YES": 1}, "closed"),
        Question("11", "is it red?", {"yes": 0.3, "no": 1}, "closed"),
        Question("12", "what is it?", {"a ball": 1}, "open"),  # The model lacks this answer.
        Question("013", "what is it?", {"a ball": 0.6, "2": 0.9}, "open"),
        Question("14", "what is it?", None, "open"),
    ]
    test = [Question("20", "is it red?", None)]
    data = {"data.path": write_questions({"train": TRAIN, "val": {"b": val}, "test": {"c": test}})}
    model = always("Yes", tiny_model(recipe, data), tmp_path / "model")
    for split in ("val", "test"):
        assert tiny_run(recipe, tmp_path / "run", data | {"init": model, "eval_split": split}, "eval") == 0

    scores = json.loads((tmp_path / "run" / "eval.json").read_text())
    assert scores["val"].pop("loss") > 0
    expected = {"acc": 32.5, "chance_acc": 40, "ceiling_acc": 72.5, "closed/acc": 65, "closed/chance_acc": 65}
    assert scores["val"] == pytest.approx(expected | {"open/acc": 0, "open/chance_acc": 80})
    assert scores["test"] == {}
    results = {split: json.loads((tmp_path / f"run/predictions/{split}_results.json").read_text()) for split in scores}
    assert results["test"] == [{"question_id": 20, "answer": "Yes"}]
    assert [entry["question_id"] for entry in results["val"]] == [10, 11, 12, "013", 14]


def test_a_classifier_is_scored_beside_the_majority_class(tiny_model, tiny_run, write_questions, tmp_path):
    def texts(labels):
        return {"a": [Question(f"={n}", "a dog", {label: 1}) for n, label in enumerate(labels)]}

    splits = {"train": texts(["<b>", "cat", "cat"]), "val": texts(["cat", "cat", "cat", "<b>", "new"])}
    data = {"data.path": write_questions(splits)}
    model = always("<b>", tiny_model("uniter_classify", data), tmp_path / "model")
    assert tiny_run("uniter_classify", tmp_path / "run", data | {"init": model}, "eval") == 0

    scores = json.loads((tmp_path / "run" / "eval.json").read_text())["val"]
    figures = [scores[name] for name in ("acc", "chance_acc", "macro_f1", "majority_macro_f1")]
    assert figures == pytest.approx([20, 60, 100 / 9, 25])
    by_true_class = {"cat": [0, 3, 0], "<b>": [0, 1, 0], "new": [0, 1, 0]}
    assert {true: list(row.values()) for true, row in confusion_matrix(scores).items()} == by_true_class
    assert (tmp_path / "run/predictions/val_results.csv").read_text().splitlines()[0] == "'=0,<b>"

    page = report(tmp_path / "report.html", tmp_path / "run")
    assert [cell.text for cell in page.section("confusion").all("td")] == list("030010010")
    assert "confusion/" not in page.section("scores").text
    assert "<b>" not in (tmp_path / "report.html").read_text()


def test_rare_classes_share_a_row_and_a_column_of_the_matrix():
    rng, names = np.random.default_rng(0), [f"class {number}" for number in range(25)]
    true_N, predicted_N = rng.geometric(0.2, 500).clip(max=25) - 1, rng.integers(25, size=500)
    figures = class_figures(predicted_N, true_N, names)
    matrix = confusion_matrix(figures)
    assert len(matrix) == 10
    assert sum(count for row in matrix.values() for count in row.values()) == 500
    assert matrix["class 1"]["class 0"] == np.sum((true_N == 1) & (predicted_N == 0))
    assert len(figure_table({"val": figures}).splitlines()) == 3 + 2 + 11


@pytest.mark.slow
def test_the_report_draws_questions_with_their_pictures(tiny_run, tmp_path):
    assert tiny_run("uniter_classify", tmp_path / "run", {"data.path": "demo:pairs", "steps": 2}) == 0
    assert_examples_are_drawn(tmp_path / "run")
    assert (tmp_path / "run.html").read_text().count("<img") == 2 * 6


@pytest.mark.parametrize(
    ("listed", "numbering", "expected"),
    [(["No", "yes"], (), [1, 0, -1]), (["0", "1", "2"], ["maybe", "no", "yes"], [2, 1, 0])],
)
def test_answers_find_their_logits_by_name_or_by_the_files_numbering(listed, numbering, expected):
    assert logits_of(["YES", "no", "maybe"], listed, numbering).tolist() == expected


def test_a_head_keeps_what_it_knows_of_answers_that_move():
    kernel, bias = "answer_head/output/kernel", "answer_head/output/bias"
    weights = {kernel: np.array([[1.0, 2, 3]]), bias: np.array([-4.0, 5, 6]), "answer_head/norm/scale": np.ones(1)}
    moved = with_earlier_answers(weights, ["a", "b", "c"], ["C", "new", "b"])
    assert (moved[kernel].tolist(), moved[bias].tolist()) == ([[3, 0, 2]], [6, -4, 5])
    assert list(with_earlier_answers(weights, ["a", "b", "c"], ["x", "y"])) == ["answer_head/norm/scale"]


def test_classes_that_happen_to_be_numbers_are_matched_by_name():
    kernel, bias = "answer_head/output/kernel", "answer_head/output/bias"
    moved = with_earlier_answers({kernel: np.array([[1.0, 2]]), bias: np.array([3.0, 4])}, ["0", "1"], ["1", "0"])
    assert moved[bias].tolist() == [4, 3]


@pytest.mark.parametrize(
    ("recipe", "splits", "settings", "message"),
    [
        ("uniter_vqa", None, {}, "has no answers or labels"),
        ("uniter_vqa", {"train": TRAIN}, {"answers.min_count": 3}, "Lower config.answers.min_count"),
        ("uniter_vqa", {"train": TRAIN, "val": {"b": [Question("9", "what?", None)]}}, {}, "cannot pick the best"),
        ("uniter_vqa", "pairs", {}, "texts about two pictures"),
        ("oscar_vqa", "pairs", {}, "texts about two pictures"),
        ("uniter_classify", {"train": TRAIN}, {"model.head": "paired"}, "each text has one"),
        ("uniter_classify", "pairs", {"model.head": "mlp"}, "texts about two pictures"),
    ],
)
def test_unsuitable_data_is_refused(
    tiny_run, make_dataset, make_questions, write_questions, tmp_path, capsys, recipe, splits, settings, message
):
    if splits is None:
        data = make_dataset()
    else:
        data = make_questions(pairs=True) if splits == "pairs" else write_questions({"val": TRAIN} | splits)
    assert tiny_run(recipe, tmp_path / "run", settings | {"data.path": data}) == 2
    assert message in capsys.readouterr().err
