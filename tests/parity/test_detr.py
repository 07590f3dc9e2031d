"""DETR and its regions against what `transformers` recorded, and against `transformers` itself."""

import json

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from vlp_jax.nn.parameters import variables
from vlp_jax.nn.resampling import roi_align_mean
from vlp_jax.prepare.detr import DetrDetector
from vlp_jax.prepare.options import RegionSettings


def softmax(logits_QC):
    return np.asarray(jax.nn.softmax(logits_QC))


def on_noisy_canvas(detector, image_HW3):
    height, width = image_HW3.shape[:2]
    canvas_BHW3 = np.random.default_rng(0).integers(0, 256, (1, height + 45, width + 38, 3), np.uint8)
    canvas_BHW3[0, :height, :width] = image_HW3
    with jax.default_matmul_precision("float32"):
        return jax.jit(detector.model.apply)(
            variables(detector.replicas.on_first), canvas_BHW3, np.array([[height, width]])
        )


@pytest.fixture(scope="module")
def meta(golden):
    return json.loads((golden / "detr" / "meta.json").read_text())


@pytest.fixture(scope="module")
def case(golden):
    return load_file(golden / "detr" / "case.safetensors")


@pytest.fixture(scope="module")
def detector(meta, case, hub_model):
    """Keeps every box, and leaves the golden's image at its own size."""
    queries = len(case["logits"])
    settings = RegionSettings(size=max(case["image"].shape[:2]), min_bb=queries, max_bb=queries)
    return DetrDetector(hub_model(meta["model"]), settings)


@pytest.mark.hub
def test_model_and_roi_align_match_whatever_surrounds_the_image(detector, meta, case):
    found = on_noisy_canvas(detector, case["image"])
    rows, columns = found.extent_B2[0]
    with jax.default_matmul_precision("float32"):
        ours = {
            "logits": found.logits_BQC[0],
            "boxes": found.boxes_BQ4[0],
            "backbone_mean": found.map_BHWC[0, :rows, :columns].mean(axis=(0, 1)),
            "roi_features": roi_align_mean(found.map_BHWC[0], case["roi_boxes"], found.extent_B2[0]),
        }
    # Relative as well as absolute: float32 rounding alone puts the golden's logits up to 8e-4 from a float64 run.
    for key, value in ours.items():
        np.testing.assert_allclose(value, case[key], rtol=meta["tolerance"], atol=meta["tolerance"], err_msg=key)


@pytest.mark.hub
def test_regions_are_the_whole_image_then_the_golden_detections_by_confidence(detector, meta, case):
    (regions,) = detector.regions([Image.fromarray(case["image"])])
    tolerance, float16_step = meta["tolerance"], 2**-10

    centres_Q2, sizes_Q2 = np.split(case["boxes"], 2, axis=1)
    corners_Q4 = np.hstack([centres_Q2 - sizes_Q2 / 2, centres_Q2 + sizes_Q2 / 2]).clip(0, 1)
    probs_QC = np.roll(softmax(case["logits"]), 1, axis=1)
    # Confidences closer than the tolerance may come in either order, so each region is matched to its query.
    ours_QF, theirs_QF = np.hstack([regions.boxes_R4, regions.class_probs_RC])[1:], np.hstack([corners_Q4, probs_QC])
    query_Q = np.abs(ours_QF[:, None] - theirs_QF).sum(axis=2).argmin(axis=1)
    assert sorted(query_Q) == list(range(len(probs_QC)))
    np.testing.assert_allclose(ours_QF, theirs_QF[query_Q], rtol=float16_step, atol=tolerance)
    assert np.diff(probs_QC[query_Q, 1:].max(axis=1)).max() < tolerance
    assert regions.tags[1] == detector.model.config.labels[case["logits"][query_Q[0], :-1].argmax()]

    assert regions.boxes_R4[0].tolist() == [0, 0, 1, 1]
    for features_D in case["roi_features"][(case["roi_boxes"] == [0, 0, 1, 1]).all(axis=1)]:
        np.testing.assert_allclose(regions.features_RD[0], features_D, rtol=float16_step, atol=tolerance)
    assert (detector.features.kind, detector.features.width, detector.features.classes) == (
        meta["model"],
        len(case["backbone_mean"]),
        probs_QC.shape[1],
    )


@pytest.mark.torch
def test_a_detr_of_other_sizes_saved_by_transformers_matches_it(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    resnet = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 24, 32, 48], depths=[1, 2, 1, 1], out_features=["stage4"]
    )
    config = transformers.DetrConfig(
        backbone_config=resnet, d_model=24, num_queries=7, num_labels=4, init_std=0.3,
        encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=20,
        decoder_layers=3, decoder_attention_heads=3, decoder_ffn_dim=28,
    )  # fmt: skip
    model = transformers.DetrForObjectDetection(config).eval()
    for buffer in model.model.backbone.buffers():
        buffer.uniform_(0.2, 1.0)
    model.save_pretrained(tmp_path)
    image_HW3 = np.random.default_rng(0).integers(0, 256, (75, 101, 3), np.uint8)
    normalised_HW3 = (image_HW3 / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        theirs = model(torch.tensor(normalised_HW3, dtype=torch.float32).permute(2, 0, 1)[None])

    found = on_noisy_canvas(DetrDetector(str(tmp_path), RegionSettings()), image_HW3)
    np.testing.assert_allclose(found.logits_BQC, theirs.logits.numpy(), atol=1e-3)
    np.testing.assert_allclose(found.boxes_BQ4, theirs.pred_boxes.numpy(), atol=1e-3)
