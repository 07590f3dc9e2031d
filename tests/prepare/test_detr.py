import copy
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import variables
from vlp_jax.nn.resampling import roi_align_mean
from vlp_jax.prepare.detr import DetrDetector
from vlp_jax.prepare.options import RegionSettings


@pytest.fixture(scope="module")
def detector(tiny_detr):
    return DetrDetector(tiny_detr, RegionSettings(size=128))


def test_roi_align_of_a_ramp_is_the_centre_of_the_box_and_ignores_padding():
    map_HWC = np.full((6, 12, 2), 1e6, np.float32)
    map_HWC[:4, :10] = np.stack(np.indices((4, 10)), axis=-1)
    boxes_R4 = np.array([[0.2, 0.25, 0.6, 0.75], [0, 0, 1, 1], [1, 1, 1, 1]], np.float32)
    pooled_RC = roi_align_mean(map_HWC, boxes_R4, np.array([4, 10]))
    np.testing.assert_allclose(pooled_RC, [[1.5, 3.5], [1.5, 4.5], [3, 9]], atol=1e-5)


def test_padding_changes_nothing(detector, picture):
    apply = jax.jit(detector.model.apply)
    pixels_HW3, extent_B2 = np.asarray(picture(0, 67, 41)), np.array([[41, 67]])
    canvas_HW3 = np.pad(pixels_HW3, [(0, 55), (0, 61), (0, 0)], constant_values=201)
    weights = variables(detector.replicas.on_first)
    alone, padded = (apply(weights, pixels[None], extent_B2) for pixels in (pixels_HW3, canvas_HW3))
    assert padded.extent_B2.tolist() == [[2, 3]] == [list(alone.map_BHWC.shape[1:3])]
    np.testing.assert_allclose(padded.map_BHWC[:, :2, :3], alone.map_BHWC, atol=1e-5)
    np.testing.assert_allclose(padded.logits_BQC, alone.logits_BQC, atol=1e-5)
    np.testing.assert_allclose(padded.boxes_BQ4, alone.boxes_BQ4, atol=1e-5)


def test_any_aspect_ratios_take_five_shapes_and_no_image_depends_on_its_batch(detector, picture):
    sizes = [(200, side) for side in (1, 30, 60, 90, 95, 120, 150, 170, 200)]
    images = [picture(seed, *size) for seed, size in enumerate(sizes + [size[::-1] for size in sizes])]
    together = detector.regions(images)
    assert len({canvases.pixels_BHW3.shape for _, canvases in detector._batches(enumerate(images))}) == 5
    assert len({regions.features_RD[0].tobytes() for regions in together}) == len(images)
    for image, regions in zip(images, together, strict=True):
        (alone,) = detector.regions([image])
        np.testing.assert_allclose(alone.boxes_R4, regions.boxes_R4, atol=1e-6)
        np.testing.assert_allclose(alone.features_RD, regions.features_RD, rtol=2**-10, atol=1e-5)
        assert alone.tags == regions.tags


def test_regions_are_the_whole_image_then_boxes_by_confidence(detector, picture):
    (regions,) = detector.regions([picture(0)])
    assert regions.features_RD.shape == (10, 12)
    assert regions.boxes_R4[0].tolist() == [0, 0, 1, 1]
    assert (regions.geometry_R7 >= 0).all() and (regions.geometry_R7 <= 1).all()
    np.testing.assert_allclose(regions.class_probs_RC.sum(axis=1), 1, atol=2e-3)
    assert (np.diff(regions.class_probs_RC[1:, 1:].max(axis=1)) <= 0).all()
    assert regions.tags == tuple(["ball", "cat", "dog"][n] for n in regions.class_probs_RC[:, 1:].argmax(axis=1))


@pytest.mark.parametrize(("min_bb", "max_bb", "boxes"), [(0, 9, 4), (6, 9, 6), (0, 2, 2), (0, 0, 0), (20, 30, 9)])
def test_the_number_of_boxes_follows_the_threshold_within_the_bounds(detector, picture, min_bb, max_bb, boxes):
    (everything,) = detector.regions([picture(0)])
    confidence_Q = everything.class_probs_RC[1:, 1:].max(axis=1).astype(float)
    choosy = copy.copy(detector)  # It shares the compiled model.
    choosy.settings = RegionSettings(128, confidence_Q[3:5].mean(), min_bb, max_bb)
    (regions,) = choosy.regions([picture(0)])
    np.testing.assert_array_equal(regions.features_RD, everything.features_RD[: 1 + boxes])


def test_the_feature_info_is_enough_to_make_the_detector_again(detector):
    assert DetrDetector.from_features(detector.features).settings == RegionSettings(size=128)
    other_weights = detector.features.settings | {"weights_sha256": "0"}
    with pytest.raises(UserError, match="has changed"):
        DetrDetector.from_features(dataclasses.replace(detector.features, settings=other_weights))
    with pytest.raises(UserError, match="not made by"):
        DetrDetector.from_features(dataclasses.replace(detector.features, settings={}))


@pytest.mark.parametrize(
    ("config", "dropped", "message"),
    [
        ({"dilation": True}, None, "dilation = True"),
        ({"model_type": "bert"}, None, "model_type = 'bert'"),
        ({}, "class_labels_classifier.weight", "lacks class_labels_classifier.weight"),
        ({}, "model.decoder.layernorm.bias", "lacks model.decoder.layernorm.bias"),
    ],
)
def test_a_model_that_is_no_plain_detr_is_refused(tiny_detr, tmp_path, config, dropped, message):
    folder = shutil.copytree(tiny_detr, tmp_path / "detr")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    tensors = load_file(f"{tiny_detr}/model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if name != dropped}, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        DetrDetector(str(folder), RegionSettings())
