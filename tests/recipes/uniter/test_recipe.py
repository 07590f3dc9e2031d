"""The cross-encoder's recipes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.train.predicted import assert_predictions_give_the_scores
from vlp_jax import catalogue
from vlp_jax.data.packing import plan_packs
from vlp_jax.data.streams import PackStream
from vlp_jax.errors import UserError
from vlp_jax.regiontext.packs import lay_out
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.recipe import Training

GOLDEN = Path(__file__).parents[2] / "golden"
HARD = {"negative_size": 5, "hard_neg_size": 2, "examples_per_pack": 3}


def epoch(task):
    stream = PackStream(task, "", 0)
    return [(stream.plan(cursor), stream.load(cursor)) for cursor in stream.first_epoch()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [("uniter_pretrain", {"tasks": {"itm": 1}}), ("uniter_retrieval", {}), ("uniter_retrieval", HARD)],
    ids=["itm", "rank", "hard"],
)
def test_a_pack_scores_as_its_examples_do_alone_and_an_empty_one_adds_nothing(
    tiny_recipe, random_weights, name, overrides
):
    recipe, _ = tiny_recipe(overrides | {"model.layers": 2, "model.dropout": 0}, name)
    (source,), weights = recipe.sources(), random_weights(recipe.model)
    (plan, pack), shape = epoch(source.task)[0], source.task.shape

    def total(params, pack):
        outcome = recipe.objectives[source.objective].loss(params, pack, Training(1, jax.random.key(0)))
        return sum(term.total for term in outcome.terms.values())

    run, alone = jax.jit(jax.value_and_grad(total)), []
    for i, group in enumerate(np.array(source.task.sample(plan, None)).reshape(plan.examples, -1)):
        (placement,) = plan_packs({"joint": plan.drawn["joint"][i : i + 1]}, shape)
        alone.append(run(weights, lay_out(list(group), placement.starts, shape)))
    assert len(alone) > 1
    expected = jax.tree.map(lambda *parts: sum(map(np.asarray, parts)), *alone)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), run(weights, pack), expected)
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(run(weights, jax.tree.map(np.zeros_like, pack))))


@pytest.mark.parametrize("images", [2, 30])
@pytest.mark.parametrize(("overrides", "positives"), [({"negative_size": 3}, [0]), (HARD, [0, 6])])
def test_sampled_negatives_never_share_the_positives_image(tiny_recipe, make_dataset, images, overrides, positives):
    task = tiny_recipe(overrides | {"data.path": make_dataset(train=images)}, "uniter_retrieval")[0].sources()[0].task
    for plan, pack in epoch(task):
        image, described = (pack[key][pack["real"]].reshape(plan.examples, -1) for key in ("image", "described"))
        assert ((image == described) == np.isin(np.arange(image.shape[1]), positives)).all()
        keeps_caption, keeps_image = plan.drawn["item"] == plan.drawn["item"][:, :1], image == image[:, :1]
        assert (keeps_caption | keeps_image).all() and (keeps_caption.sum(1) == keeps_image.sum(1)).all()


def test_itm_mismatches_its_share_of_the_captions(tiny_recipe, make_dataset):
    settings = {"tasks": {"itm": 1}, "itm_neg_prob": 0.3, "data.path": make_dataset(train=2)}
    task = tiny_recipe(settings, "uniter_pretrain")[0].sources()[0].task
    captions, images = task.choose(np.zeros(4000, int), np.random.default_rng(0))
    assert np.mean(task.pairs.caption_images[captions] != images) == pytest.approx(0.3, abs=0.025)
    with pytest.raises(UserError, match="no negatives"):
        tiny_recipe({"data.path": make_dataset(train=1)}, "uniter_pretrain")[0].sources()


def test_mrm_nce_hides_keeps_or_swaps_and_takes_negatives_from_outside_the_pack(tiny_recipe, make_dataset):
    settings = {"tasks": {"mrm-nce": 1}, "mrm_prob": 0.9, "neg_size": 9, "data.path": make_dataset(train=150)}
    fates = []
    for _, pack in epoch(tiny_recipe(settings, "uniter_pretrain")[0].sources()[0].task):
        stream, nce, real = pack["joint"], pack["nce"], pack["scored"]["real"]
        slots, negatives = stream["scored"][real], {row.tobytes() for row in nce["negatives"][nce["real_negatives"]]}
        own = {row.tobytes() for row in (*nce["targets"][real], *stream["features"][nce["unscored"]])}
        assert negatives and not negatives & own
        swapped = [row.tobytes() in negatives for row in stream["features"][slots]]
        fates += zip(stream["hidden"][slots], swapped, strict=True)
    assert np.mean(fates, 0) == pytest.approx([0.8, 0.1], abs=0.03)


def test_starting_weights(tiny_settings, tiny_model):
    def start(name, overrides):
        return catalogue.recipes()[name].starting_model(tiny_settings(overrides, name)).weights

    pretrained, tuned = (tiny_model(name, {"model.layers": 2}) for name in ("uniter_pretrain", "uniter_retrieval"))
    weights = start("uniter_retrieval", {"init": pretrained})
    np.testing.assert_array_equal(weights["rank_head/kernel"][:, 0], weights["itm_head/kernel"][:, 1])
    assert any("layer_0" in path for path in weights)
    assert not any("layer_1" in path for path in weights)  # The tiny settings ask for one block.
    kept = start("uniter_retrieval", {"init": tuned})["rank_head/kernel"]
    np.testing.assert_array_equal(kept, load_model(tuned, catalogue.families()).weights["rank_head/kernel"])
    bert = {"init": str(GOLDEN / "lightningdot/checkpoints/bert_gamma_beta.pt"), "model": {}}
    weights = start("uniter_pretrain", bert | {"tokenizer": str(GOLDEN / "uniter/data/vocab.txt")})
    assert "mlm_head/bias" in weights and not any("regions" in path for path in weights)
    with pytest.raises(UserError, match=r"has 2\. Lower it"):
        start("uniter_pretrain", {"init": tuned, "model.layers": 3})


@pytest.mark.slow
def test_from_the_originals_checkpoint_and_mixed_stores_to_a_fine_tuned_ranker(tiny_run, tmp_path, capsys):
    stores = GOLDEN / "uniter" / "data"
    data = {"data.path": stores, "eval_split": "train", "model": {"heads": 4}, "tokenizer": stores / "vocab.txt"}
    more = {"all": {"path": f"{stores}/txt.db:{stores}/img_all", "tasks": {"mrm_nce": 2}}}
    start = {"init": GOLDEN / "uniter/checkpoints/model_step_10.pt", "tasks": {"itm": 1}, "data.more": more}
    assert tiny_run("uniter_pretrain", tmp_path / "pre", data | start | {"data.workers": 2}) == 0
    logged = json.loads((tmp_path / "pre" / "metrics.jsonl").read_text())
    assert {"train/itm/main/ot", "train/mrm_nce/all/loss", "train/itm/ot_pos", "train/all/mrm_nce/l2"} <= logged.keys()

    data |= {"init": f"{tmp_path / 'pre'}@best"}
    assert tiny_run("uniter_retrieval", tmp_path / "zero", data, "eval") == 0
    assert "mean_recall" in json.loads((tmp_path / "zero" / "eval.json").read_text())["train"]
    assert "random weights" not in capsys.readouterr().err
    assert tiny_run("uniter_retrieval", tmp_path / "tuned", data | HARD | {"eval_candidates": 4}) == 0
    scores = json.loads((tmp_path / "tuned" / "eval.json").read_text())["train"]
    assert (scores["candidates/text_to_image_r5"], scores["candidates/chance_mean_recall"]) == (100, 75)
    tables = [assert_predictions_give_the_scores(tmp_path / name) for name in ("pre", "zero", "tuned")]
    assert tables == [{"itm", "all.mrm_nce"}, {"text_to_image", "image_to_text"}, {"text_to_image"}]
