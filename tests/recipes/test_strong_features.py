"""What lets a model learn from little data on strong features: a shortcut, a dual encoder as teacher, mined lists."""

import collections
import json
import shutil

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import vlp_jax
from tests.made_up_clip import write_clip, write_siglip
from tests.train.predicted import assert_predictions_give_the_scores
from vlp_jax import catalogue, cli
from vlp_jax.data.captions.kind import KIND
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import StoredExample
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.errors import UserError
from vlp_jax.inference.indexing import DualEncoder
from vlp_jax.metrics.retrieval import matrix_recall, unit_vectors
from vlp_jax.nn.shortcut import image_summaries
from vlp_jax.recipes.lightningdot.recipe import Retrieval
from vlp_jax.regiontext import shortcut
from vlp_jax.regiontext.linear_maps import canonical_maps, imitating_map, prototypes
from vlp_jax.regiontext.recipe import regions_to_read
from vlp_jax.regiontext.vectors import SplitVectors
from vlp_jax.search import ClipModel
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.recipe import Training
from vlp_jax.weights.folder import Model, save_model

WORDS = ["dog", "cat", "snow", "red", "green", "blue", "yellow", "purple", "white", "square", "triangle", "diamond"]
RANKERS = ["uniter_retrieval", "oscar_retrieval"]
TRAINING = Training(1, jax.random.key(0))


@pytest.fixture(scope="module")
def telling(tmp_path_factory):
    """A data set in which the mean of an image's regions is a linear function of the three words of its captions."""
    rng, out = np.random.default_rng(0), tmp_path_factory.mktemp("telling") / "set"
    meaning = dict(zip(WORDS, rng.normal(size=(len(WORDS), 20)), strict=True))

    def image(name):
        words = rng.choice(WORDS, 3, replace=False)
        noise = 3 * rng.normal(size=(rng.integers(1, 4), 20))
        features = sum(meaning[word] for word in words) + noise - noise.mean(0)
        captions = {f"{name}#{number}": " ".join(rng.permutation(words)) for number in range(2)}
        return StoredExample(name, Regions(features, np.zeros((len(features), 4)), tags=("dog",)), captions)

    sizes = {"train": 60, "val": 12, "test": 12}
    KIND.write(out, FeatureInfo("made up", 20, 0), {s: [image(f"{s}{n}") for n in range(sizes[s])] for s in sizes})
    return {"data.path": str(out), "model.shortcut": True}


@pytest.fixture(scope="module")
def gridded(tmp_path_factory, picture):
    """Pictures with regions from a SigLIP: the data set's settings, the pictures' folder and that model."""
    folder, rng = tmp_path_factory.mktemp("gridded"), np.random.default_rng(0)
    rows = []
    for number in range(24):
        picture(number).save(folder / f"{number}.png")
        split = "train" if number < 18 else "val"
        rows += [{"image": f"{number}.png", "caption": " ".join(rng.choice(WORDS, 4)), "split": split} for _ in "ab"]
    siglip = str(write_siglip(folder / "siglip"))
    data = vlp_jax.prepare(rows, folder / "set", images=folder, detector=siglip, grid=1, verbose=False)
    return {"data.path": str(data), "model.dropout": 0}, folder, siglip


def scores_of(folder, split="val"):
    return json.loads((folder / "eval.json").read_text())[split]


def weights_of(run):
    return load_model(str(run), catalogue.families()).weights


# The shortcut.


def test_on_much_data_the_maps_find_the_canonical_correlations():
    rng = np.random.default_rng(0)
    shared, correlations = rng.normal(size=(200_000, 3)), np.array([0.9, 0.6, 0.3])
    other = correlations * shared + np.sqrt(1 - correlations**2) * rng.normal(size=shared.shape)
    sides = [x @ np.linalg.qr(rng.normal(size=(3, 3)))[0] * [1, 1.5, 2] + 5 for x in (shared, other)]
    maps = canonical_maps(*sides, np.arange(len(shared)), width=4)
    text, image = (x @ affine.kernel + affine.bias for x, affine in zip(sides, maps, strict=True))
    np.testing.assert_allclose(np.corrcoef(text.T[:3], image.T[:3])[:3, 3:], np.diag(correlations), atol=0.03)
    np.testing.assert_allclose([text.mean(), np.mean(text**2), text[:, 3].std()], [0, 1, 0], atol=1e-3)


def test_a_map_imitates_vectors_that_are_a_linear_function_of_the_summaries():
    rng = np.random.default_rng(0)
    summaries = rng.normal(size=(20_000, 6))
    vectors = summaries @ rng.normal(size=(6, 4)) + 3
    found = imitating_map(summaries, vectors, np.full(4, 3)).directions(summaries)
    assert np.mean(np.sum(found * unit_vectors(vectors - 3), 1)) > 0.99


def test_two_images_suffice_where_the_summaries_are_the_teachers_vectors():
    vectors = unit_vectors(np.random.default_rng(0).normal(size=(9, 8)))
    found = imitating_map(20 * vectors[:2], vectors[:2], vectors.mean(0)).directions(20 * vectors)
    np.testing.assert_allclose(found, unit_vectors(vectors - vectors.mean(0)), atol=1e-5)


def test_summaries_that_do_not_vary_give_finite_maps():
    maps = canonical_maps(np.ones((1, 3)), np.ones((1, 5)), np.zeros(1, int), width=2)
    maps.append(imitating_map(np.ones((1, 3)), np.ones((1, 2)), np.ones(2)))
    assert all(np.isfinite(part).all() for affine in maps for part in affine)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["retrieval", *RANKERS])
def test_a_new_model_knows_at_step_0_what_its_features_know(recipe, telling, tiny_run, tmp_path, capsys):
    settings = telling | {"steps": 1, "best.from_start": True, "optimizer.learning_rate": 10, "final_splits": ""}
    assert tiny_run(recipe, tmp_path / "run", settings) == 0
    start = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert start["step"] == 0 and start["val/text_to_image_r1"] > 70
    assert scores_of(tmp_path / "run")["text_to_image_r1"] == start["val/text_to_image_r1"]  # The step did harm.
    assert cli.main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "exported")]) == 2
    assert "this model has a shortcut" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["retrieval", *RANKERS])
def test_a_trained_start_without_a_shortcut_is_not_given_one(recipe, tiny_model, tiny_settings):
    start = tiny_model(recipe)
    model = catalogue.recipes()[recipe].starting_model(tiny_settings({"init": start, "model.shortcut": True}, recipe))
    jax.tree.map(np.testing.assert_array_equal, dict(model.weights), dict(weights_of(start)))


@pytest.mark.slow
def test_pre_training_matches_from_the_start_and_a_ranker_fits_its_own_shortcut(
    telling, tiny_run, tiny_settings, tmp_path
):
    assert tiny_run("uniter_pretrain", tmp_path, telling | {"steps": 1, "tasks.mrckl": 0, "final_splits": ""}) == 0
    assert scores_of(tmp_path)["itm/acc"] > 0.75
    trained = weights_of(tmp_path)["shortcut/text/kernel"]
    for wanted in (True, False):
        settings = tiny_settings(telling | {"init": str(tmp_path), "model.shortcut": wanted}, "uniter_retrieval")
        weights = catalogue.recipes()["uniter_retrieval"].starting_model(settings).weights
        assert np.array_equal(weights["shortcut/text/kernel"], trained) != wanted


def test_prototypes_are_the_centres_of_clusters():
    rng = np.random.default_rng(0)
    vectors = unit_vectors(np.eye(3, 8).repeat(200, 0) + 0.1 * rng.normal(size=(600, 8)))
    np.testing.assert_allclose(prototypes(vectors, 3), np.eye(3, 8), atol=0.03)
    np.testing.assert_allclose(prototypes(np.eye(1, 8).repeat(5, 0), 2), np.eye(1, 8).repeat(2, 0))  # One finds none.


@pytest.mark.parametrize("pooled", [False, True])
def test_an_image_is_summed_up_by_its_first_region_or_by_all(pooled):
    features = np.random.default_rng(0).normal(size=(8, 4))
    stream = {"features": features, "is_region": np.array([0, 1, 1, 0, 0, 1, 1, 0], bool), "first": np.array([0, 3])}
    expected = features[[1, 5]] + pooled * features[[2, 6]]
    np.testing.assert_allclose(image_summaries(stream, pooled=pooled), 20 * unit_vectors(expected), rtol=1e-4)


def test_only_a_grid_is_cut_down_to_its_whole_picture(gridded, tiny_recipe):
    options = {"model.shortcut": True, "model.read_cells": False}
    grid, detected = (tiny_recipe(data | options, "oscar_retrieval")[0].model.config for data in (gridded[0], {}))
    assert (grid.max_regions, grid.shortcut.pools_regions) == (1, False)
    assert (detected.max_regions, detected.shortcut.pools_regions) == (50, True)


@pytest.mark.parametrize(
    ("grid", "asked", "trained", "read"), [(4, 11, None, 17), (4, 1, None, 1), (16, None, None, 257), (3, 11, 10, 10)]
)
def test_a_grid_is_never_cut_in_part(grid, asked, trained, read, messages):
    assert regions_to_read(FeatureInfo("siglip", 8, 0, {"grid": grid}), asked, trained) == read
    assert "config.data.max_bb" not in messages.text


def test_an_oscar_that_read_only_whole_pictures_reads_all_of_a_detectors_regions(gridded, tiny_model, tiny_recipe):
    start = tiny_model("oscar_caption", gridded[0] | {"model.read_cells": False})
    recipe, _ = tiny_recipe({"init": start, "model.reinit": "feature_projection"}, "oscar_caption")
    assert recipe.model.config.max_regions == 50


def test_a_ranker_with_a_shortcut_keeps_its_vocabulary_on_other_data(telling, tiny_model, tiny_recipe):
    start = tiny_model("oscar_retrieval", {"model.shortcut": True})
    recipe, _ = tiny_recipe(telling | {"init": start, "model.trim_vocabulary": True}, "oscar_retrieval")
    assert recipe.tokenizer == vlp_jax.load(start).tokenizer


def test_a_teacher_reads_only_the_sample_for_the_fit(gridded, tiny_settings, monkeypatch, tmp_path):
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(shortcut, "IMAGES_TO_FIT_ON", 5)
    read, stream_texts = [], ClipModel.stream_texts
    monkeypatch.setattr(
        ClipModel, "stream_texts", lambda model, texts: read.extend(texts) or stream_texts(model, texts)
    )
    options = {"teacher.model": gridded[2], "model.shortcut": True, "model.project_dim": None}
    Retrieval.starting_model(tiny_settings(gridded[0] | options, "retrieval"))
    assert len(read) == 10


@pytest.mark.parametrize("name", RANKERS)
def test_a_new_rankers_score_is_its_cosine_less_the_hubness(name, telling, tiny_settings, random_weights, tmp_path):
    settings, recipe_type = tiny_settings(telling, name), catalogue.recipes()[name]
    start = recipe_type.starting_model(settings)
    recipe = recipe_type(settings, start.card)
    weights = random_weights(recipe.model) | start.weights
    save_model(Model(start.card, weights), tmp_path / "model")
    data = recipe.evaluation_data("val")["main"]
    text, image = SplitVectors(recipe.model, data, 32)(PackRunner(make_mesh()).using(weights))
    image = image[data.pairs.caption_images]
    hubness = sum(
        np.log(np.exp(25 * vectors @ weights[f"shortcut/{other}_prototypes"].T).mean(1))
        for vectors, other in ((text, "regions"), (image, "text"))
    )
    texts, images = [text for _, text in data.pairs.captions()], map(data.pairs.regions, data.pairs.caption_images)
    logits = vlp_jax.load(tmp_path / "model").logits(texts, list(images))
    np.testing.assert_allclose(logits, 25 * np.sum(text * image, 1) - 0.75 * hubness, atol=2e-3)


# A captioner's rescorer.


def test_a_rescorer_puts_first_the_beam_that_names_what_the_image_shows(
    telling, tiny_settings, random_weights, tmp_path
):
    options = {"data.path": telling["data.path"], "model.rescoring_weight": 1000, "max_gen_length": 3}
    settings, recipe_type = tiny_settings(options, "oscar_caption"), catalogue.recipes()["oscar_caption"]
    start = recipe_type.starting_model(settings)
    recipe = recipe_type(settings, start.card)
    weights = random_weights(recipe.model) | start.weights
    is_word = np.isin(start.card.tokenizer.vocab, WORDS)
    save_model(Model(start.card, weights | {"mlm_head/bias": np.float32(30) * is_word}), tmp_path / "model")
    pairs = recipe.evaluation_data("val")["main"].pairs
    shown = [text.split() for _, text in pairs.captions()][::2]
    captions = vlp_jax.load(tmp_path / "model").caption(list(map(pairs.regions, range(12))), num_keep_best=16)
    rescued = 0
    for caption, words in zip(captions, shown, strict=True):  # Each beam is one word, which the model picks at random.
        beams = [caption, *caption.others]
        assert (caption.text.lower() in words) == any(beam.text.lower() in words for beam in beams)
        rescued += caption.text.lower() in words and max(beams, key=lambda beam: beam.conf).text.lower() not in words
    assert rescued >= 3


def test_self_critical_training_keeps_the_rescorer_and_an_export_drops_it(tiny_model, tiny_settings, tmp_path, capsys):
    start = tiny_model("oscar_caption", {"model.rescoring_weight": 3})
    kernel = weights_of(start)["rescorer/text/kernel"]  # It is random, and no fit would give it.
    for recipe, keeps in {"oscar_scst": True, "oscar_caption": False}.items():
        model = catalogue.recipes()[recipe].starting_model(tiny_settings({"init": start}, recipe))
        assert np.array_equal(model.weights["rescorer/text/kernel"], kernel) == keeps
    assert cli.main(["export", start, "--out", str(tmp_path / "exported")]) == 0
    assert "or rescoring, so captions will differ" in capsys.readouterr().err


# A dual encoder as teacher.


def first_pack(recipe):
    """Return the first training pack, with the captions and the names of the images of its pairs."""
    (source,) = recipe.sources()
    recipe.precompute(dict)
    stream, pairs = PackStream(source.task, "", 0), source.task.pairs
    drawn, texts, names = stream.plan(Cursor()).drawn, [text for _, text in pairs.captions()], pairs.image_names()
    return stream.load(Cursor()), [texts[n] for n in drawn["item"].ravel()], [names[m] for m in drawn["image"].ravel()]


@pytest.mark.parametrize("teacher", ["auto", "clip", "lightningdot"])
def test_packs_have_the_teachers_own_logits(teacher, gridded, tiny_recipe, tiny_model, tmp_path, monkeypatch):
    settings, photos, siglip = gridded
    if teacher == "auto":  # The regions hold its vectors of the pictures already.
        monkeypatch.delattr(DualEncoder, "training_images")
    elif teacher == "clip":
        teacher = str(write_clip(tmp_path))
    else:
        teacher = tiny_model("retrieval", settings)
    pack, texts, names = first_pack(tiny_recipe(settings | {"teacher.model": teacher}, "retrieval")[0])
    model = vlp_jax.load(siglip if teacher == "auto" else teacher)
    expected = model.scale * model.embed_texts(texts) @ model.embed_images([photos / name for name in names]).T
    found = (pack["teacher_text"] @ pack["teacher_image"].T)[: len(texts), : len(texts)]
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_teacher_and_its_cache_follow_the_runs_precision_and_not_the_machine(
    gridded, tiny_recipe, tmp_path, monkeypatch
):
    def taught(precision, machine, cache):
        monkeypatch.setenv("VLP_JAX_PRECISION", machine)
        monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path / cache))
        recipe, _ = tiny_recipe(gridded[0] | {"teacher.model": "auto", "precision": precision}, "retrieval")
        return first_pack(recipe)[0]["teacher_text"]

    narrow = taught("bfloat16", machine="float32", cache="shared")
    wide = taught("float32", machine="bfloat16", cache="shared")
    assert not np.array_equal(narrow, wide)
    np.testing.assert_array_equal(wide, taught("float32", machine="float32", cache="empty"))


def test_auto_is_no_teacher_on_other_features(tiny_recipe):
    pack, _, _ = first_pack(tiny_recipe({"teacher.model": "auto"}, "retrieval")[0])
    assert "teacher_text" not in pack


@pytest.mark.parametrize("teacher_recall", [49, 50])
def test_auto_teaches_only_if_it_is_as_good_as_the_shortcut(teacher_recall, gridded, tiny_recipe, monkeypatch):
    recalls = iter([50, teacher_recall])
    monkeypatch.setattr(shortcut, "retrieval_recall", lambda *_: collections.defaultdict(lambda: next(recalls)))
    settings = {"teacher.model": "auto", "model.shortcut": True, "model.project_dim": None}
    recipe, _ = tiny_recipe(gridded[0] | settings, "retrieval")
    pack, _, _ = first_pack(recipe)
    teaches = teacher_recall == 50
    assert ("teacher_text" in pack, "target_text" in pack) == (teaches, teaches)
    assert recipe.model.config.project_dim == (32 if teaches else 256)


def test_a_student_in_its_teachers_space_starts_with_its_image_vectors(gridded, tiny_settings, random_weights):
    overrides = {"teacher": {"model": gridded[2], "imitation": 3}, "model.shortcut": True, "model.project_dim": None}
    settings = tiny_settings(gridded[0] | overrides | {"hard_negatives": 0}, "retrieval")
    start = Retrieval.starting_model(settings)
    recipe = Retrieval(settings, start.card)
    pack, texts, _ = first_pack(recipe)
    outcome = jax.jit(recipe.objectives["itm"].loss)(random_weights(recipe.model) | start.weights, pack, TRAINING)
    np.testing.assert_allclose(outcome.outputs["image"][: len(texts)], pack["target_regions"][: len(texts)], atol=2e-3)
    cosines = np.sum(outcome.outputs["text"] * pack["target_text"], 1)[: len(texts)]
    assert cosines.mean() > 0.5
    assert float(outcome.terms["imitation"].compute()) == pytest.approx(3 * float(1 - cosines.mean()), abs=1e-3)


def divergence(student, teacher, temperature):
    student, teacher = (log_softmax(scores / temperature, -1) for scores in (student, teacher))
    return temperature**2 * np.sum(np.exp(teacher) * (teacher - student), -1).mean()


def test_the_towers_learn_the_teachers_distributions_in_both_directions(gridded, tiny_recipe, random_weights):
    teacher = {"teacher": {"model": "auto", "temperature": 2, "weight": 0.7}, "hard_negatives": 0}
    recipe, _ = tiny_recipe(gridded[0] | teacher, "retrieval")
    pack, texts, _ = first_pack(recipe)
    outcome = jax.jit(recipe.objectives["itm"].loss)(random_weights(recipe.model), pack, TRAINING)
    real = slice(len(texts))
    student = np.asarray(outcome.outputs["text"][real] @ outcome.outputs["image"][real].T)
    student, taught = (
        student / recipe.model.config.temperature,
        pack["teacher_text"][real] @ pack["teacher_image"][real].T,
    )
    expected = 0.7 * (divergence(student, taught, 2) + divergence(student.T, taught.T, 2)) / 2
    assert float(outcome.terms["distillation"].compute()) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", RANKERS)
def test_a_ranker_learns_from_two_lists_for_each_pair(name, gridded, tiny_recipe, random_weights):
    recipe, _ = tiny_recipe(gridded[0] | {"mined_negatives": 2, "teacher.model": "auto"}, name)
    pack, texts, images = first_pack(recipe)
    for pair in range(0, len(texts), 5):
        assert texts[pair : pair + 3] == [texts[pair]] * 3 and images[pair] not in images[pair + 1 : pair + 3]
        assert images[pair + 3 : pair + 5] == [images[pair]] * 2
    (objective,) = recipe.objectives.values()
    outcome = jax.jit(objective.loss)(random_weights(recipe.model), pack, TRAINING)
    taught = np.sum(pack["teacher_text"] * pack["teacher_image"], 1).reshape(-1, 5)
    student, taught = (
        np.asarray(scores)[: len(texts) // 5][:, [[0, 1, 2], [0, 3, 4]]]
        for scores in (outcome.outputs["scores"], taught)
    )
    terms = {key: float(term.compute()) for key, term in outcome.terms.items()}
    expected = {"rank": -log_softmax(student, -1)[..., 0].mean(), "distillation": divergence(student, taught, 1)}
    assert terms == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", RANKERS)
def test_mining_needs_a_first_stage(name, tiny_recipe):
    with pytest.raises(UserError, match="Name a dual encoder in config"):
        tiny_recipe({"mined_negatives": 2, "teacher.model": "auto"}, name)[0].sources()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["retrieval", "uniter_retrieval"])
def test_a_taught_run_resumes_exactly_and_only_with_its_teacher(name, gridded, tiny_run, tmp_path, monkeypatch):
    settings = gridded[0] | {"model.shortcut": True, "teacher.model": gridded[2], "steps": 6, "checkpoint_every": 3}
    settings |= {"hard_negatives": 2, "model.project_dim": None} if name == "retrieval" else {"mined_negatives": 2}
    assert tiny_run(name, tmp_path / "whole", settings) == 0
    copy = shutil.copytree(tmp_path / "whole", tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "6")
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path / "empty"))
    assert tiny_run(name, copy, settings | {"teacher.model": write_clip(tmp_path / "other")}) == 2
    assert tiny_run(name, copy, settings | {"data.workers": 1}) == 0
    jax.tree.map(np.testing.assert_array_equal, weights_of(copy), weights_of(tmp_path / "whole"))


# Shortlists and re-ranking.


@pytest.fixture(scope="module", params=RANKERS)
def ranker(request, telling, tiny_run, tmp_path_factory):
    """The workdir of a ranker that mined with its own shortcut, and whose shortlists hold the whole split."""
    folder = tmp_path_factory.mktemp("ranker") / "run"
    settings = {
        "mined_negatives": 2,
        "eval_shortlist": 24,
        "steps": 4,
        "keep.predictions": "all",
        "final_splits": "test",
    }
    assert tiny_run(request.param, folder, telling | settings) == 0
    return folder


@pytest.mark.slow
def test_shortlists_that_hold_everything_give_the_recall_of_all_pairs(ranker, telling):
    model, corpus = vlp_jax.load(str(ranker)), open_corpus(telling["data.path"])
    pairs = corpus.pairs("test", model.tokenizer, 100)
    matrix = np.array([model.logits([text], list(map(pairs.regions, range(12)))) for _, text in pairs.captions()])
    expected = matrix_recall(matrix, pairs.relevance(model.tokenizer, 100), np.arange(24), np.arange(12))
    assert scores_of(ranker, "test")["text_to_image_r1"] == pytest.approx(expected["text_to_image_r1"])
    assert scores_of(ranker, "test")["mean_recall"] == pytest.approx(expected["mean_recall"], abs=1.5)  # Ties differ.
    assert "text_to_image" in assert_predictions_give_the_scores(ranker)


@pytest.mark.slow
def test_evaluation_and_search_fit_one_weight_on_validation(ranker, telling, tiny_run, tiny_model, tmp_path, capsys):
    data = {"data.path": telling["data.path"]}
    towers = tiny_model("retrieval", data)  # They are random, so the re-ranker deserves the say.
    settings = data | {"init": towers, "rerank.model": ranker, "rerank.depths": 10, "eval_split": "test"}
    assert tiny_run("retrieval", tmp_path / "eval", settings, "eval") == 0
    scores = scores_of(tmp_path / "eval", "test")
    weight = scores["rerank10/weight"]
    assert weight > 0.3 and scores["rerank10/text_to_image_r1"] > scores["text_to_image_r1"] + 20

    index = vlp_jax.load(towers).index(data["data.path"], tmp_path / "index", splits="test")
    fitted, given = (index.search("red dog", depth=10, rerank=ranker, rerank_weight=w) for w in (None, weight))
    assert fitted == given != index.search("red dog", depth=10, rerank=ranker, rerank_weight=0)


# A newcomer's mistakes.


def test_a_table_of_captions_is_no_data_set(tmp_path):
    (tmp_path / "captions.csv").write_text("image,caption\ndog.jpg,A dog\n")
    with pytest.raises(UserError, match="To make a data set from captions, use `vlp-jax prepare`"):
        open_corpus(str(tmp_path / "captions.csv"))


def test_a_start_of_another_system_is_named_with_those_that_would_do(tiny_model, tiny_recipe):
    with pytest.raises(UserError, match="retrieval is of the kind lightningdot, and a uniter or bert model is needed"):
        tiny_recipe({"init": tiny_model("retrieval")}, "uniter_retrieval")


def test_a_missing_reranker_is_refused_before_any_fitting(tiny_settings, monkeypatch, tmp_path):
    monkeypatch.delattr(shortcut.ShortcutFit, "add_to")
    with pytest.raises(UserError, match="typo"):
        Retrieval.starting_model(
            tiny_settings({"model.shortcut": True, "rerank.model": f"{tmp_path}/typo"}, "retrieval")
        )
