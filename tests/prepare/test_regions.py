"""Folders of pictures or npz files without captions, as an index for search needs them."""

import os

import numpy as np
import pytest

from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.errors import UserError
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.extractor import extractor_for
from vlp_jax.prepare.images import read_image
from vlp_jax.prepare.options import RegionSettings
from vlp_jax.prepare.regions import prepare_feature_files, prepare_photos


@pytest.fixture(scope="module")
def detector(tiny_detr):
    return Detector(tiny_detr, RegionSettings(size=64))


def test_every_visible_picture_gets_the_detectors_first_regions(detector, picture, tmp_path):
    folder, names = tmp_path / "photos", ["B.PNG", "a/夏 1.jpeg", "a/夏/2.png", "c.png"]
    for number, name in enumerate([*names, ".hidden.png", ".thumbnails/3.png", os.fsdecode(b"caf\xe9.png")]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / name)
    (folder / "broken.jpg").write_text("<html>")
    (folder / "notes.txt").write_text("")
    (folder / "a" / "loop").symlink_to(folder)
    assert prepare_photos(folder, tmp_path / "out", detector.features, max_regions=3).features == detector.features

    corpus = open_corpus(str(tmp_path / "out"))
    assert (corpus.splits, corpus.pictures) == (["all"], folder.resolve())
    pairs = corpus.pairs("all", learn_word_pieces([]), max_regions=100)
    assert (pairs.image_names(), pairs.region_counts.tolist()) == (names, [3] * 4)
    assert (list(pairs.captions()), len(pairs.caption_lengths), len(pairs.caption_images)) == ([], 0, 0)
    for number, expected in enumerate(detector.regions(read_image(folder / name, 64) for name in names)):
        np.testing.assert_allclose(pairs.regions(number).features_RD, expected.features_RD[:3], rtol=2**-10)
    skipped = (tmp_path / "out" / "skipped.csv").read_text().splitlines()[1:]
    assert [row.partition(",")[0] for row in skipped] == ["broken.jpg", "caf\\udce9.png"]


def test_a_folder_without_usable_pictures_is_refused(detector, tmp_path):
    with pytest.raises(UserError, match="holds no pictures"):
        prepare_photos(tmp_path, tmp_path / "out", detector.features, 3)
    (tmp_path / "a.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"the first is a\.jpg \(not an image"):
        prepare_photos(tmp_path, tmp_path / "out", detector.features, 3)


def test_npz_files_of_the_models_width_are_kept_without_their_classes(tmp_path):
    (tmp_path / "npz").mkdir()
    for name, width in {"a": 4, "narrow": 3}.items():
        np.savez(tmp_path / "npz" / name, features=np.ones((2, width)), boxes=np.zeros((2, 4)), cls_prob=np.eye(2))
    dataset = prepare_feature_files(tmp_path / "npz", tmp_path / "out", FeatureInfo("mine", 4, 7))
    assert dataset.features == FeatureInfo("mine", 4, 0)
    assert [listing.name for listing in dataset.split("all").listings()] == ["a.npz"]
    assert 'narrow.npz,"3 wide, not 4"' in (tmp_path / "out" / "skipped.csv").read_text()


def test_the_extractor_for_a_models_features_reads_what_its_data_was_made_from(detector, picture, tmp_path):
    picture(0).save(tmp_path / "a.png")
    (expected,) = detector.regions([picture(0)])
    np.savez(tmp_path / "a.npz", features=expected.features_RD, boxes=expected.boxes_R4)
    for features, file in ((detector.features, "a.png"), (FeatureInfo("mine", 12, 0), "a.npz")):
        extractor = extractor_for(features)
        ((number, regions),) = extractor.stream([(7, extractor.read(tmp_path / file))])
        assert number == 7 and extractor.features == features
        np.testing.assert_array_equal(regions.features_RD, expected.features_RD)
        assert "No such file" in extractor.read(tmp_path / "absent")
