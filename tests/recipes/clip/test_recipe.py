"""The `clip` recipe: its losses, its packs, and its cache of frozen layers."""

import json

import jax
import numpy as np
import pytest
from scipy.special import log_expit, log_softmax

import vlp_jax
from tests.made_up_clip import write_clip, write_siglip
from vlp_jax.backbones.clip.encoder import ClipEncoder
from vlp_jax.data.streams import PackStream
from vlp_jax.errors import UserError
from vlp_jax.recipes.clip.recipe import ClipRecipe
from vlp_jax.train.recipe import Encoded

WRITERS = {"clip": write_clip, "siglip": write_siglip}


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    return {kind: str(write(tmp_path_factory.mktemp(kind))) for kind, write in WRITERS.items()}


@pytest.fixture
def opened(tiny_recipe, starts):
    """Makes a recipe on a pretrained model, and returns it with its weights, and with those that are frozen."""

    def make(kind, **overrides):
        recipe, settings = tiny_recipe({"init": starts[kind]} | overrides, "clip")
        weights = ClipRecipe.starting_model(settings).weights
        return recipe, weights, {path: weights[path] for path in weights if recipe.parameter_rule(path).frozen}

    return make


def packs_of(task):
    stream = PackStream(task, "test", 0)
    return [stream.load(cursor) for cursor in stream.first_epoch()]


def step_loss(recipe, params, image_PD, text_CD, packs=1, **labels):
    vectors = {"image": image_PD, "text": text_CD}
    step = jax.tree.map(lambda rows: jax.numpy.asarray(rows).reshape(packs, -1, *rows.shape[1:]), (vectors, labels))
    compare = recipe.objectives["picture_text"].contrast.compare
    terms = [compare(params, Encoded(*step), number).terms[recipe.settings.loss] for number in range(packs)]
    return sum(term.total for term in terms) / sum(term.count for term in terms)


def unit_vectors(count, seed):
    vectors = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("packs", [1, 3])
@pytest.mark.parametrize(("kind", "loss"), [("clip", "softmax"), ("siglip", "sigmoid"), ("clip", "sigmoid")])
def test_the_losses_are_the_published_ones_over_the_whole_step(opened, kind, loss, packs):
    recipe, weights, _ = opened(kind, loss=loss)
    image, text, ids = unit_vectors(6, 0), unit_vectors(6, 1), np.arange(1, 7)
    scale = np.exp(weights["logit_scale"])
    logits = scale * image @ text.T
    if loss == "softmax":
        expected = -(np.trace(log_softmax(logits, 0)) + np.trace(log_softmax(logits, 1))) / 12
    else:
        expected = -log_expit((2 * np.eye(6) - 1) * (logits + weights.get("logit_bias", -scale / 4))).sum() / 6
    labels = {"picture": ids, "owner": ids, "owner_place": np.arange(6) % (6 // packs)}
    assert step_loss(recipe, weights, image, text, packs, **labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_own_captions_copies_equal_texts_and_padding_are_no_negatives(opened, loss):
    recipe, weights, _ = opened("siglip", loss=loss)
    image, text = unit_vectors(4, 0), unit_vectors(5, 1)
    labels = {  # The second picture is a copy of the first, the third has their text, and the fourth is padding.
        "picture": np.array([1, 1, 3, 0]),
        "owner": np.array([1, 1, 1, 3, 0]),
        "owner_place": np.array([0, 0, 1, 2, 0]),
        "caption_text": np.array([1, 1, 1, 1, 0]),
        "image_texts": np.array([[1], [1], [1], [0]]),
    }
    own = np.exp(weights["logit_scale"]) * (image[[0, 0, 1, 2]] * text[:4]).sum(1) + weights["logit_bias"]
    expected = -log_expit(own).mean() if loss == "sigmoid" else 0
    assert step_loss(recipe, weights, image, text, **labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("most", [1, 2, 5])
def test_an_epoch_has_each_picture_once_with_its_own_captions(opened, most):
    recipe, *_ = opened("clip", **{"data.captions_per_picture": most})
    task = recipe.sources()[0].task
    inputs, seen = task.inputs, []
    for pack in packs_of(task):
        for place, picture in enumerate(pack["picture"][pack["picture"] > 0] - 1):
            own = inputs.tokens["ids"][inputs.caption_texts[inputs.pictures.caption_images == picture]]
            drawn = {*map(tuple, pack["ids"][(pack["owner"] > 0) & (pack["owner_place"] == place)])}
            assert drawn <= {*map(tuple, own)}
            assert len(drawn) == min(most, len(own))
            np.testing.assert_array_equal(pack["pixels"][place], inputs.pixels(picture))
            seen.append(picture)
    assert sorted(seen) == list(range(22))


def test_flips_mirror_some_pictures_and_crops_change_them(opened):
    def first_pack(**data):
        return packs_of(opened("siglip", **{f"data.{key}": data[key] for key in data})[0].sources()[0].task)[0]

    plain, flipped, cropped = (first_pack(**data)["pixels"] for data in ({}, {"flip": True}, {"smallest_crop": 0.3}))
    same, mirrored = ((flipped == other).all((1, 2, 3)) for other in (plain, plain[:, :, ::-1]))
    assert (same ^ mirrored).all() and same.any() and mirrored.any()
    assert (cropped != plain).any((1, 2, 3)).all()


@pytest.mark.parametrize("layer", [1, -2, -1, 9])
@pytest.mark.parametrize("kind", WRITERS)
def test_cached_states_give_the_vectors_of_the_whole_towers(opened, kind, layer):
    freezing = {"image_freeze_layer": layer, "text_freeze_layer": min(layer, 3), "data.patch_share": 0.5}
    recipe, weights, frozen = opened(kind, cache_frozen=True, **freezing)
    task = recipe.sources()[0].task
    contrast = recipe.objectives["picture_text"].contrast
    encode = jax.jit(lambda params, pack: contrast.encode(params, pack, None).vectors)
    whole = encode(weights, packs_of(task)[0])
    recipe.precompute(lambda: frozen)
    pack = packs_of(task)[0]
    assert "pixels" not in pack
    cached = encode({path: weights[path] for path in weights if path not in frozen}, pack)
    for tower, real in (("image", pack["picture"] > 0), ("text", pack["owner"] > 0)):
        np.testing.assert_allclose(cached[tower][real], whole[tower][real], atol=0.01)  # It holds bfloat16.


def test_the_cache_serves_other_runs_but_not_other_weights_or_pictures(opened, make_pictures, monkeypatch, tmp_path):
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path))
    encoded, pictures = [], ClipEncoder.stream_pictures
    monkeypatch.setattr(
        ClipEncoder, "stream_pictures", lambda self, rows: pictures(self, (encoded.append(row) or row for row in rows))
    )

    def pictures_encoded(shift=0, **overrides):
        encoded.clear()
        recipe, _, frozen = opened("siglip", cache_frozen=True, image_freeze_layer=1, **overrides)
        recipe.sources()
        recipe.precompute((frozen | {"image/stem/bias": frozen["image/stem/bias"] + np.float32(shift)}).copy)
        return len(encoded)

    assert pictures_encoded() == 22
    assert pictures_encoded(seed=1, loss="sigmoid") == 0
    assert pictures_encoded(shift=1) == 22
    assert pictures_encoded(**{"data.path": make_pictures(1)}) == 22


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cache_frozen": True, "image_freeze_layer": 1, "data.flip": True}, "cannot be cached"),
        ({"image_freeze_layer": 4, "text_freeze_layer": 4}, "Both towers are frozen"),
        ({"examples_per_pack": 1}, "two pictures"),
    ],
)
def test_settings_that_cannot_work_are_refused(opened, overrides, message):
    with pytest.raises(UserError, match=message):
        opened("clip", **overrides)[0].sources()


def test_a_validation_split_too_small_to_choose_by_is_named_before_training(opened, messages):
    opened("siglip")[0].check_inputs(["train", "val"], training=True)
    assert "val has only 7 pictures" in messages.text


@pytest.mark.slow
def test_a_cached_run_scores_what_its_model_does(tiny_config, starts, tmp_path):
    freezing = {"image_freeze_layer": -2, "text_freeze_layer": -2, "cache_frozen": True, "data.patch_share": 0.5}
    settings = {"init": starts["siglip"], "examples_per_step": 12, "final_checkpoint": "last", "start_share": 0.3}
    overrides = tiny_config(freezing | settings, "clip")
    scores = vlp_jax.fit("clip", overrides, workdir=tmp_path / "run", verbose=False)
    entries = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert entries[0]["step"] == 0 and "val/mean_recall" in entries[0]

    start, trained = (vlp_jax.load(name).model.weights for name in (starts["siglip"], tmp_path / "run"))
    changed = {path.rpartition("/")[0][:13] for path in start if not np.array_equal(start[path], trained[path])}
    assert {part.split("/")[1] for part in changed if part} == {"layer_1", "head"}
    again = vlp_jax.evaluate("clip", overrides | {"init": str(tmp_path / "run")}, workdir=tmp_path / "e", verbose=False)
    assert again["val"] == pytest.approx(scores["val"])
