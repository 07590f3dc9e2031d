"""The stored examples that vote beside a network."""

import numpy as np
import pytest

import vlp_jax
from tests.conftest import WORDS
from tests.made_up_encoders import encoder_folder, saved, unigram
from tests.recipes.answering.test_predictor import regions_by_name
from vlp_jax import catalogue, cli
from vlp_jax.backbones.bert.exemplars import direction
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.questions.question import Question
from vlp_jax.nn.parameters import initialise_missing
from vlp_jax.regiontext.answering import exemplars
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.weights.folder import Model, save_model


@pytest.fixture
def starting_model(tiny_settings, tmp_path):
    """Saves the model that a run would start with, and returns its folder."""

    def save(recipe, overrides):
        settings, recipe_type = tiny_settings(overrides, recipe), catalogue.recipes()[recipe]
        start = recipe_type.starting_model(settings)
        fresh = initialise_missing(recipe_type(settings, start.card).model, start.weights, 0)
        save_model(Model(start.card, start.weights | fresh), tmp_path / "start")
        return str(tmp_path / "start")

    return save


def test_the_ridge_is_the_one_that_best_predicts_left_out_examples():
    rng = np.random.default_rng(0)
    x_KD = rng.normal(size=(30, 3))
    kernel_KK = np.exp(-0.2 * ((x_KD[:, None] - x_KD) ** 2).sum(2))
    chosen = set()
    for noise in (0.01, 1):
        target_KA = x_KD[:, :2] + noise * rng.normal(size=(30, 2))

        def solve(ridge, kept_K, target_KA=target_KA):
            return np.linalg.solve(kernel_KK[kept_K][:, kept_K] + ridge * np.eye(kept_K.sum()), target_KA[kept_K])

        def error(ridge, target_KA=target_KA, solve=solve):
            others = ~np.eye(30, dtype=bool)
            return sum(np.sum((kernel_KK[k, o] @ solve(ridge, o) - target_KA[k]) ** 2) for k, o in enumerate(others))

        chosen.add(best := min(exemplars._RIDGES, key=error))
        expected = solve(best, np.ones(30, bool))
        np.testing.assert_allclose(exemplars.ridge_coefficients(kernel_KK, target_KA), expected, atol=1e-8)
    assert len(chosen) == 2


@pytest.mark.parametrize("recipe", ["uniter_vqa", "oscar_vqa"])
def test_exemplars_alone_answer_questions_that_need_the_text_and_the_picture(starting_model, recipe):
    model = vlp_jax.load(starting_model(recipe, {"exemplars.share": 1, "model.init_std": 0.3}))
    test = open_corpus("demo:questions").pairs("val", model.tokenizer, 10)
    texts = [text for _, text in test.captions()]
    images = [test.regions(image) for image in test.caption_images]
    right = [
        answer.text in label.scores for answer, label in zip(model.answer(texts, images), test.labels(), strict=True)
    ]
    assert np.mean(right) > 0.8
    np.testing.assert_allclose(model.probabilities(texts[:5], images[:5]).sum(1), 1, atol=1e-5)


def test_a_choice_gets_one_of_the_answers_that_it_names(starting_model, write_questions):
    things = ["dog", "cat", "ball", "tree", "boat", "fish", "kite", "lamp"]
    train = {}
    for number, (thing, other) in enumerate((a, b) for a in things[:6] for b in things[:6] if a != b):
        train[f"p{number}"] = [
            Question(f"{number}a", f"is it a {thing} or a {other}?", {thing: 1}),
            Question(f"{number}b", f"is it a {thing}?", {"yes": 1}),
            Question(f"{number}c", f"is it a {other}?", {"no": 1}),
        ]
    train["rare"] = [Question("k", "what flies?", {"kite": 1}), Question("l", "what shines? a kite, lamp", {"lamp": 1})]
    data = write_questions({"train": train, "val": {"new": [Question("v", "is it a dog?", {"no": 1})]}})
    model = vlp_jax.load(starting_model("uniter_vqa", {"data.path": data, "exemplars.share": 1}))
    choice, check = model.answer(["is it a kite or a lamp?", "is it a dog?"], [regions_by_name(data)["new"]])
    assert choice.text in ("kite", "lamp")
    assert check.text in ("yes", "no")


def test_a_sample_of_the_examples_gets_a_smaller_share(tiny_recipe, make_questions):
    settings = {"data.path": make_questions(), "exemplars.share": 0.8, "exemplars.most": 6}
    stored = tiny_recipe(settings, "uniter_classify")[0].answering.exemplars
    assert (stored.count, stored.share, stored.pieces) == (6, pytest.approx(0.8 * 6 / 24), ())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["uniter_vqa", "oscar_vqa"])
def test_training_leaves_the_exemplars_as_they_were_fitted_and_export_refuses_them(
    starting_model, tiny_run, make_questions, tmp_path, capsys, recipe
):
    settings = {"data.path": make_questions(), "exemplars.share": 0.5}
    start = load_model(starting_model(recipe, settings), catalogue.families()).weights
    assert tiny_run(recipe, tmp_path / "run", settings) == 0
    trained = load_model(str(tmp_path / "run"), catalogue.families()).weights
    for path in start:
        if path.startswith(("exemplars/", "trunk/embeddings/words")):
            np.testing.assert_array_equal(trained[path], start[path], path)
    assert not np.array_equal(trained["answer_head/output/kernel"], start["answer_head/output/kernel"])

    assert cli.main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "exported")]) == 2
    assert "has exemplars" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["uniter_vqa", "oscar_vqa"])
def test_a_pooling_block_starts_with_even_odds_and_a_pooled_vector_that_follows_the_picture(
    starting_model, make_questions, tmp_path, recipe
):
    encoder = encoder_folder(tmp_path / "encoder", saved(unigram(WORDS), tmp_path / "hub"), "roberta")
    settings = {"data.path": make_questions(), "init": encoder, "pooling_block": True}
    model = load_model(starting_model(recipe, settings), catalogue.families())
    images = list(regions_by_name(make_questions()).values())
    np.testing.assert_allclose(vlp_jax.load(tmp_path / "start").probabilities(["a dog"], images), 1 / 3, atol=1e-6)

    kernel = np.random.default_rng(0).normal(size=model.weights["answer_head/output/kernel"].shape).astype(np.float32)
    save_model(Model(model.card, model.weights | {"answer_head/output/kernel": kernel}), tmp_path / "read")
    assert np.log(vlp_jax.load(tmp_path / "read").probabilities(["a dog"], images)).std(0).max() > 0.2


@pytest.mark.parametrize(
    ("recipe", "text"), [("uniter_classify", ""), ("uniter_classify", "same"), ("uniter_vqa", "what?")]
)
def test_a_text_that_all_examples_share_leaves_the_pictures_to_decide(starting_model, write_questions, recipe, text):
    train = {f"p{n}": [Question(str(n), text, {"rare" if n < 3 else "common": 1})] for n in range(23)}
    data = write_questions({"train": train, "val": train})
    model = vlp_jax.load(starting_model(recipe, {"data.path": data, "exemplars.share": 1}))
    images, texts = list(regions_by_name(data).values()), [text] if text else []
    together = model.probabilities(texts, images)
    np.testing.assert_allclose(model.probabilities(texts, images[:1])[0], together[0], atol=1e-4)
    rare_N = together[:, model.answers.index("rare")]
    assert rare_N[:3].min() > rare_N[3:].max()


def test_offsets_part_two_words_that_look_alike_and_have_opposite_answers():
    rng = np.random.default_rng(0)
    image_K, word_K = np.repeat(np.arange(128), 4), np.tile([0, 0, 1, 1], 128)
    text_KD = direction(1 + 0.3 * rng.normal(size=(512, 16)))
    vectors = {"text": text_KD, "pictures": direction(rng.normal(size=(128, 16)))[image_K]}
    has_piece_KW = np.eye(3, dtype=np.float32)[word_K]
    has_piece_KW[0, 2] = 1
    target_KA = np.eye(2)[word_K ^ rng.integers(2, size=128)[image_K]] - 0.5
    offsets_WD = exemplars._learn_offsets(vectors, has_piece_KW, target_KA, image_K, seed=0)
    assert offsets_WD[0] @ offsets_WD[1] < -0.5 * offsets_WD[0] @ offsets_WD[0] < 0
    assert not offsets_WD[2].any()  # It is too rare.


def test_a_new_run_says_that_it_drops_the_exemplars_of_its_start(starting_model, tiny_recipe, make_questions, messages):
    settings = {"data.path": make_questions(), "exemplars.share": 0.5}
    start = starting_model("uniter_classify", settings)
    assert "are not kept" not in messages.text
    tiny_recipe(settings | {"init": start}, "uniter_classify")
    assert "are not kept" in messages.text
