"""Loads a DETR in the Hugging Face layout, with a timm or a transformers ResNet."""

import itertools
import re
from collections.abc import Iterator

import jax
import numpy as np
from flax import traverse_util

from vlp_jax.backbones.bart.weights import attention_table
from vlp_jax.backbones.detr.model import Detr, DetrConfig, DetrStackConfig, ResNetStage
from vlp_jax.errors import UserError
from vlp_jax.weights.sources import TorchCheckpoint, open_checkpoint
from vlp_jax.weights.tables import Entry, Table, Tensors, Weights, import_tensors, layer_norm, linear, stacked

_SUPPORTED = {"model_type": "detr", "dilation": False, "position_embedding_type": "sine", "activation_function": "relu"}
_CONV_AXES = (2, 3, 1, 0)
_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_PARTS = {"convolution": "conv", "normalization": "bn"}
_TO_TIMM_NAMES = (
    (r"^model\.backbone\.(conv_encoder\.)?model\.", "resnet."),
    (r"embedder\.embedder\.(\w+)", lambda match: f"{_PARTS.get(match[1])}1"),
    (r"encoder\.stages\.(\d+)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.(\w+)", lambda match: f".{_PARTS.get(match[2])}{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
)


def load_detr(name: str) -> tuple[DetrConfig, Weights]:
    """Return the config and the weights of the DETR in a folder, or of a hub name."""
    source = open_checkpoint(name)
    for key, supported in _SUPPORTED.items():
        value = source.config.get(key, supported)
        if value != supported:
            raise UserError(
                f"{source.origin} has {key} = {value!r}, and the detector needs {supported!r}. "
                "Give a DETR like facebook/detr-resnet-50."
            )
    tensors = {_timm_name(name): tensor for name, tensor in source.tensors.items()}
    try:
        config = _config(source, tensors)
    except KeyError as error:
        raise UserError(
            f"{source.origin} lacks {error.args[0]}. Give a DETR like facebook/detr-resnet-50, with its config.json."
        ) from error
    return config, _import_weights(config, tensors, source.origin)


def _import_weights(config: DetrConfig, tensors: Tensors, origin: str) -> Weights:
    """Import the batch norms as further parameters of their convolutions, and then fold them in."""
    inputs = np.zeros((1, 32, 32, 3), np.uint8), np.full((1, 2), 32)
    params = jax.eval_shape(Detr(config).init, jax.random.key(0), *inputs)["params"]
    shapes = {path: leaf.shape for path, leaf in traverse_util.flatten_dict(params, sep="/").items()}
    table = _transformer_table(config)
    convolutions = list(_convolutions(config))
    for ours, conv, norm in convolutions:
        table.append(Entry(f"{ours}/kernel", f"{conv}.weight", _CONV_AXES))
        table += [Entry(f"{ours}/norm_{part}", f"{norm}.{part}") for part in _NORM_PARTS]
        shapes |= {f"{ours}/norm_{part}": shapes[f"{ours}/bias"] for part in _NORM_PARTS}
    weights = import_tensors(tensors, table, shapes, origin).weights
    for ours, _, _ in convolutions:
        _fold_batch_norm(weights, ours)
    return weights


def _timm_name(name: str) -> str:
    for pattern, replacement in _TO_TIMM_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _config(source: TorchCheckpoint, tensors: Tensors) -> DetrConfig:
    """Read the sizes off the tensors. A missing tensor or option raises KeyError."""

    def outputs(layer: str) -> int:
        return len(tensors[f"{layer}.weight"])

    def count(pattern: str) -> int:
        return next(number for number in itertools.count() if pattern.format(number) + ".weight" not in tensors)

    def stage(name: str) -> ResNetStage:
        return ResNetStage(count(name + ".{}.conv1"), outputs(f"{name}.0.conv1"), outputs(f"{name}.0.conv3"))

    def stack(name: str) -> DetrStackConfig:
        layers = f"model.{name}.layers"
        heads = source.config[f"{name}_attention_heads"]
        return DetrStackConfig(count(layers + ".{}.fc1"), heads, outputs(f"{layers}.0.fc1"))

    names = source.config.get("id2label", {})
    return DetrConfig(
        stem_width=outputs("resnet.conv1"),
        stages=tuple(stage(f"resnet.layer{number}") for number in (1, 2, 3, 4)),
        width=outputs("model.input_projection"),
        encoder=stack("encoder"),
        decoder=stack("decoder"),
        queries=outputs("model.query_position_embeddings"),
        labels=tuple(names.get(str(n), f"class {n}") for n in range(outputs("class_labels_classifier") - 1)),
    )


def _convolutions(config: DetrConfig) -> Iterator[tuple[str, str, str]]:
    """Yield each of our ResNet's convolutions, with the convolution and the batch norm that it stands for."""
    yield "resnet/stem", "resnet.conv1", "resnet.bn1"
    for number, stage in enumerate(config.stages):
        for block in range(stage.blocks):
            ours = f"resnet/stage_{number}_{block}"
            theirs = f"resnet.layer{number + 1}.{block}"
            for n in (1, 2, 3):
                yield f"{ours}/conv{n}", f"{theirs}.conv{n}", f"{theirs}.bn{n}"
            if block == 0:
                yield f"{ours}/shortcut", f"{theirs}.downsample.0", f"{theirs}.downsample.1"


def _fold_batch_norm(weights: Weights, conv: str) -> None:
    scale_C, shift_C, mean_C, variance_C = (weights.pop(f"{conv}/norm_{part}") for part in _NORM_PARTS)
    gain_C = scale_C / np.sqrt(variance_C + 1e-5)
    weights[f"{conv}/kernel"] *= gain_C
    weights[f"{conv}/bias"] = shift_C - mean_C * gain_C


def _transformer_table(config: DetrConfig) -> Table:
    encoder_layer = [  # transformers names DETR's attentions as it does BART's.
        *attention_table("attention", "self_attn"),
        *linear("mlp_in", "fc1"),
        *linear("mlp_out", "fc2"),
        *layer_norm("mlp_norm", "final_layer_norm"),
    ]
    decoder_layer = encoder_layer + attention_table("cross_attention", "encoder_attn")
    table = [
        Entry("projection/kernel", "model.input_projection.weight", _CONV_AXES),
        Entry("projection/bias", "model.input_projection.bias"),
        Entry("queries", "model.query_position_embeddings.weight"),
        *layer_norm("decoder_norm", "model.decoder.layernorm"),
        *linear("classifier", "class_labels_classifier"),
        *stacked("encoder_{}/", "model.encoder.layers.{}.", config.encoder.layers, encoder_layer),
        *stacked("decoder_{}/", "model.decoder.layers.{}.", config.decoder.layers, decoder_layer),
    ]
    for number in range(3):
        table += linear(f"box_{number}", f"bbox_predictor.layers.{number}")
    return table
