"""How LightningDOT's two towers start from one model, from two, or from none."""

from pathlib import Path

import numpy as np
import pytest

from vlp_jax import catalogue
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import complete, parts_of, shapes_of
from vlp_jax.recipes.lightningdot.recipe import Pretrain
from vlp_jax.train.checkpoint.loading import load_model

GOLDEN = Path(__file__).parents[2] / "golden"
TWO_TOWERS, BERT, UNITER = (
    str(GOLDEN / "lightningdot" / "checkpoints" / name)
    for name in ("model_step_10.pt", "bert_gamma_beta.pt", "uniter_bert_prefix.pt")
)


@pytest.fixture(scope="module")
def start(tiny_settings):
    def make(overrides):
        given = {"tokenizer": str(GOLDEN / "uniter" / "data" / "vocab.txt"), "model.text": {}, "model.image": {}}
        settings = tiny_settings(given | overrides)
        model = Pretrain.starting_model(settings)
        recipe = Pretrain(settings, model.card)
        return model, recipe.model, parts_of(shapes_of(recipe.model).keys() - model.weights.keys())

    return make


def test_a_whole_model_wins_over_the_towers_own_and_keeps_its_sizes(start):
    model, module, fresh = start({"init": TWO_TOWERS, "model.text.init": UNITER, "model.text.heads": 3})
    assert fresh == []
    assert (module.config.project_dim, module.config.text.heads, module.config.image_token) == (16, 3, 101)
    for path, weight in load_model(TWO_TOWERS, catalogue.families()).weights.items():
        np.testing.assert_array_equal(model.weights[path], weight)


def test_each_tower_takes_its_own_trunk_and_the_heads_are_new(start):
    model, _, fresh = start({"model.text.init": BERT, "model.image.init": BERT})
    heads = ["itm_head", "mlm_head", "mrc_head", "mrfr_head"]
    assert fresh == ["image/projection", "image/trunk/regions", *heads, "text/projection"]
    words = load_model(BERT, catalogue.families()).weights["trunk/embeddings/words"]
    np.testing.assert_array_equal(model.weights["image/trunk/embeddings/words"], words)


def test_uniter_as_init_starts_the_image_tower_and_sizes_a_new_text_tower(start):
    model, module, _ = start({"init": UNITER, "model.text.layers": 1})
    assert {path.split("/")[0] for path in model.weights} == {"image"}
    assert module.config.text.width == module.config.image.width == 16


def test_named_parts_start_afresh(start, make_dataset):
    other = {"init": TWO_TOWERS, "data.path": make_dataset(width=12, classes=5)}
    with pytest.raises(UserError, match=r"--config\.model\.reinit=feature_projection,mrc_head"):
        start(other)
    model, module, fresh = start(other | {"model.reinit": "mrc_head,feature_projection,mlm_head"})
    assert fresh == ["image/trunk/regions", "mlm_head", "mrc_head", "mrfr_head"]
    params = complete(module, model.weights, seed=0)
    assert params["image/trunk/regions/features/kernel"].shape == (12, 24)
    assert np.std(params["image/trunk/regions/features/kernel"]) == pytest.approx(0.02, rel=0.2)
    assert 0.9 < np.abs(params["mlm_head/transform/dense/kernel"]).max() * 24**0.5 <= 1
    geometry = "image/trunk/regions/geometry/kernel"
    np.testing.assert_array_equal(params[geometry], load_model(TWO_TOWERS, catalogue.families()).weights[geometry])


def test_features_of_another_kind_bring_a_warning_unless_their_projection_is_new(start, messages):
    warning = "trained on features from bottom-up-attention, and is fine-tuned on others, from random"
    start({"init": TWO_TOWERS, "model.reinit": "feature_projection"})
    assert warning not in messages.text
    start({"init": TWO_TOWERS})
    assert warning in messages.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.text.init": BERT, "model.image.init": UNITER}, "is 16 wide and the text tower 24"),
        ({"init": BERT, "tokenizer": ""}, "comes without a tokeniser"),
    ],
)
def test_towers_that_do_not_fit(start, overrides, message):
    with pytest.raises(UserError, match=message):
        start(overrides)


def test_sizes_that_do_not_apply_bring_a_warning(start, messages):
    start({"init": TWO_TOWERS, "model.image.layers": 4})
    assert "(layers=2), not those of config.model.image" in messages.text
    assert "Keeping the starting weights' project_dim of 16" in messages.text
    _, module, _ = start({"init": TWO_TOWERS, "model.reinit": "text_projection,image_projection"})
    assert module.config.project_dim == 8


def test_a_detector_is_known_by_its_weights_and_image_size():
    trained = FeatureInfo("hub/name", 4, 2, {"weights_sha256": "a", "size": 384, "max_bb": 100})
    assert trained.is_like(FeatureInfo("a/copy", 4, 2, trained.settings | {"max_bb": 10}))
    with pytest.raises(UserError, match="at 384 pixels, but DATA has features from hub/name at 64 pixels"):
        trained.require_like(FeatureInfo("hub/name", 4, 2, trained.settings | {"size": 64}), "MODEL", "DATA")
