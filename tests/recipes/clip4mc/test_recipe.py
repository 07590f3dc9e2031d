"""CLIP4MC's recipe: what the recordings do not cover."""

import json

import jax
import numpy as np
import pytest

from vlp_jax.data.streams import PackStream
from vlp_jax.errors import UserError
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.pixeltext.crops import random_box
from vlp_jax.recipes.clip4mc.evaluation import video_encoder, video_text_figures
from vlp_jax.recipes.clip4mc.inputs import ClipInputs
from vlp_jax.recipes.clip4mc.objectives import VideoText
from vlp_jax.recipes.clip4mc.recipe import Clip4mcRecipe
from vlp_jax.recipes.clip4mc.settings import Swap
from vlp_jax.recipes.clip4mc.tasks import VideoTask
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.distributed.mesh import AXIS, make_mesh, shard_packs
from vlp_jax.train.gradients import StepGradient
from vlp_jax.train.optimizers import trainable_rules
from vlp_jax.train.pack_runner import PackRunner, collect
from vlp_jax.train.recipe import Encoded

RECIPE = "clip4mc"


@pytest.mark.slow
def test_a_run_on_the_originals_pickles_resumes_and_is_evaluated(tiny_run, golden, tmp_path, capsys):
    data = {"data.path": golden / "clip4mc" / "data" / "log.json", "data.channels": "BGR", "eval_split": "test"}
    data["data.held_out"] = 0  # There are only two clips to train on.
    options = data | {"loss": "swap", "model.layers": 1, "video_freeze_layer": 2, "examples_per_pack": 2, "steps": 2}
    assert tiny_run(RECIPE, tmp_path, options) == 0
    before = load_model(str(tmp_path), Clip4mcRecipe.families).weights
    assert tiny_run(RECIPE, tmp_path, options | {"steps": 3}) == 0
    assert f"Resuming {tmp_path} after step 2." in capsys.readouterr().out
    after = load_model(str(tmp_path), Clip4mcRecipe.families).weights
    changed = [path for path in before if not np.array_equal(before[path], after[path])]
    assert any(path.startswith("image/head/") for path in changed)
    assert not any(path.startswith(("image/stem/", "image/layer_0/")) for path in changed)  # They are frozen.
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 3 and last["train/skipped_steps"] == 0 and last["test/text_to_video_r5"] == 100
    (tmp_path / "eval.json").unlink()
    assert tiny_run(RECIPE, tmp_path, options, "eval") == 0
    assert json.loads((tmp_path / "eval.json").read_text())["test"]["mean_recall"] == last["test/mean_recall"]


@pytest.mark.parametrize("temporal_layers", [0, 1])
def test_the_demos_twins_differ_only_to_a_model_that_reads_order(tiny_recipe, random_weights, temporal_layers):
    options = {"data.path": "demo:clips", "model.layers": 1, "model.temporal_layers": temporal_layers}
    recipe, _ = tiny_recipe(options, RECIPE)
    clips = recipe.data.split("val")
    np.testing.assert_equal(clips.frames(0, 4), clips.frames(1, 4)[::-1])
    runner = PackRunner(make_mesh(1)).using(random_weights(recipe.model))
    videos = VideoTask(ClipInputs(clips, recipe.tokenizer, recipe.model.config.towers, 4), 6)
    own, backwards = collect(runner, "videos", video_encoder(VideoText(recipe.model)), videos).swapaxes(0, 1)
    np.testing.assert_allclose(own[::2], backwards[1::2], atol=1e-5)
    assert np.allclose(own, backwards, atol=1e-5) == (not temporal_layers)


def test_gradient_caching_runs_the_frozen_layers_once(tiny_recipe):
    def products(layer):
        recipe, settings = tiny_recipe({"video_freeze_layer": layer}, RECIPE)
        (source,), shapes, mesh = recipe.sources(), shapes_of(recipe.model), make_mesh(1)
        trained = tuple(trainable_rules({path: recipe.parameter_rule(path) for path in shapes}, settings.optimizer))
        stream, spec = PackStream(source.task, "", 0), jax.sharding.PartitionSpec
        gradient = StepGradient(recipe.objectives[source.objective], trained, 0, None)
        step = jax.shard_map(gradient, mesh=mesh, in_specs=(spec(), spec(), spec(), spec(AXIS)), out_specs=spec())
        packs = shard_packs([stream.load(next(stream.first_epoch()))] * 2, mesh)
        rows = 6 * 5 * 9  # clips, frames and tokens: only the first block's feed-forward layer sees them all
        return count(jax.make_jaxpr(step)(shapes, 1, 1.0, packs).jaxpr, (rows, 64))

    def count(jaxpr, shape):
        own = sum(eqn.primitive.name == "dot_general" and eqn.outvars[0].aval.shape == shape for eqn in jaxpr.eqns)
        inner = [getattr(value, "jaxpr", value) for eqn in jaxpr.eqns for value in eqn.params.values()]
        return own + sum(count(one, shape) for one in inner if hasattr(one, "eqns"))

    assert products(2) == 1 and products(1) >= 3


def test_captions_of_one_clip_are_not_each_others_negatives(tiny_recipe):
    recipe, _ = tiny_recipe(recipe=RECIPE)
    same = np.float32([[[1, 0], [1, 0], [0, 1], [1, 0]]])
    packs = Encoded({"video": same, "text": same}, {"clip": np.int32([[1, 1, 2, 0]])})
    outcome = VideoText(recipe.model).compare({"logit_scale": np.float32(0)}, packs, 0)
    assert outcome.terms["video"].compute() == pytest.approx((2 * np.log(1 + 1 / np.e) + np.log(1 + 2 / np.e)) / 3)


def test_a_random_swap_is_as_likely_as_the_size_says_and_picks_any_negative():
    rng, rows = np.random.default_rng(0), 12_000
    sizes = np.repeat(np.float32([0, 0.01, 0.03]), rows // 3)
    labels = {"entity_size": sizes, "swap_draw": rng.random((rows, 2)), "target_draw": rng.random((rows, 2))}
    negative = np.tile([True, False, False, True, True], (2, rows, 1))
    targets = np.asarray(VideoText(None, Swap()).targets(labels, np.ones(rows, int), negative))
    np.testing.assert_allclose((targets != 1).reshape(3, -1).mean(1), [0.5, 0.25, 0], atol=0.02)
    np.testing.assert_allclose(
        np.bincount(targets.ravel()) / targets.size, [1 / 12, 0.75, 0, 1 / 12, 1 / 12], atol=0.01
    )


def test_random_boxes_fit_and_have_the_stated_areas_and_shapes():
    rng = np.random.default_rng(0)
    top, left, rows, columns = np.array([random_box(160, 256, 0.2, rng) for _ in range(2000)]).T
    assert min(top) == min(left) == 0 and max(top + rows) == 160 and max(left + columns) == 256
    assert 0.19 < min(rows * columns) / (160 * 256) < 0.21 and 0.74 < min(columns / rows) < max(columns / rows) < 1.35
    assert random_box(16, 4000, 0.2, rng) == (0, 1989, 16, 21)


def test_a_clip_is_found_through_its_best_caption_and_nan_finds_nothing():
    texts, clip_of = np.float32([[1, 0], [1, 0], [0.1, 0.9], [0.2, 0.8]]), np.array([0, 0, 0, 1])
    figures = video_text_figures(texts, np.eye(2, dtype=np.float32), Relevance(clip_of, 2))
    assert (figures["text_to_video_r1"], figures["video_to_text_r1"], figures["video_to_text_mean_rank"]) == (
        75,
        50,
        1.5,
    )
    broken = video_text_figures(np.full((20, 2), np.nan), np.ones((20, 2)), Relevance(np.arange(20), 20))
    assert (broken["mean_recall"], broken["text_to_video_mean_rank"]) == (0, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.patch_size": 5}, "--frame-size 10x15"),
        ({"model.heads": 3}, "does not divide"),
        ({"examples_per_pack": 1}, "two clips to tell apart"),
        ({"model.from_mean": True}, "needs a pretrained model"),
        ({"cache_frozen": True, "video_freeze_layer": 1, "data.crop": True}, "cannot be cached"),
        ({"init": "clip_hf"}, "comes without a tokeniser"),
        ({"init": "motion_2023/CLIP4MC.pt", "model.frames": 4}, "reads 5 to 80 frames"),
        ({"init": "clip_hf", "data.path": "data/log.json", "data.channels": "bgr"}, "clip_0 do not suit the model"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(tiny_recipe, golden, options, message):
    options |= {key: str(golden / "clip4mc" / options[key]) for key in ("init", "data.path") if key in options}
    with pytest.raises(UserError, match=message):
        tiny_recipe(options | {"data.held_out": 0}, RECIPE)[0].sources()
