"""Idiom affection's recipe: what the recordings do not cover."""

import json

import numpy as np
import pytest

from vlp_jax.cli import main
from vlp_jax.data.idioms.idiom import UNLABELLED, Idiom, Use, use_arrays
from vlp_jax.errors import UserError
from vlp_jax.metrics.classes import macro_f1
from vlp_jax.recipes.affection.recipe import AffectionRecipe, class_weights
from vlp_jax.recipes.affection.settings import VARIANTS, Variant
from vlp_jax.recipes.affection.tasks import SelectedUses, context_window
from vlp_jax.train.checkpoint.storage import saved_steps

RECIPE = "affection"


@pytest.fixture(scope="module")
def lexicon(tmp_path_factory):
    """Three idioms in each split, and no passages."""
    folder, moods = tmp_path_factory.mktemp("lexicon"), {"sweet": "positive", "rusty": "negative", "round": "neutral"}
    nouns = {"train": "moon", "val": "goose", "test": "=kettle"}
    rows = [f"{noun} {word},{mood},{split}" for split, noun in nouns.items() for word, mood in moods.items()]
    (folder / "mine.csv").write_text("\n".join(["idiom,sentiment,split", *rows]))
    assert main(["prepare", str(folder / "mine.csv"), "--out", str(folder / "data")]) == 0
    return {"data.path": str(folder / "data"), "model.variant": "max-pooling"}


def test_a_lexicon_smaller_than_a_pack_trains_stops_early_and_closes_with_the_best(tiny_run, lexicon, tmp_path, capsys):
    options = lexicon | {"steps": 500, "eval_every": 5, "best.patience": 10, "keep.last": 1, "examples_per_pack": 64}
    assert tiny_run(RECIPE, tmp_path, options) == 0
    entries = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    best = max(entries, key=lambda entry: entry["val/acc"])
    assert saved_steps(tmp_path) == [best["step"], best["step"] + 15]
    assert entries[-1]["train/loss"] < 0.8 * entries[0]["train/loss"]
    scores = json.loads((tmp_path / "eval.json").read_text())
    assert scores["val"]["loss"] == best["val/loss"] != entries[-1]["val/loss"]
    assert scores["test"]["sentiment/majority_acc"] == pytest.approx(100 / 3)
    assert (
        "0,'=kettle sweet," in (tmp_path / f"predictions/test_affection_results_{best['step']}_rank0.csv").read_text()
    )

    assert tiny_run(RECIPE, tmp_path, options) == 0
    assert capsys.readouterr().out.count("Stopped early") == 2 and saved_steps(tmp_path)[-1] == best["step"] + 15


def test_the_script_of_the_idioms_picks_the_encoder(tiny_recipe, lexicon, golden):
    encoders = {"encoders.chinese": "/nowhere/chinese.pt", "encoders.english": "/nowhere/english.pt"}
    stores = next((golden / "affection/data/txt").glob("*/affection*_train.db"))
    for path, script in ((lexicon["data.path"], "english"), (str(stores), "chinese")):
        with pytest.raises(UserError, match=f"{script}.pt does not exist"):
            tiny_recipe(encoders | {"data.path": path}, RECIPE)


def test_the_masked_view_needs_passages(tiny_recipe, lexicon):
    with pytest.raises(UserError, match=r"has a passage. Prepare the data with --contexts"):
        tiny_recipe(lexicon | {"model.variant": "max-pooling-masked"}, RECIPE)


def test_evaluation_follows_use_context_and_names_a_variant_that_it_cannot(tiny_settings, messages):
    trained = tiny_settings({"model.variant": "compose"}, RECIPE)
    card = AffectionRecipe.starting_model(trained).card
    assert not AffectionRecipe(trained, card).model.config.use_context and "config.model" not in messages.text
    asked = tiny_settings({"model.variant": "max-pooling", "model.use_context": True}, RECIPE)
    config = AffectionRecipe(asked, card).model.config
    assert (config.variant.name, config.use_context) == ("compose", True)
    assert "names the variant max-pooling, but the model is compose" in messages.text
    assert "trained with use_context=False" in messages.text


def test_the_names_and_the_options_agree(tiny_settings):
    def chosen(**options):
        return tiny_settings({f"model.{k}": v for k, v in options.items()}, RECIPE).model.chosen(Variant())

    assert len(VARIANTS) == 13 and all(chosen(variant=f"affection-{name}") == VARIANTS[name] for name in VARIANTS)
    assert chosen(reader="compose", latent=True).name == "compose-masked-latent-idiom"
    assert chosen(variant="coattention-masked", gate=True) == Variant("coattention", True, False, True)
    with pytest.raises(UserError, match="need the masked view"):
        chosen(reader="coattention", masked=False)
    with pytest.raises(UserError, match="Did you mean compose-masked"):
        chosen(variant="compose-mask")


def test_class_weights():
    counts = np.array([6, 0, 2])
    assert class_weights(counts, "original") == (1, 0, 1 / 3)
    assert class_weights(counts, "inverse") == (2 / 3, 0, 2)
    assert class_weights(counts, "none") == (1, 1, 1)


def test_macro_f1_counts_the_classes_that_occur():
    assert macro_f1(np.array([0, 0, 0, 2]), np.array([0, 0, 2, 2])) == pytest.approx(100 * (4 / 5 + 2 / 3) / 2)


def test_the_window_is_the_originals():
    for most in (6, 7, 16, 17):
        for count, at in ((n, p) for n in range(1, 40) for p in range(n)):
            half = most // 2
            late = (max(0, count - most + 2), count) if count - at < half else (at - half + 2, at + half)
            start, end = (0, min(count + 1, most - 2)) if at < half else late
            kept = context_window(np.array(at), np.array(count - at - 1), most)
            assert kept == (at - start, min(end, count) - at - 1), (most, count, at)


def test_the_limit_on_passages_keeps_the_first_or_a_fixed_draw():
    rng, idioms = np.random.default_rng(0), [Idiom(str(n), n, {}, UNLABELLED if n == 4 else "train") for n in range(5)]
    owners = rng.integers(5, size=60)
    uses = use_arrays(Use(f"key{n}", owner, [], [9], []) for n, owner in enumerate(owners))
    first, drawn, again = (SelectedUses.of(idioms, uses, True, False, 3, draw) for draw in (False, True, True))
    assert first.items.tolist() == sorted(n for owner in range(4) for n in np.flatnonzero(owners == owner)[:3])
    assert np.bincount(drawn.idiom_N).tolist() == [3] * 4
    assert drawn.items.tolist() == again.items.tolist() != first.items.tolist()
    assert len(SelectedUses.of(idioms, uses, True, True, None, False)) == 60
