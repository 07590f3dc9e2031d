"""Oscar's pre-training against a recorded run of run_oscarplus_pretrain.py on the original's corpus files."""

import functools

import jax
import numpy as np
import pytest

from tests.parity.oscar_runs import Run, load_one_pack
from tests.parity.recorded import close
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.oscar.pollution import WRONG_SECOND


@pytest.fixture(scope="module")
def run(golden):
    return Run(golden, "pretrain", "oscar_pretrain")


@pytest.fixture(scope="module")
def recipe(run):
    return run.recipe()


def recorded_pack(run, recipe, number):
    """Load a batch's recorded choice of texts from the corpus files, check it, and mask what the original masked."""
    task, batch = recipe.sources()[0].task, run.under(f"batch{number}/")
    captions, encode = range(len(task)), recipe.tokenizer.encoder()
    texts = [
        *(task.pairs.pieces(n).tolist() for n in captions),
        *(task.pairs.second_text(n).tolist() for n in captions),
    ]
    earlier = sum(len(run.case[f"batch{n}/input_ids"]) for n in range(number))
    listed = run.meta["rows"][earlier:][: len(batch["input_ids"])]  # Each is a row's number and the two texts shown.
    rows, *shown = zip(*(row.split("|") for row in listed), strict=True)
    caption_N, second_N = (np.array([texts.index(ids) for ids in encode(list(side))]) for side in shown)
    image_N = task.pairs.caption_images[list(map(int, rows))]
    drawn = task.planned(caption_N, second_N, image_N, batch["next_sentence_label"], np.random.default_rng(0))
    pack = load_one_pack(task, drawn | {"scored": np.zeros(len(rows), int)})

    row_M, place_M = np.nonzero(batch["masked_lm_labels"] != -1)
    true_ids = batch["input_ids"].copy()
    true_ids[row_M, place_M] = batch["masked_lm_labels"][row_M, place_M]
    run.check_inputs(batch | {"input_ids": true_ids}, pack)

    stream, masked = pack["joint"], slice(len(row_M))
    stream["scored"][masked] = slot_M = stream["first"][row_M] + place_M
    pack["labels"][masked], pack["scored"]["real"][masked] = stream["ids"][slot_M], True
    stream["ids"][slot_M] = batch["input_ids"][row_M, place_M]
    return pack


def test_the_examples_of_the_corpus_files_are_the_recorded_ones(run, recipe):
    packs = [recorded_pack(run, recipe, number) for number in range(6)]
    assert {label for pack in packs for label in pack["pollution"]} == {0, 1, 2}


@pytest.mark.parametrize("name", ["vinvl", "oscar", "answers", "captions"])
def test_texts_are_polluted_and_masked_as_often_as_in_the_original(run, name):
    recorded = run.meta["draws"][name]
    recipe = run.recipe(recorded["flags"] | {"model.reinit": "contrast_head"})
    task, classes = recipe.sources()[0].task, recipe.model.config.contrast_classes
    drawn = task.draw(np.arange(60_000) % len(task), np.random.default_rng(0))
    assert classes == recorded["classes"]

    near = functools.partial(np.testing.assert_allclose, atol=0.02)  # four of the recording's standard errors
    near(np.bincount(drawn["pollution"].clip(max=classes - 1)) / 60_000, recorded["label_shares"])
    near((drawn["second"] < len(task)).mean(), recorded["second_is_caption"])
    near(np.isin(drawn["second"] - len(task), task.answered).mean(), recorded["second_is_answer"])
    in_caption_N = drawn["scored"] * drawn["words"] / drawn["maskable"]
    near(in_caption_N.mean(), recorded["masked_in_caption"], atol=0.04)
    near((drawn["scored"] - in_caption_N).mean(), recorded["masked_in_second"], atol=0.03)
    spared_N = drawn["maskable"] == drawn["words"]
    assert (spared_N == (drawn["pollution"] == WRONG_SECOND) & (not task.masks_polluted)).all()


def test_both_heads_give_the_recorded_logits(run, recipe):
    pack = recorded_pack(run, recipe, 0)
    logits = functools.partial(recipe.model.apply, method="pretraining_logits")
    words_MV, contrast_NC = jax.jit(logits)(variables(recipe.weights), pack["joint"])
    close(words_MV[pack["scored"]["real"]], run.case["mlm/logits"])
    close(contrast_NC[pack["real"]], run.case["contrast/logits"])


@pytest.mark.slow
def test_loss_and_gradients(run, recipe):
    figures = run.check_gradients("loss", recipe, recorded_pack(run, recipe, 0))
    close(figures["mlm"], run.case["mlm/loss"])


@pytest.mark.slow
def test_trajectory(run, recipe):
    run.check_trajectory(recipe, [recorded_pack(run, recipe, number) for number in range(6)], devices=2)
