"""The `small` preset: new parts that start without effect on a frozen CLIP or SigLIP, whose outputs are cached."""

import pickle

import jax
import numpy as np
import optax
import pytest

import vlp_jax
from tests.data.clips.test_source_videos import write_clips
from tests.made_up_clip import write_clip, write_siglip
from vlp_jax.backbones.clip.encoder import ClipEncoder
from vlp_jax.cli import main
from vlp_jax.data.streams import PackStream
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import initialise_missing, shapes_of
from vlp_jax.recipes.clip4mc.model import Clip4mcConfig
from vlp_jax.recipes.clip4mc.recipe import Clip4mcRecipe
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.config import check_settings, read_config
from vlp_jax.train.recipe import bound
from vlp_jax.weights.folder import Model, save_model

WRITERS = {"clip": write_clip, "siglip": write_siglip}
TEXTS = ["a red dog", "the cat is white", "snow"]


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    return {kind: str(write(tmp_path_factory.mktemp(kind))) for kind, write in WRITERS.items()}


@pytest.fixture(scope="module")
def small(starts, make_clips):
    """Makes the overrides of the preset for a tiny model. The frames are not of that model's size."""
    tiny = {"data.path": make_clips(), "examples_per_pack": 8, "model.temporal_heads": 1}
    return lambda kind, **overrides: {"init": starts[kind]} | tiny | overrides


@pytest.fixture(scope="module")
def opened(small):
    """Makes the preset's recipe, and returns it with its model at step 0."""

    def make(kind, **overrides):
        settings = check_settings(Clip4mcRecipe.settings_type, read_config("clip4mc:small", small(kind, **overrides)))
        start = Clip4mcRecipe.starting_model(settings)
        recipe = Clip4mcRecipe(settings, start.card)
        fresh = initialise_missing(recipe.model, start.weights, 0, paths=shapes_of(recipe.model))
        return recipe, Model(start.card, start.weights | jax.device_get(fresh))

    return make


@pytest.fixture(scope="module")
def at_step_0(opened, tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp("start") / kind for kind in WRITERS}
    for kind, folder in folders.items():
        save_model(opened(kind)[1], folder)
    return folders


def frozen_weights(recipe, model):
    return {path: weight for path, weight in model.weights.items() if recipe.parameter_rule(path).frozen}


def first_pack(task):
    stream = PackStream(task, "test", 0)
    return stream.load(next(stream.first_epoch()))


@pytest.mark.parametrize("kind", WRITERS)
def test_at_step_0_a_clip_is_the_mean_of_its_frames(starts, at_step_0, make_clips, write_video, tmp_path, kind):
    frames = np.random.default_rng(0).integers(256, size=(20, 16, 32, 3), dtype="u1")
    video = write_video(tmp_path / "a.mp4", frames)

    def results(name, index):
        model = vlp_jax.load(name)
        reward = model.reward(TEXTS[0], TEXTS[1:])
        hits = model.index(make_clips(), tmp_path / index, splits=["val"]).search(TEXTS[0])
        return {
            "clips": model.embed_clips([video, frames]),
            "texts": model.embed_texts(TEXTS),
            "timeline": model.timeline(video, TEXTS, window=1).scores,
            "rewards": [reward.step(frames[start : start + 2]) for start in range(5)],
            "index": [hit.score for hit in sorted(hits, key=lambda hit: hit.image)],
        }

    plain, ours = results(starts[kind], "plain"), results(at_step_0[kind], "ours")
    for name in plain:
        np.testing.assert_allclose(ours[name], plain[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize(("kind", "layers"), [("siglip", (-2, -1)), ("siglip", (2, 2)), ("clip", (3, 1))])
def test_cached_states_give_the_vectors_of_the_whole_towers(opened, kind, layers):
    recipe, model = opened(kind, video_freeze_layer=layers[0], text_freeze_layer=layers[1])
    task, contrast = recipe.sources()[0].task, recipe.objectives["video_text"].contrast
    frozen = frozen_weights(recipe, model)
    trained = {path: weight for path, weight in model.weights.items() if path not in frozen}
    whole = jax.jit(lambda params, pack: contrast.encode(params, pack, None))(model.weights, first_pack(task))

    recipe.precompute(lambda: frozen)
    pack = first_pack(pickle.loads(pickle.dumps(task)))  # as a worker has it
    cached = jax.jit(lambda params, pack: contrast.encode(params, contrast.advance({}, pack, trained), None))
    assert "frames" not in pack
    for name, vectors in cached(trained, pack).vectors.items():
        np.testing.assert_allclose(vectors, whole.vectors[name], atol=0.01)  # The cache holds bfloat16.


def test_each_frame_and_text_is_encoded_once_for_all_runs(opened, monkeypatch, tmp_path):
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path))
    encoded = {"pictures": [], "texts": []}

    def pictures(self, pixels, real=ClipEncoder.stream_pictures):
        return real(self, (encoded["pictures"].append(picture) or picture for picture in pixels))

    def texts(self, ids, size, real=ClipEncoder.stream_texts):
        encoded["texts"].extend(ids)
        return real(self, ids, size)

    monkeypatch.setattr(ClipEncoder, "stream_pictures", pictures)
    monkeypatch.setattr(ClipEncoder, "stream_texts", texts)
    for layers in (0, 1):
        recipe, model = opened("siglip", **{"model.temporal_layers": layers, "model.frames": 3})
        inputs = recipe.sources()[0].task.inputs
        recipe.precompute(frozen_weights(recipe, model).copy)
    assert len(encoded["pictures"]) == 14 * 3
    assert len(encoded["texts"]) == len({ids.tobytes() for ids in inputs.caption_tokens()})
    np.testing.assert_equal(list(inputs.pictures_from(4)), encoded["pictures"][4:])  # after an interruption


@pytest.mark.slow
def test_a_run_trains_only_the_new_parts_resumes_exactly_and_scores_what_its_model_does(small, tmp_path):
    def fit(name, steps):
        schedule = {"optimizer.decay": "constant", "optimizer.warmup_steps": 0, "optimizer.learning_rate": 0.01}
        overrides = small("siglip", steps=steps, final_checkpoint="last", **schedule, **{"best.patience": 99})
        return vlp_jax.fit("clip4mc:small", overrides, workdir=tmp_path / name, verbose=False)

    def weights(name):
        return load_model(str(tmp_path / name), Clip4mcRecipe.families).weights

    scores = fit("whole", 6)
    fit("resumed", 3)
    assert fit("resumed", 6) == scores
    start, trained = weights("whole@0"), weights("whole")
    np.testing.assert_equal(weights("resumed"), trained)
    changed = {path.partition("/")[0] for path in start if not np.array_equal(start[path], trained[path])}
    assert changed == {"temporal", "video_adapter", "text_adapter", "logit_scale"}

    overrides = small("siglip", init=str(tmp_path / "whole"))
    again = vlp_jax.evaluate("clip4mc:small", overrides, workdir=tmp_path / "scores", verbose=False)
    assert again["val"] == pytest.approx(scores["val"])  # without the cache


def test_the_silent_start_can_learn_the_order_of_frames(opened):
    recipe, model = opened("siglip")
    rng = np.random.default_rng(0)
    drift_D, forwards_D = rng.normal(size=(2, 32)).astype(np.float32)

    def margins(params, scenes_B1D):
        """How much better than its reverse each clip suits the text."""
        features_BTD = scenes_B1D + np.linspace(-0.5, 0.5, 4, dtype=np.float32)[:, None] * drift_D
        encoder = bound(recipe.model, params, None)
        return (encoder.video_vectors(features_BTD) - encoder.video_vectors(features_BTD[:, ::-1])) @ forwards_D

    @jax.jit
    def step(params, state, scenes_B1D):
        grads = jax.grad(lambda params: jax.nn.softplus(-20 * margins(params, scenes_B1D)).mean())(params)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state

    adam = optax.adam(recipe.settings.optimizer.learning_rate)
    params = {path: weight for path, weight in model.weights.items() if path.startswith(("temporal", "video_adapter"))}
    state = adam.init(params)
    new_scenes_B1D, *batches = rng.normal(size=(201, 16, 1, 32)).astype(np.float32)
    assert np.abs(jax.jit(margins)(params, new_scenes_B1D)).max() < 1e-5
    for scenes_B1D in batches:
        params, state = step(params, state, scenes_B1D)
    assert jax.jit(margins)(params, new_scenes_B1D).min() > 1e-3


@pytest.mark.parametrize(("kind", "reason"), [("siglip", "SigLIP's towers"), ("clip", "mean of the frames")])
def test_export_refuses_what_the_original_cannot_run_and_offers_the_towers(
    starts, at_step_0, tmp_path, capsys, kind, reason
):
    export = ["export", str(at_step_0[kind]), "--out", str(tmp_path / "out")]
    assert main(export) == 2 and reason in capsys.readouterr().err
    assert main([*export, "--layout=transformers"]) == 2 and not (tmp_path / "out").exists()
    assert main([*export, "--layout=transformers", "--partial"]) == 0
    towers, plain = (load_model(name, Clip4mcRecipe.families) for name in (str(tmp_path / "out"), starts[kind]))
    assert towers.card.kind == kind
    np.testing.assert_equal(dict(towers.weights), dict(plain.weights))


def test_siglip_refuses_captions_that_are_clips_tokens(opened, golden):
    data = {"data.path": str(golden / "clip4mc" / "data" / "log.json"), "data.channels": "bgr", "data.held_out": 0}
    with pytest.raises(UserError, match="SigLIP cannot read"):
        opened("siglip", **data)


@pytest.mark.parametrize(("separate", "warning"), [(True, "leaves out 1 clips"), (False, "1 of the 2 clips of val")])
def test_videos_that_the_splits_share_are_named_before_training(opened, tmp_path, messages, separate, warning):
    path = write_clips(tmp_path / "a", train=["a_0_1.mp4", "b.mp4", "c.mp4"], val=["a_1_2.mp4", "d.mp4"])
    recipe, _ = opened("siglip", **{"data.path": path, "data.separate_videos": separate})
    recipe.check_inputs(["train", "val"], training=True)
    assert warning in messages.text and "val has only 2 clips" in messages.text
    assert recipe.describe("train").counts["clips"] == 3 - separate


def test_an_index_of_an_earlier_model_still_knows_its_config(opened):
    config = Clip4mcConfig(**vars(opened("clip")[0].model.config.towers))
    assert repr(config).endswith("frames=16, seconds=16.0)")
