"""Oscar's question answering against recorded runs of run_vqa.py and run_gqa.py on the original's files."""

import json

import numpy as np
import pytest

from tests.parity.oscar_runs import Run, load_one_pack
from tests.parity.recorded import close
from vlp_jax.main import main
from vlp_jax.nn.parameters import variables

LOSSES = {"vqa": "bce", "gqa": "softmax"}


@pytest.fixture(scope="module", params=LOSSES)
def run(request, golden):
    return Run(golden, request.param, "oscar_vqa")


@pytest.fixture(scope="module")
def recipe(run):
    return run.recipe({"loss": LOSSES[run.folder.name]})


def all_questions(recipe):
    """Return the whole training split as one pack, which is what each recorded step had."""
    task = recipe.sources()[0].task
    return load_one_pack(task, task.draw(np.arange(len(task)), np.random.default_rng(0)))


def test_the_examples_and_targets_of_the_files_are_the_recorded_ones(run, recipe):
    pack, batch = all_questions(recipe), run.under("batch/")
    run.check_inputs(batch, pack)
    answers = run.meta["answers"]
    targets = batch["labels"] if run.folder.name == "vqa" else np.eye(len(answers))[batch["labels"][:, 0]]
    np.testing.assert_array_equal(pack["answers"]["scores"][pack["real"]], targets)
    assert list(recipe.answering.answers) == answers


def test_logits(run, recipe):
    pack = all_questions(recipe)
    close(recipe.model.apply(variables(recipe.weights), pack, method="answer_logits")[pack["real"]], run.case["logits"])


@pytest.mark.slow
def test_loss_and_gradients(run, recipe):
    run.check_gradients("loss", recipe, all_questions(recipe))


@pytest.mark.slow
def test_the_kl_loss_and_its_gradients(golden):
    run = Run(golden, "vqa", "oscar_vqa")
    recipe = run.recipe({"loss": "kl"})
    run.check_gradients("kl", recipe, all_questions(recipe))


@pytest.mark.slow
def test_trajectory(run, recipe):
    run.check_trajectory(recipe, [all_questions(recipe)] * run.meta["trajectory"]["steps"], devices=1)


def test_a_checkpoint_scores_what_the_original_says(run, tmp_path):
    flags = {"init": run.checkpoint, "data.path": run.folder / "data", "data.workers": 0, "model.max_seq_length": None}
    given = [f"--config.{key}={value}" for key, value in flags.items()]
    assert main(["--config=oscar_vqa:base", "--mode=eval", f"--workdir={tmp_path}", *given]) == 0
    close(json.loads((tmp_path / "eval.json").read_text())["val"]["acc"], 100 * run.meta["score"])
