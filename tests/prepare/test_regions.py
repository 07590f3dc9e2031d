"""The extractor that makes a model's regions again."""

import numpy as np
import pytest

from vlp_jax.data.regions import FeatureInfo
from vlp_jax.prepare.detr import DetrDetector
from vlp_jax.prepare.extractor import extractor_for
from vlp_jax.prepare.options import RegionSettings


@pytest.fixture(scope="module")
def detector(tiny_detr):
    return DetrDetector(tiny_detr, RegionSettings(size=64))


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
