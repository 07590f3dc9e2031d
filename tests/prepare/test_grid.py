"""Regions, tags and classes from a CLIP or SigLIP."""

import shutil

import numpy as np
import pytest

import vlp_jax
from tests.made_up_clip import write_clip, write_siglip
from vlp_jax import cli
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.backbones.clip.encoder import ClipEncoder
from vlp_jax.data.regions import Regions
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare import tags
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.grid import GridDetector
from vlp_jax.prepare.images import read_image
from vlp_jax.prepare.options import DETR, GridSettings, Options
from vlp_jax.prepare.tags import TagWords, commonest_words

THINGS = ("dog", "cat", "snow", "square", "triangle", "diamond")
COLOURS = ("red", "green", "blue", "yellow", "purple", "white")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    writers = {"siglip": write_siglip, "clip": write_clip}
    return {name: str(write(tmp_path_factory.mktemp(name))) for name, write in writers.items()}


@pytest.fixture(scope="module")
def photos(tmp_path_factory, picture):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(18):
        picture(number).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def prepare(tmp_path_factory, photos):
    """Prepares twelve pictures for training, and six others whose captions have a word of their own."""

    def make(splits=("train", "val", "test"), **options):
        rows = [{"split": "train", "caption": f"The {COLOURS[n % 6]} {THINGS[n // 2]}."} for n in range(12)]
        rows += [{"split": split, "caption": "an hourglass"} for split in ("val", "test") for _ in range(3)]
        rows = [row | {"image": f"{number}.png"} for number, row in enumerate(rows) if row["split"] in splits]
        return Dataset(vlp_jax.prepare(rows, tmp_path_factory.mktemp("data") / "set", images=photos, **options))

    return make


@pytest.fixture(scope="module")
def dataset(prepare, models):
    return prepare(detector=models["siglip"], grid=2)


def regions_of(split):
    return {listing.name: Regions.decode(split.payload(number)) for number, listing in enumerate(split.listings())}


def unit(vectors):
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_the_first_region_is_the_pictures_vector_and_so_is_a_single_cell(kind, models, picture):
    pictures = [picture(number) for number in range(3)]
    found = GridDetector(models[kind], GridSettings(1)).regions(pictures)
    for regions, vector in zip(found, vlp_jax.load(models[kind]).embed_images(pictures), strict=True):
        np.testing.assert_allclose(unit(regions.features_RD), [vector, vector], atol=1e-3)
        np.testing.assert_allclose(np.mean(regions.features_RD.astype(float) ** 2), 1, atol=1e-2)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_cell_pools_the_patches_of_its_own_box(kind, models):
    """Without attention in the lower blocks, a patch's state depends on its own pixels alone."""
    model = vlp_jax.load(models[kind])
    blocks = ("image/layer_0/", "image/layer_1/") if kind == "siglip" else "image/layer_0/"
    weights = {
        path: w * (not (path.startswith(blocks) and "attention/" in path)) for path, w in model.model.weights.items()
    }
    pixels = np.random.default_rng(0).integers(256, size=(1, 32, 32, 3), dtype="u1").repeat(2, 0)
    pixels[1, :16, 16:] = 0
    before, after = ClipEncoder(model.config, weights, np.float32).stream_cells(pixels, 2)
    boxes = GridDetector(models[kind], GridSettings(2))._boxes_R4
    assert boxes[np.abs(before - after).max(1) > 1e-4].tolist() == [[0, 0, 1, 1], [0.5, 0, 1, 0.5]]


def test_tags_are_the_training_words_with_the_highest_standardised_scores(dataset, models, photos):
    words = dataset.features.words
    assert sorted(words) == sorted(THINGS + COLOURS)
    model = vlp_jax.load(models["siglip"])
    cosines = model.embed_images([photos / f"{n}.png" for n in range(18)]) @ model.embed_texts(words).T
    scores = (cosines - cosines[:12].mean(0)) / cosines[:12].std(0)
    for name, regions in (regions_of(dataset.split("train")) | regions_of(dataset.split("test"))).items():
        row = scores[int(name.removesuffix(".png"))]
        np.testing.assert_allclose([row[words.index(tag)] for tag in regions.tags], np.sort(row)[::-1][:10], atol=0.05)
        assert regions.class_probs_RC.shape == (5, dataset.features.classes)
        np.testing.assert_allclose(regions.class_probs_RC.sum(1), 1, atol=1e-2)
        assert words[regions.class_probs_RC[0].argmax() - 1] == regions.tags[0]
    assert dataset.keeps_pictures


def test_the_recorded_words_tag_a_new_photo_without_the_cache(dataset, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path))
    detector = Detector.from_features(dataset.features)
    (found,) = detector.regions([read_image(photos / "16.png", detector.settings.size)])
    stored = regions_of(dataset.split("test"))["16.png"]
    assert found.tags == stored.tags
    np.testing.assert_allclose(found.features_RD, stored.features_RD, atol=5e-3)


def test_machines_of_unlike_precision_share_a_job_and_not_their_words(dataset, models, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path / "cache"))
    table = tmp_path / "captions.csv"
    rows = [f"{n}.png,The {COLOURS[n % 6]} {THINGS[n // 2]}.,{'train' if n < 9 else 'val'}" for n in range(12)]
    table.write_text("\n".join(["image,caption,split", *rows]))
    command = ["prepare", str(table), f"--images={photos}", f"--detector={models['siglip']}", "--grid=2"]
    for part, precision in (("0/2", "bfloat16"), ("1/2", "float32")):
        monkeypatch.setenv("VLP_JAX_PRECISION", precision)
        assert cli.main([*command, f"--out={tmp_path / 'set'}", f"--part={part}"]) == 0

    mixed, wide = Dataset(tmp_path / "set"), regions_of(dataset.split("train"))
    assert mixed.features.is_like(dataset.features)
    errors = [
        np.abs(regions.features_RD - wide[name].features_RD).max()
        for split in mixed.splits.values()
        for name, regions in regions_of(split).items()
    ]
    assert min(errors) < 0.005 < max(errors) < 0.1
    assert len(list((tmp_path / "cache" / "tag-words").glob("*.rows"))) == 2


def test_a_set_for_evaluation_takes_no_word_of_its_own_captions(prepare, dataset, models, capsys):
    bare = prepare(["test"], detector=models["siglip"], grid=2)
    assert "name that with --like" in capsys.readouterr().err
    assert not bare.features.has_tags
    assert bare.features.is_like(dataset.features)
    alike = prepare(["test"], like=dataset.root)
    assert alike.features == dataset.features
    assert regions_of(alike.split("test"))["17.png"].tags == regions_of(dataset.split("test"))["17.png"].tags


def test_another_grid_or_other_weights_are_other_features(prepare, dataset, models, tmp_path):
    with pytest.raises(UserError, match=r"with --grid 2, but D has features from .* with --grid 0"):
        dataset.features.require_like(prepare(detector=models["siglip"], grid=0).features, "M", "D")
    features = GridDetector(str(shutil.copytree(models["siglip"], tmp_path / "model")), GridSettings()).features
    write_siglip(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="has changed since the features were made"):
        Detector.from_features(features)


def test_siglip_2_is_the_default_unless_boxes_are_asked_for():
    assert Options().detector_name() == Options(grid=2).detector_name() == DEFAULT_MODEL
    assert Options(size=640).detector_name() == Options(max_bb=20).detector_name() == DETR


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detector": "siglip", "grid": 5}, "--grid is 5, and .* has 4 patches a side"),
        ({"detector": "siglip", "grid": -1}, "--grid is -1"),
        ({"detector": "siglip", "size": 64}, "gives a grid, and --size"),
        ({"detector": "detr", "grid": 2}, "--grid is for a CLIP or SigLIP, and .* is neither"),
        ({"grid": 2, "max_bb": 20}, "Omit one or the others"),
        ({"like": "nowhere"}, "--like is nowhere, which has no regions"),
        ({"like": "nowhere", "grid": 2}, "--like decides the detector"),
    ],
)
def test_options_that_do_not_suit_the_detector_are_refused(options, message, prepare, models, tiny_detr):
    named = models | {"detr": tiny_detr}
    with pytest.raises(UserError, match=message):
        prepare(**{key: named.get(value, value) for key, value in options.items()})


@pytest.mark.parametrize(
    ("captions", "words"),
    [
        (["A dog, a DOG and the cat.", "The cat's 2 toys"], ["cat", "dog", "toys"]),
        (["RT @someone: #sunset http://t.co/abcdef"], ["sunset"]),
        (["Un éléphant à l'école"], ["école", "éléphant"]),
        (["黑狗。黑狗跑", "开car"], ["car", "开", "狗跑", "黑狗"]),
        (["कुत्ता दौड़ता", "개 사진"], ["कुत्ता", "दौड़ता", "개", "사진"]),
    ],
)
def test_content_words_in_several_scripts(captions, words):
    assert list(commonest_words(captions)) == words


def test_only_the_commonest_words_are_kept(monkeypatch):
    monkeypatch.setattr(tags, "MOST_WORDS", 2)
    assert commonest_words(["zebra yak", "zebra yak", "ant zebra"]) == {"zebra": 3, "yak": 2}


def test_a_common_word_wins_unless_a_rare_one_is_far_better():
    words = TagWords.measure({"dog": 100, "goat": 1}, np.array([[-1.0, -1.0], [1.0, 1.0]]))
    assert words.tags(np.array([1, 3])) == ("dog", "goat")
    assert words.tags(np.array([1, 4])) == ("goat", "dog")


def test_equal_pictures_still_give_probabilities():
    words = TagWords.measure({"dog": 1, "cat": 1}, np.full((3, 2), 0.25))
    assert words.class_probs(np.full((1, 2), 0.25)).tolist() == [[0, 0.5, 0.5]]
