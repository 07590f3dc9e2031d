"""Oscar's pre-training: what the recordings do not cover."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import WORDS
from vlp_jax import catalogue, cli
from vlp_jax.data.captions.kind import KIND
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import StoredExample
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.recipes.oscar.pollution import MATCHED, WRONG_CAPTION, WRONG_SECOND
from vlp_jax.recipes.oscar.tasks import TAG, pair_lengths
from vlp_jax.train.checkpoint.loading import load_model

GOLDEN = Path(__file__).parents[2] / "golden" / "oscar"
NAME = "oscar_pretrain"


@pytest.fixture
def dataset(tmp_path):
    """Writes a data set from each image's caption and tags, and returns its folder."""

    def write(rows, val=None):
        def image(name, caption, tags):
            regions = Regions(np.ones((3, 20)), np.zeros((3, 4)), None, tuple(tags.split()))
            return StoredExample(name, regions, {f"{name}#0": caption})

        given = {"train": rows, "val": val or rows}
        splits = {split: [image(f"{split}{n}", *row) for n, row in enumerate(given[split])] for split in given}
        KIND.write(tmp_path / "set", FeatureInfo("random", 20, 0), splits)
        return str(tmp_path / "set")

    return write


def drawn_by(tiny_recipe, overrides):
    task = tiny_recipe(overrides, NAME)[0].sources()[0].task
    return task, task.draw(np.arange(4000) % len(task), np.random.default_rng(0))


def test_the_longer_of_two_texts_is_cut_first():
    for slots, first, second in np.ndindex(9, 12, 12):
        kept = [first, second]
        while sum(kept) > slots + (second == 0):
            kept[kept[0] <= kept[1]] -= 1
        assert pair_lengths(np.array(first), np.array(second), slots + 3) == tuple(kept)


@pytest.mark.parametrize("quirk", [False, True])
def test_a_text_that_equals_the_true_one_is_not_called_wrong(tiny_recipe, dataset, quirk):
    rows = [("a dog", "dog ball"), ("a dog.", "ball dog dog"), ("a cat", "cat"), ("a cat", "cat")]
    task, drawn = drawn_by(tiny_recipe, {"data.path": dataset(rows), "pollute_with_equal_texts": quirk})
    kind_N = drawn["image"] // 2
    for pollution, row_N in ((WRONG_CAPTION, drawn["item"]), (WRONG_SECOND, drawn["second"] - len(task))):
        polluted_N = drawn["pollution"] == pollution
        assert 0.22 < polluted_N.mean() < 0.28 and ((row_N != drawn["image"]) == polluted_N).all()
        assert (row_N // 2 == kind_N)[polluted_N].any() == quirk


def test_an_example_that_nothing_is_wrong_for_stays_matched(tiny_recipe, dataset):
    _, drawn = drawn_by(tiny_recipe, {"data.path": dataset([("a dog", "tree"), ("a cat", "tree")])})
    assert set(drawn["pollution"]) == {MATCHED, WRONG_CAPTION} and 0.72 < (drawn["pollution"] == MATCHED).mean() < 0.78


def test_without_tags_only_captions_are_polluted(tiny_recipe, dataset, messages):
    _, drawn = drawn_by(tiny_recipe, {"data.path": dataset([(word, "") for word in WORDS])})
    assert set(drawn["pollution"]) == {MATCHED, WRONG_CAPTION} and 0.47 < (drawn["pollution"] == MATCHED).mean() < 0.53
    assert not drawn["tags"].any() and "has no tags, so only its captions are polluted" in messages.text


def test_an_image_without_tags_neither_gets_nor_gives_wrong_ones(tiny_recipe, dataset):
    rows = [(word, word if number % 2 else "") for number, word in enumerate(WORDS)]
    _, drawn = drawn_by(tiny_recipe, {"data.path": dataset(rows)})
    assert ((drawn["tags"] > 0) == drawn["image"] % 2).all() and WRONG_SECOND in drawn["pollution"]


@pytest.mark.parametrize("seed", range(6))
def test_a_pack_has_the_planned_lengths_and_masks_only_words(tiny_recipe, seed):
    flags = {"model.max_seq_length": 3 + 4 * seed, "textb_sample_mode": seed % 2, "mask_loss_for_unmatched": seed < 3}
    recipe, _ = tiny_recipe(flags | {"examples_per_pack": 40}, NAME)
    task, tokenizer = recipe.sources()[0].task, recipe.tokenizer
    plan = PackStream(task, "test", seed).plan(Cursor())
    examples = task.sample(plan, np.random.default_rng(seed))
    assert [one.tokens for one in examples] == plan.drawn["tokens"].tolist()
    assert plan.drawn["tokens"].max() <= task.longest()["tokens"] <= 3 + 4 * seed
    for place, one in enumerate(examples):
        true_ids = task.shown_ids(plan, place)[0]
        assert len(set(one.scored)) == plan.drawn["scored"][place] and (one.labels == true_ids[one.scored]).all()
        assert not {tokenizer.cls_id, tokenizer.sep_id} & set(one.labels)
        assert set(np.flatnonzero(one.ids != true_ids)) <= set(one.scored)
        if seed >= 3 and plan.drawn["pollution"][place] == WRONG_SECOND:
            assert TAG not in one.parts[one.scored]


def test_a_further_corpus_may_have_its_own_way_of_polluting(tiny_recipe, make_dataset):
    flags = {"data.more.extra.path": make_dataset(seed=1), "data.more.extra.textb_sample_mode": 0}
    assert [source.task.sample_mode for source in tiny_recipe(flags, NAME)[0].sources()] == [1, 0]


@pytest.mark.parametrize("recipe", ["oscar_caption", "oscar_retrieval"])
def test_its_model_starts_the_other_recipes(tiny_model, tiny_settings, recipe):
    folder = tiny_model(NAME, {"model.max_seq_length": 12})
    pretrained = load_model(folder, catalogue.families()).weights
    start = catalogue.recipes()[recipe].starting_model(tiny_settings({"init": folder}, recipe))
    pretrained["decoder"] = pretrained["trunk/embeddings/words"]
    kept = ("trunk/", "mlm_head/", "decoder") if recipe == "oscar_caption" else "trunk/"
    assert start.weights.keys() == {path for path in pretrained if path.startswith(kept)}
    assert all(np.array_equal(weight, pretrained[path]) for path, weight in start.weights.items())
    assert (start.card.config["contrast_classes"], start.card.config["lengths"]["text"]) == (0, 70)


@pytest.mark.slow
def test_a_run_reports_each_figure_beside_chance_and_saves_its_predictions(tiny_run, tmp_path):
    assert tiny_run(NAME, tmp_path, {"steps": 2, "keep.predictions": "all"}) == 0
    scores = json.loads((tmp_path / "eval.json").read_text())["val"]
    names = [f"{head}/{figure}" for head in ("mlm", "contrast") for figure in ("loss", "acc")]
    assert scores.keys() == {"loss", *names, *(name.replace("/", "/chance_") for name in names)}
    assert scores["loss"] == pytest.approx(scores["mlm/loss"] + scores["contrast/loss"])

    (file,) = tmp_path.glob("predictions/val*pretrain*")
    rows = [row for row in map(json.loads, file.read_text().splitlines()) if "targets" in row]
    verdicts = [row["targets"][0] for row in rows]
    labels = [verdict["label"] for verdict in verdicts]
    assert scores["contrast/acc"] == pytest.approx(np.mean([one["label"] == one["predicted"] for one in verdicts]))
    assert scores["contrast/chance_acc"] == pytest.approx(max(map(labels.count, labels)) / 14)
    assert all(row["words"][word["word"]] == word["label"] for row in rows for word in row["targets"][1:])


@pytest.mark.slow
@pytest.mark.parametrize(("caption_rate", "tagged"), [(0.25, True), (0, True), (0.25, False)])
def test_a_shortcut_finds_polluted_texts_from_the_start(tiny_run, tmp_path, capsys, caption_rate, tagged):
    rng = np.random.default_rng(0)
    vocabulary = [first + second for first in "bdfghk" for second in ("an", "et", "ix", "op", "ur")]
    meaning = dict(zip(vocabulary, rng.normal(size=(30, 40)), strict=True))

    def image(name):
        words = rng.choice(vocabulary, 4, replace=False).tolist()
        features = sum(meaning[word] for word in words)[None]
        regions = Regions(features, np.zeros((1, 4)), tags=tuple(words[1:]) if tagged else ())
        return StoredExample(name, regions, {name: " ".join(words)})

    splits = {split: [image(f"{split}{n}") for n in range(200)] for split in ("train", "val")}
    KIND.write(tmp_path / "set", FeatureInfo("made up", 40, 0), splits)
    flags = {"data.path": tmp_path / "set", "model.shortcut": True, "texta_false_prob": caption_rate, "steps": 1}
    assert tiny_run(NAME, tmp_path / "run", flags | {"examples_per_pack": 50}) == 0
    scores = json.loads((tmp_path / "run" / "eval.json").read_text())["val"]
    assert scores["contrast/acc"] > 0.75 and scores["contrast/chance_acc"] < 0.6

    assert cli.main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 0
    assert "no shortcut, so it is left out" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("mode", "flags", "message"),
    [
        ("train", {"textb_sample_mode": 2}, "has no rows with an answer to pollute with"),
        ("train", {"texta_false_prob": 0.6}, "texta_false_prob"),
        ("eval", {"init": GOLDEN / "retrieval/checkpoint-0-10"}, "Train oscar_pretrain from it first"),
        (
            "train",
            {"init": GOLDEN / "pretrain/checkpoint-0000002", "data.path": GOLDEN / "pretrain/data"}
            | {"texta_false_prob": 0, "data.held_out": 0.3},
            "--config.model.reinit=contrast_head",
        ),
    ],
)
def test_a_fault_is_named(tiny_run, tmp_path, capsys, mode, flags, message):
    assert tiny_run(NAME, tmp_path, flags, mode) == 2
    assert message in capsys.readouterr().err


def test_a_validation_split_of_one_image_is_refused(tiny_run, dataset, tmp_path, capsys):
    path = dataset([(word, word) for word in WORDS], val=[("a dog", "dog")])
    assert tiny_run(NAME, tmp_path / "run", {"data.path": path}) == 2
    assert "so nothing can be polluted" in capsys.readouterr().err
