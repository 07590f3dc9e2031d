"""No result is replaced, and a run ends with the scores of the model that it recommends."""

import csv
import json
import shutil

import numpy as np
import pytest

from tests.report.pages import report
from tests.train.predicted import assert_predictions_give_the_scores, rows_of
from tests.train.runs import entries, signalled
from vlp_jax.data.idioms.idiom import Idiom, write_idioms
from vlp_jax.train.checkpoint import checksums, storage
from vlp_jax.train.recipe import PredictionTable
from vlp_jax.train.workdir.scores import EvaluationRecord, ScoreFolder, SplitResult, beats_chance, save_predictions

MOODS = ("bright", "plain", "grim")
# The highest loss is the first evaluation's, so the best checkpoint is not the last.
RUN = {"model.variant": "max-pooling", "steps": 6, "log_every": 1, "eval_every": 2, "examples_per_pack": 32}
RUN |= {"final_splits": "test", "best.metric": "loss", "best.lowest": False}


@pytest.fixture(scope="module")
def lexicon(tmp_path_factory):
    """Writes idioms whose first word tells their sentiment. Each split depends only on its name and size."""

    def write(**sizes):
        def idiom(split, number):
            return Idiom(f"{MOODS[number % 3]} {split} {number // 3}", number, {"sentiment": number % 3}), []

        out = tmp_path_factory.mktemp("lexicon") / "idioms"
        splits = {split: [idiom(split, number) for number in range(size)] for split, size in sizes.items()}
        return write_idioms("slide", splits, out).root

    return write


@pytest.fixture(scope="module")
def mine(lexicon):
    return lexicon(train=96, val=30, test=33)


@pytest.fixture(scope="module")
def run(tiny_run, mine):
    def start(folder, changes=(), mode="train"):
        return tiny_run("affection", folder, RUN | {"data.path": mine} | dict(changes), mode)

    return start


def read(folder, name="eval.json"):
    return json.loads((folder / name).read_text())


def results(folder):
    paths = [*folder.glob("eval*.json"), *folder.glob("predictions/*"), folder / "metrics.jsonl"]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def further(folder):
    """The record of each further evaluation, by its split, step and data."""
    records = (item for path in folder.glob("evaluations/*") for item in read(path, "eval_info.json").items())
    return sorted((split, own["step"], own["data"]) for split, own in records)


def best_step(folder):
    return storage.find_step(folder, "best")


def test_a_run_ends_with_its_best_checkpoint_and_gives_size_and_chance(run, finished, capsys):
    assert run(finished) == 0
    said, scores, best = capsys.readouterr().out, read(finished), best_step(finished)
    assert best < 6 and f"Scores after step {best}, the best" in said
    assert scores["val"]["loss"] == entries(finished)[best - 1]["val/loss"]
    assert f"test: acc {scores['test']['acc']:.4g} on 33 idioms (chance: 33.3)" in said
    card = report(finished.with_suffix(".html"), finished).all("article.run")[0].text
    assert f"step {best}30 idioms" in card


@pytest.mark.parametrize(("final", "model"), [("best", "{}@best "), ("last", "{} ")])
def test_the_recommended_model_is_the_scored_one(run, tmp_path, capsys, final, model):
    learning = {"steps": 40, "eval_every": 20, "best.metric": "acc", "best.lowest": None, "final_checkpoint": final}
    assert run(tmp_path, learning | {"optimizer.learning_rate": 0.02}) == 0
    said = capsys.readouterr().out
    assert read(tmp_path)["val"]["acc"] == 100 and f"vlp-jax predict {model.format(tmp_path)}" in said
    step = read(tmp_path, "eval_info.json")["test"]["step"]
    assert step == storage.find_step(tmp_path, final) == {"best": 20, "last": 40}[final]


def test_a_model_at_chance_is_not_recommended(run, tmp_path, capsys):
    assert run(tmp_path / "run", {"steps": 1, "optimizer.learning_rate": 1e-9}) == 0
    said = capsys.readouterr().out
    assert "cannot be told from chance" in said and "vlp-jax predict" not in said
    assert "Not recommended" in report(tmp_path / "page.html", tmp_path / "run").text


@pytest.mark.parametrize("examples", [20, 200, 2000])
def test_guessing_rarely_beats_chance_and_a_good_model_does(examples):
    rng = np.random.default_rng(0)
    for chance in (0.05, 0.5):
        guessed = rng.binomial(examples, chance, 1000) / examples
        assert np.mean([beats_chance(100 * score, 100 * chance, 100, examples) for score in guessed]) < 0.1
        assert beats_chance(90, 100 * chance, 100, examples)
    assert beats_chance(100, 73.3, 100, 5) and not beats_chance(80, 73.3, 100, 5)
    assert not beats_chance(np.nan, 5, 100, examples) and not beats_chance(100, 100, 100, examples)


def test_other_data_and_other_checkpoints_are_kept_apart(run, finished, unbroken, mine, lexicon, tmp_path):
    other = lexicon(train=96, val=60)
    for changes in ({"data.path": other}, {"init": f"{finished}@6"}, {"init": f"{finished}@6"}, {"init": unbroken}):
        assert run(finished, changes, "eval") == 0
    assert results(finished) == results(unbroken)
    best = best_step(finished)
    assert further(finished) == sorted([("val", best, str(other)), ("val", 6, str(mine)), ("val", 6, str(mine))])

    rows = report(tmp_path / "page.html", finished, f"--csv={tmp_path / 'a.csv'}").section("scores").rows()
    columns = set(zip(rows["data"], rows["after step"], rows["size"], strict=True))
    assert {(str(other), str(best), "60 idioms"), (str(mine), "6", "30 idioms")} <= columns
    assert str(unbroken) in rows["model"]
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        own, *others = csv.DictReader(file)
    assert (own["row"], float(own["val/loss"])) == ("run", read(finished)["val"]["loss"])
    assert sorted(row["data"] for row in others) == sorted(map(str, (other, mine, mine)))


def test_a_further_split_joins_the_runs_scores_only_if_the_data_is_its_own(run, finished, mine, lexicon, tmp_path):
    assert run(finished, {"data.path": lexicon(train=48, val=60), "eval_split": "train"}, "eval") == 0
    assert list(read(finished)) == ["val", "test"]
    moved = shutil.copytree(mine, tmp_path / "moved")
    assert run(finished, {"data.path": moved, "eval_split": "train"}, "eval") == 0
    assert list(read(finished)) == ["val", "test", "train"] and len(further(finished)) == 1


def test_scores_that_an_evaluation_does_not_confirm_stay(run, finished):
    scores = read(finished)
    scores["val"]["loss"] += 1
    (finished / "eval.json").write_text(json.dumps(scores))
    assert run(finished, mode="eval") == 0
    assert read(finished) == scores and len(further(finished)) == 1


def test_a_workdir_of_evaluations_keeps_its_first(run, unbroken, tmp_path):
    assert run(tmp_path, {"init": f"{unbroken}@6"}, "eval") == 0
    first = read(tmp_path)
    assert run(tmp_path, {"init": f"{unbroken}@best"}, "eval") == 0
    assert run(tmp_path, {"init": f"{unbroken}@6", "eval_split": "test"}, "eval") == 0
    assert read(tmp_path)["val"] == first["val"] and list(read(tmp_path)) == ["val", "test"]
    assert [step for _, step, _ in further(tmp_path)] == [best_step(unbroken)]


def test_repeating_a_run_or_an_evaluation_cuts_no_predictions(run, finished):
    assert run(finished, {"keep.predictions": "all"}, "eval") == 0
    before = results(finished)
    assert len((finished / "predictions" / "val.idioms.jsonl").read_text().splitlines()) == 30
    for mode, keep in (("train", "sample"), ("eval", "sample"), ("train", "none"), ("eval", "none")):
        assert run(finished, {"keep.predictions": keep}, mode) == 0
        assert results(finished) == before


def test_training_on_keeps_the_final_scores_and_predictions(run, finished, unbroken, mine):
    assert run(finished, {"steps": 8}) == 0
    kept = {split: path for path in finished.glob("evaluations/*") for split in read(path)}
    assert {split: read(path)[split] for split, path in kept.items()} == read(unbroken)
    name = "predictions/test.idioms.jsonl"
    assert (kept["test"] / name).read_text() == (unbroken / name).read_text()


def test_a_start_at_step_0_moves_the_earlier_results_away(run, finished, capsys):
    (finished / "predictions" / "notes.csv").write_text("mine")
    before = results(finished)
    shutil.rmtree(finished / "checkpoints")
    with signalled(1):
        assert run(finished) == 143
    assert results(finished / "earlier" / "1") == before and "earlier/1" in capsys.readouterr().out
    assert not [*finished.glob("eval*"), *finished.glob("predictions/*")]


def test_a_run_that_never_saved_starts_again_in_place(run, finished, unbroken):
    for name in ("checkpoints", "predictions"):
        shutil.rmtree(finished / name)
    for name in (".checkpointed", "eval.json", "eval_info.json"):
        (finished / name).unlink()
    assert run(finished) == 0
    assert not (finished / "earlier").exists() and read(finished) == read(unbroken)


@pytest.mark.parametrize("mode", ["train", "eval", "check"])
@pytest.mark.parametrize("kind", ["link", "mount point"])
def test_checkpoints_on_a_disk_that_is_not_mounted_are_waited_for(run, finished, unbroken, capsys, kind, mode):
    shutil.rmtree(finished / "checkpoints")
    if kind == "link":
        (finished / "checkpoints").symlink_to(finished.parent / "disk")
    else:
        (finished / "checkpoints").mkdir()
    assert run(finished, mode=mode) == 2
    assert "Mount th" in capsys.readouterr().err and results(finished) == results(unbroken)


def test_the_best_of_another_validation_split_is_scored_again(run, finished, lexicon):
    last = storage.folder_of(finished, 6)
    checksums.amend(last, {"best": checksums.read_record(last)["best"] | {"score": 1e9}})  # Nothing could beat it.
    assert run(finished, {"data.path": lexicon(train=96, val=60, test=33)}) == 0
    best = storage.read_progress(finished, 6).best
    assert best.score == read(finished)["val"]["loss"] < 10
    assert read(finished, "eval_info.json")["val"]["counts"] == {"idioms": 60}
    assert [split for split, _, _ in further(finished)] == ["val"]


@pytest.mark.parametrize("eval_split", ["val", "test"])
def test_without_a_validation_split_one_is_drawn_and_test_is_scored_once(run, lexicon, tmp_path, eval_split):
    data = {"data.path": lexicon(train=100, test=33), "data.held_out": 0.1}
    assert run(tmp_path, data | {"eval_split": eval_split, "final_splits": "all"}) == 0
    assert storage.read_progress(tmp_path, 6).data["affection/main"]["examples"] == 90
    assert [entry["step"] for entry in entries(tmp_path) if "val/loss" in entry] == [2, 4, 6]
    assert not any("test/loss" in entry for entry in entries(tmp_path)[:-1])
    scores = read(tmp_path)
    for split in ("val", "test"):
        assert run(tmp_path, {"data.path": data["data.path"], "eval_split": split}, "eval") == 0
    assert read(tmp_path) == scores and not further(tmp_path)


def test_an_older_run_that_chose_on_test_goes_on_and_keeps_its_last_checkpoint(run, lexicon, tmp_path):
    data = {"data.path": lexicon(train=96, test=33), "eval_split": "test"}
    with signalled(3):
        assert run(tmp_path, data | {"data.held_out": 0}) == 143
    stopped = storage.folder_of(tmp_path, 3)
    record = checksums.read_record(stopped)
    del record["settings"]["data.held_out"], record["best"]["conditions"]
    checksums.amend(stopped, record)
    assert run(tmp_path, data) == 0
    assert best_step(tmp_path) == 6 and list(read(tmp_path)) == ["test"]


def test_a_former_best_outlives_a_detour_through_another_metric(run, finished):
    best = best_step(finished)
    assert run(finished, {"best.lowest": True, "steps": 10, "keep.last": 1}) == 0
    assert best_step(finished) != best
    assert run(finished, {"steps": 10}) == 0
    assert best_step(finished) == best


def test_a_checkpoint_that_test_chose_is_not_scored_on_test(run, finished, capsys):
    last = storage.folder_of(finished, 6)
    checksums.amend(last, {"best": checksums.read_record(last)["best"] | {"criterion": "highest loss on test"}})
    assert run(finished, {"eval_split": "test", "init": f"{finished}@best"}, "eval") == 2
    assert "would be too good" in capsys.readouterr().err
    assert run(finished, {"eval_split": "test"}, "eval") == 0
    assert "the weights of step 6" in capsys.readouterr().out


@pytest.mark.parametrize(("split", "eval_split"), [("minival", "val"), ("mine", "mine")])
def test_a_validation_split_of_another_name_spares_train(run, lexicon, tmp_path, split, eval_split):
    options = {"data.path": lexicon(train=96, **{split: 30}), "eval_split": eval_split}
    assert run(tmp_path, options) == run(tmp_path, options) == run(tmp_path, options, "eval") == 0
    assert storage.read_progress(tmp_path, 6).data["affection/main"]["examples"] == 96
    assert list(read(tmp_path)) == [split] and not further(tmp_path)


def test_the_final_scores_are_logged_and_their_step_is_recorded(unbroken):
    logged, scores = entries(unbroken), read(unbroken, "eval.json")
    best = max((entry for entry in logged if "val/loss" in entry), key=lambda entry: entry["val/loss"])
    assert [entry["step"] for entry in logged] == [1, 2, 3, 4, 5, 6] and best["step"] < 6
    final = {key.removeprefix("best/"): value for key, value in logged[-1].items() if key.startswith("best/")}
    assert final == {"step": best["step"]} | {f"{s}/{key}": v for s, own in scores.items() for key, v in own.items()}
    assert final["val/loss"] == best["val/loss"] != logged[-1]["val/loss"]
    steps = {split: own["step"] for split, own in read(unbroken, "eval_info.json").items()}
    assert steps == {"val": best["step"], "test": best["step"]}


def test_a_sample_all_or_none(run, finished, tmp_path):
    sample = rows_of(finished, "val", "idioms")
    assert run(finished, {"keep.predictions": "all", "final_splits": "test"}) == 0
    assert_predictions_give_the_scores(finished)
    whole = rows_of(finished, "val", "idioms")
    assert len(whole) > len(sample) == 24 and sample == [row for row in whole if row in sample] != whole[:24]
    assert run(tmp_path / "bare", {"keep.predictions": "none", "init": finished}, "eval") == 0
    assert (tmp_path / "bare" / "eval.json").exists() and not list(tmp_path.glob("bare/predictions/*.jsonl"))


def test_the_evaluation_of_another_model_names_it_and_has_a_report(run, unbroken, tmp_path):
    assert run(tmp_path / "scored", {"init": f"{unbroken}@6"}, "eval") == 0
    page = report(tmp_path / "a.html", tmp_path / "scored")
    rows = page.section("scores").rows()
    assert (rows["model"], rows["after step"]) == ([f"{unbroken}@6"], ["6"])
    assert page.all(".state")[0].text == "evaluation only" and len(page.all(".example")) == 6


def test_rows_are_strict_json_with_one_on_each_line(tmp_path):
    row = {"text": "é\n\udcff", "scores": np.float32([0.1, np.nan, np.inf]), "rank": np.int64(3), "right": np.True_}
    assert save_predictions(tmp_path / "a", PredictionTable("a", 2, lambda _: row), whole=False) == 2
    found = [json.loads(line) for line in (tmp_path / "a").read_bytes().splitlines()]
    assert found == [{"text": "é\n\udcff", "scores": [0.1, None, None], "rank": 3, "right": True}] * 2


def test_a_split_is_set_aside_without_the_files_of_a_split_whose_name_holds_its_own(tmp_path):
    splits, folder = ["val_b", "minival", "val", "test"], ScoreFolder(tmp_path)
    for split in splits:
        tables = [PredictionTable(name, 1, lambda _: {}) for name in ("retrieval", "val")]
        texts = {f"{split}_results.csv": "", f"extra.{split}.tsv": ""}
        folder.add(SplitResult(split, EvaluationRecord(step=1), {"acc": 1}, tables, texts), "all")

    folder.set_aside(splits[:3])

    assert list(read(tmp_path)) == ["test"]
    kept = {split: path for path in tmp_path.glob("evaluations/*") for split in read(path)}
    for split in splits[:3]:
        expected = {f"{split}.retrieval.jsonl", f"{split}.val.jsonl", f"{split}_results.csv", f"extra.{split}.tsv"}
        assert {path.name for path in kept[split].glob("predictions/*")} == expected
