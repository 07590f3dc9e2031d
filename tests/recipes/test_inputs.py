"""What a recipe or a loaded model refuses to read: other scripts, other features, and missing tags or images."""

import re

import numpy as np
import pytest

from tests.data.test_scripts import CAPTIONS, ENGLISH
from vlp_jax import catalogue
from vlp_jax.data.coverage import CHINESE, MULTILINGUAL
from vlp_jax.data.regions import UNNAMED_DETECTOR, FeatureInfo, Regions
from vlp_jax.data.store import DatasetWriter, StoredExample
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.search import Captioner, Retriever
from vlp_jax.train.config import check_settings, read_config
from vlp_jax.weights.folder import Model, save_model

TRAINING = ["train", "val"]
CAPTION_RECIPES = ["pretrain", "retrieval", "uniter_pretrain", "uniter_retrieval", "oscar_caption", "oscar_retrieval"]
BOX = np.array([[0, 0, 1.0, 1.0]])


@pytest.fixture
def data(tmp_path_factory):
    def write(texts=("a dog", "a cat"), kind="one", tags=()):
        out = tmp_path_factory.mktemp("data") / "set"
        writer, regions = DatasetWriter(out, FeatureInfo(kind, 4, 2), "test"), Regions(BOX, BOX, BOX[:, 1:3], tags)
        for split in TRAINING:
            names = [f"{split}{number}" for number in range(6)]
            images = [StoredExample(name, regions, {name: texts[n % len(texts)]}) for n, name in enumerate(names)]
            writer.write_shard(split, 0, images)
        writer.finish(dict.fromkeys(TRAINING, 1))
        return str(out)

    return write


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    ENGLISH.save(folder := tmp_path_factory.mktemp("english"))
    return str(folder)


def started(name, path, card=None, **overrides):
    """The recipe of a demo config, and its model with all weights at zero."""
    settings = check_settings(
        catalogue.recipes()[name].settings_type, read_config(name, {"data.path": path} | overrides)
    )
    card = card or catalogue.recipes()[name].starting_model(settings).card
    recipe = catalogue.recipes()[name](settings, card)
    return recipe, Model(card, {key: np.zeros(one.shape, "f4") for key, one in shapes_of(recipe.model).items()})


@pytest.mark.parametrize("name", CAPTION_RECIPES)
def test_every_recipe_refuses_a_script_that_its_vocabulary_lacks(name, data, english):
    recipe, _ = started(name, data(CAPTIONS["chinese"]), tokenizer=english)
    for splits in (TRAINING, ["val"]):
        with pytest.raises(UserError, match=r"does not know \d+% of their words.*--config\S*\.init=google-bert/"):
            recipe.check_inputs(splits, training=splits == TRAINING)


def test_only_a_captioner_refuses_to_lose_accents(data, english):
    german = data(["ein Mädchen läuft über die Brücke"])
    with pytest.raises(UserError, match=f"mädchen as madchen.*--config.init={MULTILINGUAL}"):
        started("oscar_caption", german, tokenizer=english)[0].check_inputs(TRAINING, training=True)
    started("oscar_retrieval", german, tokenizer=english)[0].check_inputs(TRAINING, training=True)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["retrieval", "oscar_caption"])
def test_the_flags_that_a_refusal_names_are_accepted(name, data, english, hub_model):
    path = data(["一只红色的狗", "两只猫在睡觉"])
    with pytest.raises(UserError, match=hub_model(CHINESE)) as refusal:
        started(name, path, tokenizer=english)[0].check_inputs(TRAINING, training=True)
    flags = {key: None if v == "None" else v for key, v in re.findall(r"--config\.(\S+?)=(\S*)", str(refusal.value))}
    started(name, path, **{"tokenizer": english} | flags)[0].check_inputs(TRAINING, training=True)


@pytest.mark.parametrize("language", CAPTIONS)
def test_a_trimmed_captioner_can_write_its_captions(language, data):
    texts = CAPTIONS[language]
    recipe, _ = started("oscar_caption", data(texts), **{"model.trim_vocabulary": True})
    encoded = recipe.tokenizer.encoder()(texts)
    assert [recipe.generator.text(ids) for ids in encoded] == texts
    assert recipe.lengths.generated >= 2 + max(map(len, encoded))


def test_the_originals_spacing_is_a_setting(data):
    texts = ["they do not wear t-shirts.", "一只狗。"]
    recipe, _ = started("oscar_caption", data(texts), spacing="original")
    written = [recipe.generator.text(ids) for ids in recipe.tokenizer.encoder()(texts)]
    assert written == ["they don't wear t - shirts.", "一只狗。"]


def test_self_critical_training_needs_room_for_the_captions(data):
    path = data(["一只红色的狗在雪地里追着一个蓝色的球跑"])
    card = started("oscar_caption", path)[1].card
    with pytest.raises(UserError, match=r"do not fit in config\.max_gen_length=14"):
        started("oscar_scst", path, card, init="trained")[0].check_inputs(TRAINING, training=True)
    started("oscar_scst", path, card, init="trained", max_gen_length=None)[0].check_inputs(TRAINING, training=True)


@pytest.mark.parametrize("name", catalogue.recipes())
def test_every_demo_accepts_its_own_data(name):
    recipe, _ = started(name, read_config(name, {})["data"]["path"])
    recipe.check_inputs(TRAINING, training=True)
    assert min(recipe.describe("val").counts.values()) >= 20


@pytest.mark.parametrize("name", ["pretrain", "retrieval", "uniter_pretrain", "uniter_retrieval"])
def test_long_captions_are_cut_and_the_base_preset_drops_them(name, data, messages):
    path = data(["a dog " * 50, "a cat " * 50, "a bird"])
    assert {len(source.task) for source in started(name, path)[0].sources()} == {6}
    assert "4 captions have over 60 word pieces and are cut to that length" in messages.text
    published = {"data.long_captions": read_config(f"{name}:base", {})["data"]["long_captions"]}
    path = data(["a dog " * 50, "a cat", "a bird"])
    assert {len(source.task) for source in started(name, path, **published)[0].sources()} == {4}


@pytest.mark.parametrize("name", CAPTION_RECIPES)
def test_other_features_are_not_scored_but_can_be_fine_tuned_on(name, data, tmp_path):
    model, other = started(name, data())[1], data(kind="another")
    with pytest.raises(UserError, match=r"reads features from one, but .* from another.*--features-name 'one'"):
        started(name, other, model.card)[0].check_inputs(["val"], training=False)
    save_model(model, tmp_path / "model")
    recipe, tuned = started(name, other, init=str(tmp_path / "model"))
    recipe.check_inputs(TRAINING, training=True)
    assert tuned.card.features.kind == "another"


def test_other_features_are_not_indexed(data, tmp_path):
    model = Retriever("MODEL", started("retrieval", data())[1])
    with pytest.raises(UserError, match="MODEL reads features from one"):
        model.index(data(kind="another"), tmp_path / "index")


def detected(detector, seed, count=15):
    """Random images of a detector whose features each have a mean of their own."""
    means_D, rng = np.random.default_rng(detector).normal(size=256), np.random.default_rng(seed)
    return [Regions((means_D + rng.normal(size=(1, 256))).clip(min=0), BOX) for _ in range(count)]


@pytest.mark.parametrize("seed", range(10, 15))
def test_detectors_without_a_name_are_told_apart_by_their_features(seed):
    unnamed = FeatureInfo(UNNAMED_DETECTOR, 256, 0)
    trained_on = unnamed.with_means(detected(0, seed))
    trained_on.require_like(unnamed.with_means(detected(0, seed + 10)), "MODEL", "DATA")
    with pytest.raises(UserError, match="DATA has features from another one"):
        trained_on.require_like(unnamed.with_means(detected(seed, 5)), "MODEL", "DATA")
    assert trained_on.could_have_made(detected(0, 5))
    assert not trained_on.could_have_made(detected(seed, 5))


def test_features_without_telling_means_are_taken_on_trust():
    unnamed, rng = FeatureInfo(UNNAMED_DETECTOR, 256, 0), np.random.default_rng(0)
    assert unnamed.with_means([Regions(rng.normal(size=(1, 256)), BOX) for _ in range(15)]) == unnamed
    assert unnamed.with_means(detected(0, 1)).is_like(unnamed)


def test_a_model_that_was_trained_with_tags_is_not_run_without(data, tmp_path):
    model, untagged = started("oscar_caption", data(tags=("dog",)))[1], data()
    with pytest.raises(UserError, match=r"tags, and val of .* has none.*add_od_labels=False"):
        started("oscar_caption", untagged, model.card)[0].check_inputs(["val"], training=False)
    started("oscar_caption", untagged, model.card, **{"model.add_od_labels": False})[0].check_inputs(
        ["val"], training=False
    )
    np.savez(tmp_path / "bare.npz", features=BOX, boxes=BOX)
    with pytest.raises(UserError, match=r"tags, and .*bare\.npz has none"):
        Captioner("MODEL", model).caption([tmp_path / "bare.npz"])

    recipe, never_tagged = started("oscar_caption", untagged)
    recipe.check_inputs(["val"], training=False)
    assert OSCAR.config_of(never_tagged.card).lengths.tags


def test_a_model_that_was_trained_with_images_is_scored_without_only_if_asked(make_posts, tmp_path):
    card = started("mabsa_finetune", make_posts())[1].card
    (tmp_path / "val.json").write_text('[{"words": ["a", "dog"], "aspects": []}]')
    with pytest.raises(UserError, match=r"has none.*--config\.text_only=True"):
        started("mabsa_finetune", str(tmp_path), card)[0].check_inputs(["val"], training=False)
    started("mabsa_finetune", str(tmp_path), card, text_only=True)[0].check_inputs(["val"], training=False)
