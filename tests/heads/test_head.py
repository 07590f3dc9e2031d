"""What a head of one's own learns from, and the mistakes that its author may make."""

import json
import re

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import vlp_jax
from tests.heads.conftest import Pretrained
from tests.heads.own_heads import Classifier, fit
from tests.train.runs import entries
from vlp_jax import UserError, cli
from vlp_jax.data.kinds import locate, stored_kind
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.store import Dataset
from vlp_jax.heads.model import HEAD, PREFIX
from vlp_jax.heads.targets import SplitListing, Targets
from vlp_jax.jobs import make_job
from vlp_jax.main import main
from vlp_jax.train.checkpoint.loading import load_model


def variant(**members):
    return type("Mine", (Classifier,), members)


def called(function):
    return variant(__call__=nn.compact(function))


def recipe_of(head, start, tmp_path):
    job = make_job("train", {"recipe": head}, {"init": start.model, "data.path": start.data}, tmp_path)
    return job.recipe(job.settings, job.recipe.starting_model(job.settings).card)


class Counting(Classifier):
    """Its own figure counts the evaluations down, so that the first is the best."""

    maximise = "countdown"

    def target(self, example):
        return None if example.image in ("train3", "val0") or "test" in example.image else int(example.image[-1]) % 3

    def metrics(self, logits, labels):
        EVALUATED.append((logits, labels))
        return {"countdown": -len(EVALUATED)}


EVALUATED = []
COUNTING = {"eval_every": 2, "final_splits": "test", "head_lr_scale": 2}


@pytest.fixture(scope="module")
def run(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("counting")
    fit(Counting, pretrained("uniter"), folder, COUNTING)
    return folder


def test_examples_without_a_target_are_left_out_and_an_own_figure_picks_the_best(run):
    logits, labels = EVALUATED[0]
    assert logits.shape == (12, 3)
    assert labels.tolist() == [number % 3 for number in range(1, 7) for _ in range(2)]
    assert [entry["val/countdown"] for entry in entries(run) if "val/countdown" in entry] == [-1, -2]
    assert load_model(f"{run}@best", [HEAD]).step == 2
    log = (run / "log.txt").read_text()
    assert "2 of the 60 examples in train" in log and "58 examples" in log
    assert list(json.loads((run / "eval.json").read_text())) == ["val"]


def test_a_run_has_a_report(run, tmp_path):
    assert cli.main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    assert "countdown" in (tmp_path / "report.html").read_text()


def test_a_run_with_other_targets_is_not_resumed(run, pretrained):
    other = type("Counting", (Counting,), {"target": lambda self, example: Counting.target(self, example) and 1})
    with pytest.raises(UserError, match="the data of head/main has changed"):
        fit(other, pretrained("uniter"), run, COUNTING | {"steps": 6})


def test_a_run_starts_another_with_the_weights_that_fit(run, pretrained, tmp_path, messages):
    settings = {"init": str(run), "data.path": pretrained("uniter").data, "model.classes": 4}
    job = make_job("train", {"recipe": Classifier}, settings, tmp_path)
    kept, trained = job.recipe.starting_model(job.settings).weights, load_model(str(run), [HEAD]).weights
    assert trained.keys() - kept.keys() == {f"{PREFIX}Dense_0/kernel", f"{PREFIX}Dense_0/bias"}
    assert all(np.array_equal(weight, trained[path]) for path, weight in kept.items())
    assert "so those start afresh" in messages.text


def test_the_head_has_a_rate_of_its_own_and_is_never_below_a_frozen_layer(pretrained, tmp_path):
    start = pretrained("uniter")
    settings = {"init": start.model, "data.path": start.data, "head_lr_scale": 10, "optimizer.freeze_below": 99}
    job = make_job("train", {"recipe": Classifier}, settings, tmp_path)
    recipe = job.recipe(job.settings, job.recipe.starting_model(job.settings).card)
    of_head, of_trunk = map(recipe.parameter_rule, (f"{PREFIX}layer_0/kernel", "trunk/pooler/kernel"))
    assert (of_head.rate_scale, of_trunk.rate_scale) == (10, 1)
    assert of_trunk.layer < 99 <= of_head.layer


def test_a_stored_model_needs_its_head_from_the_caller(run, pretrained, capsys):
    with pytest.raises(UserError, match=re.escape(f'vlp_jax.load("{run}", head=Counting)')):
        vlp_jax.load(run)
    assert cli.main(["predict", str(run), "--text", "a dog"]) == 2
    assert "never holds code" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Mine does not fit .* trained with the head Counting: they differ at"):
        vlp_jax.load(run, head=called(lambda self, features: nn.Dense(2)(features.pooled)))
    with pytest.raises(UserError, match='and inputs = "both"'):
        vlp_jax.load(run, head=variant(inputs="text"))
    with pytest.raises(UserError, match="is not a run with a head of your own"):
        vlp_jax.load(pretrained("uniter").model, head=Counting)
    with pytest.raises(UserError, match=r"is not a subclass of vlp_jax\.Head"):
        vlp_jax.load(run, head=nn.Dense)


def test_a_config_file_may_hold_the_head(pretrained, tmp_path, capsys):
    start = pretrained("uniter")
    (tmp_path / "mine.py").write_text(
        "from tests.heads.own_heads import Classifier\n\n"
        f"def get_config():\n    return {{'recipe': Classifier, 'init': {start.model!r}}}\n"
    )
    flags = [f"--config={tmp_path / 'mine.py'}", f"--config.data.path={start.data}", f"--workdir={tmp_path / 'run'}"]
    assert main([*flags, "--config.model.clases=4"]) == 2
    assert "config.model.clases is not a field of Classifier. Did you mean classes?" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["uniter_pretrain", "clip"])
def test_a_target_gets_the_data_sets_own_labels(recipe, tiny_model, tmp_path):
    seen = []

    def target(self, example):
        seen.append((example.id, example.text, example.answers))
        return 0

    start = Pretrained(tiny_model(recipe, {"data.path": "demo:questions"}), "demo:questions")
    recipe_of(variant(target=target), start, tmp_path).evaluator("val", selecting=True)
    data = Dataset(locate("demo:questions"))
    stored = zip(data.split("val").captions(), stored_kind(data).labels(data.split("val")), strict=True)
    assert seen == [(*caption, label.scores) for caption, label in stored]


def test_a_picture_alone_comes_with_its_first_text_and_a_missing_label_leaves_an_example_out():
    labels = [Label({"no": 0.3, "yes": 1.0}), Label({"no": 1.0}), Label(None), Label({})]
    texts = [(f"q{number}", "is it?") for number in range(4)]
    listing = SplitListing(["a.jpg", "b.jpg", "c.jpg"], np.array([2, 2, 0, 0]), texts, labels)
    assert [example.id for example in listing.examples("pictures")] == ["q2", "", "q0"]
    by_label = Targets.of(listing.examples("both"), lambda example: example.label == "yes", "target", "train")
    assert (by_label.numbers.tolist(), by_label.columns[""].tolist()) == ([0, 1], [True, False])
    by_answers = Targets.of(listing.examples("both"), lambda example: example.answers.get("no", 0), "target", "train")
    assert by_answers.columns[""].tolist() == pytest.approx([0.3, 1, 0])
    with pytest.raises(UserError, match="q0 is about two pictures"):
        SplitListing(["a.jpg", "b.jpg"], np.array([0]), texts[:1], [Label({"yes": 1}, "", 1)]).examples("both")


def test_a_target_sees_one_spelling_of_each_answer():
    labels = [Label({"Yes": 1.0}), Label({"YES": 1.0, "No": 0.6, "yes": 0.3})]
    examples = SplitListing(["a.jpg"], np.array([0, 0]), [("q0", "is it?"), ("q1", "is it?")], labels).examples("both")
    assert [(one.label, one.answers) for one in examples] == [("yes", {"yes": 1}), ("yes", {"yes": 1, "no": 0.6})]


def test_a_loss_that_needs_probabilities_is_not_refused(pretrained, tmp_path):
    head = variant(maximise="", loss=lambda self, shares, label: -jnp.log(shares[jnp.arange(len(label)), label]))
    assert recipe_of(head, pretrained("uniter"), tmp_path).sources()


def squared_error(self, logits, label):
    return (logits[:, :1] - label) ** 2


MISTAKES = {
    "Give the class Classifier, not an instance": Classifier(),
    "Head lacks the method __call__": vlp_jax.Head,
    "Mine.inputs is 'image'. Choose from: both, text, pictures": variant(inputs="image"),
    "Mine.loss gives loss the shape (). Return a value for each example": variant(
        loss=lambda self, logits, label: logits.mean()
    ),
    "Mine.loss gives loss the shape (11, 11)": variant(loss=squared_error),
    "Mine.loss fails on the outputs float32[11, 3] and the targets float32[11]": variant(target=lambda self, _: 0.5),
    "must return a dict with the key 'loss'": variant(loss=lambda self, logits, label: {"nll": logits[:, 0]}),
    "by accc, which its loss does not return. Did you mean acc?": variant(maximise="accc"),
    "Mine.maximize would not pick the best checkpoint. Spell it maximise": variant(maximize="acc"),
    "Mine.loss is not finite for the target 3, which the text train7#0 of train7 has in train": variant(
        target=lambda self, example: 3 if example.image == "train7" else 1
    ),
    "Mine.target has no target for the text val0#0 of val0 in val of": variant(
        target=lambda self, example: {"train": 0}[example.image[:5]]
    ),
    "gives no target for any of the 60 examples in train": variant(target=lambda self, example: {}.get(example.image)),
    "Mine.target reads the data set's labels, and train of": variant(target=lambda self, example: example.label),
    "the target 'dog'. Return finite numbers": variant(target=lambda self, example: "dog"),
    "the target nan. Return finite numbers": variant(target=lambda self, example: float("nan")),
    "Give all the same keys and shapes": variant(target=lambda self, example: [0] * len(example.text)),
    "do not fit in 32 bits": variant(target=lambda self, example: 2**40),
    "Choose one, such as features.pooled": called(lambda self, features: nn.Dense(3)(features)),
    "Mine returns (16,) for 11 examples": called(lambda self, features: features.pooled.mean(0)),
    "depend on the number of tokens": called(lambda self, features: nn.Dense(3)(features.tokens.reshape(11, -1))),
    "Mine keeps batch_stats": called(lambda self, features: nn.BatchNorm(False)(features.pooled)),
    "other parameters in training": called(
        lambda self, features: nn.Dense(3)(features.pooled) if self.training else features.pooled
    ),
    'reads features.regions, but has inputs = "text"': variant(
        inputs="text", __call__=lambda self, features: jnp.mean(features.regions, 1)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_the_head_is_explained_before_training(message, pretrained, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        fit(MISTAKES[message], pretrained("uniter"), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_model_and_data_that_do_not_suit_are_refused(pretrained, make_dataset, tmp_path):
    uniter, clip = pretrained("uniter"), pretrained("clip")
    starts = {
        "needs a pretrained model under it": Pretrained("", uniter.data),
        "is of the kind mabsa, which cannot take a head of your own": pretrained("mabsa"),
        'reads only text. Give the head inputs = "text"': pretrained("roberta"),
        "reads features from random, but .* has features from other": Pretrained(
            uniter.model, make_dataset(kind="other")
        ),
        "has 24-wide features": Pretrained(uniter.model, make_dataset(width=24)),
        "so it has no regions, and this model reads regions": Pretrained(uniter.model, clip.data),
        "was made without pictures, and this model reads them": Pretrained(clip.model, uniter.data),
        "not clips": Pretrained(pretrained("clip4mc").model, clip.data),
    }
    for message, start in starts.items():
        with pytest.raises(UserError, match=message):
            fit(Classifier, start, tmp_path)
