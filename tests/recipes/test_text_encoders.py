"""Every system starts from BERT's relatives, `auto` follows the captions' language, and captions are sentences."""

import json
import types

import numpy as np
import pytest

import vlp_jax
from tests.data.test_scripts import ENGLISH
from tests.data.tokenizers.test_spelling import CAPTIONS, FLICKR
from tests.made_up_encoders import byte_level, encoder_folder, saved, unigram
from tests.recipes.test_inputs import BOX, CAPTION_RECIPES, TRAINING, started
from vlp_jax import catalogue
from vlp_jax.data.captions.kind import KIND
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import StoredExample
from vlp_jax.data.tokenizers.wordpiece import WordPiece, learn_word_pieces
from vlp_jax.errors import UserError
from vlp_jax.metrics.captions import caption_scores
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.train import starting
from vlp_jax.train.config import read_config

LANGUAGES = ["french", "german", "russian", "chinese"]
ALL_TEXTS = [*FLICKR, *(text for language in LANGUAGES for text in CAPTIONS[language])]


def regions(number):
    return Regions(np.eye(8)[number][None], BOX, np.full((1, 2), 0.5))


@pytest.fixture
def data(tmp_path_factory):
    """Writes a data set in which an image's features say which of the texts is its caption."""

    def write(texts):
        out = tmp_path_factory.mktemp("data") / "set"
        splits = {}
        for split, copies in {"train": 8, "val": 1}.items():
            named = [(f"{split}{copy}-{n}", n) for copy in range(copies) for n in range(len(texts))]
            splits[split] = [StoredExample(name, regions(n), {name: texts[n]}) for name, n in named]
        KIND.write(out, FeatureInfo("made-up", 8, 2), splits)
        return str(out)

    return write


@pytest.fixture
def encoders(tmp_path, monkeypatch):
    """Puts tiny encoders in the place of the two that `auto` chooses from, and returns their tokenisers."""
    words = [word for word in learn_word_pieces(FLICKR).vocab if word.isascii() and word not in ENGLISH.ids]
    english = WordPiece((*ENGLISH.vocab, *words), lowercase=True)
    multilingual = saved(unigram(ALL_TEXTS), tmp_path / "hub")
    monkeypatch.setattr(starting, "ENGLISH_ENCODER", encoder_folder(tmp_path / "english", english))
    monkeypatch.setattr(starting, "MULTILINGUAL_ENCODER", encoder_folder(tmp_path / "multilingual", multilingual))
    return english, multilingual


@pytest.mark.parametrize("name", [*CAPTION_RECIPES, "affection"])
@pytest.mark.parametrize(("model_type", "make"), [("roberta", byte_level), ("distilbert", unigram)])
def test_every_system_starts_from_a_relative(name, model_type, make, tiny_settings, tmp_path):
    tokenizer = saved(make(FLICKR), tmp_path / "hub")
    settings = tiny_settings({"init": encoder_folder(tmp_path / "encoder", tokenizer, model_type)}, name)
    recipe_type = catalogue.recipes()[name]
    model = recipe_type.starting_model(settings)
    recipe = recipe_type(settings, model.card)
    recipe.check_inputs(TRAINING, training=True)
    assert all(len(source.task) for source in recipe.sources())
    assert recipe.tokenizer == tokenizer
    shapes = shapes_of(recipe.model)
    assert all(shapes[path].shape == weight.shape for path, weight in model.weights.items())
    assert [len(weight) for path, weight in model.weights.items() if path.endswith("embeddings/types")] == [2]


@pytest.mark.parametrize("name", CAPTION_RECIPES)
def test_small_presets_choose_their_encoder_by_the_captions(name, data, encoders, messages):
    key = "init" if name.startswith(("uniter", "oscar")) else "model.text.init"
    small = read_config(f"{name}:small", {})
    assert (small["init"] or small["model"]["text"]["init"]) == "auto"
    options = {key: "auto"} | ({} if key == "init" else {"model.image.width": None})
    for texts, tokenizer in zip((FLICKR[:-1], CAPTIONS["russian"]), encoders, strict=True):
        recipe, _ = started(name, data(texts), **options)
        recipe.check_inputs(TRAINING, training=True)
        assert recipe.tokenizer == tokenizer
    assert "since the English encoder does not suit the texts: it does not know 100%" in messages.text


def test_an_encoder_that_is_named_is_never_swapped(data, encoders):
    recipe, _ = started("uniter_retrieval", data(CAPTIONS["russian"]), init=starting.ENGLISH_ENCODER)
    with pytest.raises(UserError, match="cannot hold the texts"):
        recipe.check_inputs(TRAINING, training=True)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("texts", "is_english"),
    [
        (FLICKR, True),
        (["A skateboarder grinds a handrail", "Chickadee on a birdfeeder", "red sneakers", "two storage tanks"], True),
        (["Un chien court dans la neige.", "Deux enfants jouent au ballon.", "Une femme sur un banc."], False),
        (["Ein Hund rennt durch den Schnee.", "Zwei Kinder spielen Ball.", "Ein Mann in einem Boot."], False),
        (["Un perro corre por la nieve.", "Dos personas en la playa.", "Un hombre con una camisa roja."], False),
        (["Een hond rent door de sneeuw.", "Twee kinderen spelen buiten.", "Een man is aan het werk."], False),
    ],
)
def test_languages_that_english_pieces_can_spell_are_told_apart(texts, is_english, hub_model):
    english = hub_model(starting.ENGLISH_ENCODER)
    assert (starting.default_encoder([types.SimpleNamespace(texts=lambda _: texts)]) == english) == is_english


@pytest.mark.slow
def test_a_resumed_run_does_not_choose_again(data, encoders, tiny_run, tmp_path, monkeypatch):
    overrides = {"init": "auto", "data.path": data(CAPTIONS["german"]), "steps": 2, "final_splits": "()"}
    assert tiny_run("uniter_retrieval", tmp_path / "run", overrides) == 0
    monkeypatch.delattr(starting, "default_encoder")
    assert tiny_run("uniter_retrieval", tmp_path / "run", overrides) == 0
    assert tiny_run("uniter_retrieval", tmp_path / "run", overrides, mode="eval") == 0


@pytest.mark.slow
@pytest.mark.parametrize("language", ["english", "others"])
def test_a_captioner_writes_sentences_in_the_language_of_its_data(language, data, encoders, tiny_run, tmp_path):
    texts = expected = [text for one in LANGUAGES for text in CAPTIONS[one][:2]]
    if language == "english":
        texts = ["A dog runs through the snow .", "a man sits in Paris", "A girl 's dog swims ."]
        expected = ["A dog runs through the snow.", "A man sits in Paris.", "A girl's dog swims."]
    overrides = {"init": "auto", "data.path": data(texts), "final_splits": "()", "examples_per_pack": 16}
    overrides |= {"model.trim_vocabulary": True, "model.dropout": 0.0, "model.standardise_features": True}
    overrides |= {"steps": 500, "eval_every": 500, "checkpoint_every": 500, "optimizer.learning_rate": 0.02}
    assert tiny_run("oscar_caption", tmp_path / "run", overrides) == 0

    captions = vlp_jax.load(str(tmp_path / "run")).caption([regions(n) for n in range(len(texts))], num_beams=1)
    assert [caption.text for caption in captions] == expected
    predictions = tmp_path / "run" / "predictions"
    rows = map(json.loads, (predictions / "val.captions.jsonl").read_text().splitlines())
    assert [row["caption"] for row in rows] == expected
    coco = [row["caption"] for row in json.loads((predictions / "val_coco_format.json").read_text())]
    cider = json.loads((tmp_path / "run" / "eval.json").read_text())["val"]["CIDEr"]
    assert cider == pytest.approx(caption_scores(coco, [[text] for text in texts])["CIDEr"]) and cider > 9


def test_only_what_people_read_is_respelt_and_shortened(data):
    generator = started("oscar_caption", data(FLICKR), max_gen_length=10)[0].generator
    tokenizer, text = generator.tokenizer, "josé runs through the snow in a red"
    ids = [tokenizer.cls_id, *tokenizer.encoder()([text])[0], tokenizer.sep_id]
    assert generator.written(ids, 1.0) == ("José runs through the snow.", 1.0, text)
    assert generator.written([*ids[:-2], tokenizer.sep_id, tokenizer.pad_id], 1.0).text.endswith("in a.")
    original = started("oscar_caption", data(FLICKR), max_gen_length=10, spacing="original")[0].generator
    assert original.written(ids, 1.0).text == text
