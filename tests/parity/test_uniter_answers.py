"""VQA, SNLI-VE and NLVR2 against runs of UNITER's own training and inference scripts, on tiny random models.

Each recorded run made five updates. Each update had the same two micro-batches: the 16 training texts within
max_txt_len, in their order.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import vlp_jax
from tests.parity.recorded import Recording, Trainer, close, runner_of, start_training
from vlp_jax import catalogue, cli
from vlp_jax.backbones.uniter.weights import UNITER, key_table
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.packing import Rows, plan_packs
from vlp_jax.data.streams import PackPlan
from vlp_jax.jobs import make_job
from vlp_jax.regiontext.answering.answers import logits_of
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import share_shape
from vlp_jax.train import eval_mode
from vlp_jax.train.distributed.mesh import make_mesh, shard_packs
from vlp_jax.train.pack_runner import means
from vlp_jax.weights.sources import open_checkpoint
from vlp_jax.weights.tables import export_tensors

CASES = ["vqa", "ve", "paired", "paired_attention", "triplet"]


@pytest.fixture
def runs(golden, tmp_path, monkeypatch):
    """The folder of the recorded runs and their stores. A set of goldens without one borrows the repository's."""
    monkeypatch.chdir(tmp_path)
    own = Path(__file__).parents[1] / "golden"
    return next(folder for root in (golden, own) if (folder := root / "uniter" / "answering").is_dir())


def migrated(runs, mode, words):
    """Return the job that `vlp-jax migrate` makes of a command. The runs' paths are relative to their folder."""
    mounts = [f"--mount={path.name}={path}" for path in runs.iterdir()]
    assert cli.main(["migrate", "uniter", "--gpus=1", "--out=mine.py", *mounts, "--", *words.split()]) == 0
    return make_job(mode, "mine.py", {"tokenizer": str(runs / "vocab.txt")}, Path("run"))


def training_job(runs, case, checkpoint):
    script = Recording(runs / case).meta["script"]
    return migrated(runs, "train", f"{script} --config {case}/log/hps.json --checkpoint {checkpoint}")


def recipe_and_weights(job):
    model = job.recipe.starting_model(job.settings)
    return job.recipe(job.settings, model.card), model.weights


def pack_of(task, examples):
    """Return one pack of just these examples, as the task lays it out."""
    share_shape([task], [1], len(task))
    rows = task.shape.streams["joint"]
    task.shape = dataclasses.replace(task.shape, streams={"joint": Rows(2 * len(task), rows.length)})
    drawn = task.draw(examples, None)
    (placement,) = plan_packs(drawn, task.shape)
    np.testing.assert_array_equal(placement.members, np.arange(len(examples)))
    return task.load(PackPlan(drawn, placement.starts), np.random.default_rng(0))


@pytest.mark.parametrize("case", CASES)
def test_logits_loss_and_gradients(runs, case):
    recording = Recording(runs / case)
    recipe, weights = recipe_and_weights(training_job(runs, case, f"{case}/ckpt/model_step_5.pt"))
    pairs = recipe.main.pairs("val", recipe.tokenizer, 100)
    assert [name for name, _ in pairs.captions()] == recording.meta["val_ids"]
    task = recipe.task("answer", Selection(pairs, recipe.tokenizer, 100, cut_captions=True), training=False)
    pack, objective = pack_of(task, np.arange(len(task))), recipe.objectives["answer"]

    checks = Trainer(recording, recipe.model, weights, key_table(recipe.model.config), recipe.parameter_rule)
    checks.check_gradients("val", objective, pack)
    outputs = jax.device_get(jax.jit(lambda weights: objective.loss(weights, pack, None).outputs)(weights))
    targets = recording.case["val.targets"]
    close(outputs["logits"][outputs["real"]], recording.case["val.logits"])
    close(outputs["labels"][outputs["real"]], targets if targets.ndim == 2 else np.eye(2)[targets])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_migrated_run_ends_with_the_originals_weights_and_scores(runs, case):
    recording = Recording(runs / case)
    save_file(load_file(runs / "trunk.safetensors") | recording.under("start."), "start.safetensors")
    recipe, weights = recipe_and_weights(training_job(runs, case, "start.safetensors"))
    (source,) = recipe.sources()
    assert (len(source.task), recipe.settings.examples_per_pack, recipe.settings.packs_per_step) == (16, 8, 2)

    stepper, state, mesh = start_training(
        recipe.model, weights, recipe.parameter_rule, recipe.objectives, recipe.settings, devices=2
    )
    packs = [pack_of(source.task, examples) for examples in np.arange(16).reshape(2, 8)]
    losses = np.reshape(recording.meta["losses"], (-1, 2))
    for loss, grad_norm in zip(losses.mean(1), recording.meta["grad_norms"], strict=True):
        state, report = stepper.steps["answer"](state, shard_packs(packs, mesh))
        close([means(report.outcome)["loss"], report.grad_norm], [loss, grad_norm])

    weights = weights | jax.device_get(state.params)
    ours = export_tensors(weights, key_table(recipe.model.config))
    for name, tensor in open_checkpoint(str(runs / case)).tensors.items():
        is_unread = case == "paired" and "token_type" in name  # Without use_img_type, we need no third type.
        close(ours[name], tensor[:2] if is_unread else tensor, err_msg=name)
    scores = recipe.evaluator("val", selecting=True)(runner_of(weights))
    close([scores["acc"], scores["loss"]], [100 * recording.meta["val_acc"], recording.meta["val_loss"]])


def test_inf_vqa_writes_the_same_answers(runs):
    job = migrated(
        runs, "eval", "inf_vqa.py --txt_db txt_db/vqa_test.db --img_db img_db --output_dir vqa --checkpoint 5"
    )
    eval_mode.evaluate(job.recipe, job.settings, job.workdir, make_mesh(1))
    (results,) = Path("run").rglob("test_results.json")
    assert json.loads(results.read_text()) == Recording(runs / "vqa").meta["test_results"]


@pytest.mark.parametrize("case", ["paired", "paired_attention"])
def test_inf_nlvr2_writes_the_same_answers(runs, case):
    command = f"inf_nlvr2.py --txt_db txt_db/nlvr2_dev.db --img_db img_db --train_dir {case} --ckpt 5 --output_dir ."
    job, recorded = migrated(runs, "eval", command), Recording(runs / case).meta
    scores = eval_mode.evaluate(job.recipe, job.settings, job.workdir, make_mesh(1))
    close([scores["test"]["acc"], scores["test"]["loss"]], [100 * recorded["val_acc"], recorded["val_loss"]])
    (results,) = Path("run").rglob("test_results.csv")
    assert results.read_text().split() == recorded["val_results"]


def test_stores_without_names_are_scored_by_the_models_own_list(runs):
    stores = f"{runs}/txt_db/vqa_devval.db:{runs}/img_db"
    overrides = {"init": str(runs / "vqa"), "tokenizer": str(runs / "vocab.txt"), "data.path": stores}
    job = make_job("eval", "uniter_vqa:base", overrides, Path("run"))
    scores = eval_mode.evaluate(job.recipe, job.settings, job.workdir, make_mesh(1))
    close(scores["val"]["acc"], 100 * Recording(runs / "vqa").meta["val_acc"])


def test_a_stores_numbers_are_not_taken_for_answers_that_are_numbers():
    assert logits_of(["2", "0"], ["yes", "0", "no", "2"], numbering=["0", "1", "2"]).tolist() == [2, 0]


def test_a_vqa_checkpoint_starts_a_ranker(runs, tiny_settings):
    stores = f"{runs}/txt_db/vqa_train.db:{runs}/img_db"
    overrides = {"init": str(runs / "vqa"), "tokenizer": str(runs / "vocab.txt"), "data.path": stores}
    settings = tiny_settings(overrides, "uniter_retrieval")
    model = catalogue.recipes()["uniter_retrieval"].starting_model(settings)
    config = UNITER.config_of(model.card)
    assert config.ranks and not config.answering
    assert model.weights.keys() == {path for path in UNITER.shapes(config) if path.startswith("trunk/")}


def test_a_loaded_run_folder_gives_the_same_probabilities(runs):
    shutil.copytree(runs / "vqa", "theirs")
    shutil.copy(runs / "vocab.txt", "theirs")
    model = vlp_jax.load("theirs")
    pairs = open_corpus(f"{runs}/txt_db/vqa_devval.db:{runs}/img_db").pairs("val", model.tokenizer, 100)
    probabilities = model.probabilities(
        [text for _, text in pairs.captions()], map(pairs.regions, pairs.caption_images)
    )
    close(probabilities, jax.nn.sigmoid(Recording(runs / "vqa").case["val.logits"]))
