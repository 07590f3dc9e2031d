"""A tiny DETR with random weights, and pictures for it."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

WIDTH, MAP_WIDTH, QUERIES, LABELS = 8, 12, 9, ["ball", "cat", "dog"]


def tiny_detr_tensors(rng):
    tensors = {"model.query_position_embeddings.weight": 3 * rng.normal(size=(QUERIES, WIDTH))}

    def layer(name, *shape):
        tensors[f"{name}.weight"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        tensors[f"{name}.bias"] = 0.1 * rng.normal(size=shape[0])

    def conv(name, norm, outputs, inputs, size):
        prefix = "model.backbone.conv_encoder.model"
        tensors[f"{prefix}.{name}.weight"] = rng.normal(size=(outputs, inputs, size, size)) / size / inputs**0.5
        for part, mean in {"weight": 1, "bias": 0.2, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{prefix}.{norm}.{part}"] = mean + rng.uniform(-0.2, 0.2, outputs)

    conv("conv1", "bn1", MAP_WIDTH, 3, 7)
    for block in ("layer1.0", "layer2.0", "layer3.0", "layer4.0"):
        for number, shape in enumerate([(4, MAP_WIDTH, 1), (4, 4, 3), (MAP_WIDTH, 4, 1)], start=1):
            conv(f"{block}.conv{number}", f"{block}.bn{number}", *shape)
        conv(f"{block}.downsample.0", f"{block}.downsample.1", MAP_WIDTH, MAP_WIDTH, 1)
    layer("model.input_projection", WIDTH, MAP_WIDTH, 1, 1)
    for stack, attentions in {"encoder": ["self_attn"], "decoder": ["self_attn", "encoder_attn"]}.items():
        prefix = f"model.{stack}.layers.0"
        for name in [f"{attention}.{part}_proj" for attention in attentions for part in ("q", "k", "v", "out")]:
            layer(f"{prefix}.{name}", WIDTH, WIDTH)
        for name in [*attentions, "final"]:
            layer(f"{prefix}.{name}_layer_norm", WIDTH)
        layer(f"{prefix}.fc1", 10, WIDTH)
        layer(f"{prefix}.fc2", WIDTH, 10)
    layer("model.decoder.layernorm", WIDTH)
    layer("class_labels_classifier", len(LABELS) + 1, WIDTH)
    for number, outputs in enumerate([WIDTH, WIDTH, 4]):
        layer(f"bbox_predictor.layers.{number}", outputs, WIDTH)
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


@pytest.fixture(scope="session")
def tiny_detr(tmp_path_factory):
    """The folder of a random DETR in the Hugging Face layout."""
    folder = tmp_path_factory.mktemp("detr")
    save_file(tiny_detr_tensors(np.random.default_rng(0)), folder / "model.safetensors")
    config = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "id2label": dict(enumerate(LABELS))}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="session")
def picture():
    """Makes a picture of coloured patches that differs with the seed."""

    def draw(seed, width=64, height=48):
        patches = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
        return Image.fromarray(patches).resize((width, height), Image.Resampling.NEAREST)

    return draw
