"""The model family of SigLIP and SigLIP 2 at fixed resolutions, in the layout of `transformers`.

The two have one network, and differ in their tokenisers. The network is CLIP's, with `ClipConfig.siglip` set.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from vlp_jax.backbones.clip.config import DEFAULT_MODEL, ClipConfig, TowerConfig
from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.backbones.clip.tables import HUGGING_FACE, HUGGING_FACE_BLOCK, TORCH_ATTENTION, TowerNames
from vlp_jax.backbones.clip.weights import (
    PREPROCESSOR,
    ClipFileOptions,
    TowerOptions,
    patch_size,
    preprocessor_json,
    read_tower,
    tower_json,
    with_preprocessing,
)
from vlp_jax.data.tokenizers.siglip import SiglipTokenizer
from vlp_jax.errors import UserError
from vlp_jax.weights.family import Backbone, ConfigFiles, Counterpart, ImportPlan, ModelFamily, Outputs
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sizes import heads_of_stack
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, layer_norm, linear, stacked, under
from vlp_jax.weights.verify import random_texts

_IMAGE, _TEXT = HUGGING_FACE.image, HUGGING_FACE.text  # The stems and blocks have the names of CLIP's.
_QUERY, _PROJECTION = "vision_model.head.probe", "text_model.head.weight"
_USUAL_HEADS = 12  # `transformers` leaves it out of a config, as it does the two values below.
_USUAL_OPTIONS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_HALF = (0.5, 0.5, 0.5)
_POOLING_HEAD = [
    Entry("query", "probe"),
    *under("attention/", "attention.", TORCH_ATTENTION),
    *layer_norm("ffn_norm", "layernorm"),
    *linear("ffn_in", "mlp.fc1"),
    *linear("ffn_out", "mlp.fc2"),
]


def key_table(config: ClipConfig) -> Table:
    table = [
        Entry("image/stem/kernel", _IMAGE.inputs, axes=(2, 3, 1, 0)),
        Entry("image/stem/bias", "vision_model.embeddings.patch_embedding.bias"),
        *under("image/head/", "vision_model.head.", _POOLING_HEAD),
        Entry("text/stem/words", _TEXT.inputs),
        Entry("text/head/projection", _PROJECTION, axes=(1, 0)),
        Entry("text/head/bias", "text_model.head.bias"),
        Entry("logit_scale", "logit_scale"),
        Entry("logit_bias", "logit_bias"),
    ]
    for tower, names in (("image", _IMAGE), ("text", _TEXT)):
        table += [
            Entry(f"{tower}/stem/positions", names.positions),
            *stacked(tower + "/layer_{}/", names.blocks + ".{}.", config.tower(tower).layers, HUGGING_FACE_BLOCK),
            *layer_norm(f"{tower}/head/norm", names.head_norm),
        ]
    return table


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    if _IMAGE.inputs in source.tensors and source.tensors[_IMAGE.inputs].ndim == 2:
        raise UserError(
            f"{source.origin} is a NaFlex model, which reads pictures of any shape. "
            f"Choose a SigLIP of a fixed resolution, such as {DEFAULT_MODEL}."
        )
    options = ClipFileOptions.of(source)

    def read(names: TowerNames, stated: TowerOptions, stack: int) -> tuple[TowerConfig, bool]:
        usual = _USUAL_OPTIONS | ({"heads": _USUAL_HEADS} if source.config else {})
        unstated = {key: value for key, value in usual.items() if key not in stated.model_fields_set}
        return read_tower(source, names, stated.model_copy(update=unstated), heads_of_stack(heads, stack))

    image, image_assumed = read(_IMAGE, options.image, 0)
    text, text_assumed = read(_TEXT, options.text, 1)
    patch = patch_size(source, _IMAGE)
    side = math.isqrt(source.matrix_shape(_IMAGE.positions)[0])
    config = ClipConfig(
        image,
        text,
        embed_width=source.matrix_shape(_PROJECTION)[0],
        patch=patch,
        grid=(side, side),
        vocab_size=source.matrix_shape(_TEXT.inputs)[0],
        positions=source.matrix_shape(_TEXT.positions)[0],
        pixel_mean=_HALF,
        pixel_std=_HALF,
        siglip=True,
        squash=True,
        margin=options.image.image_size % patch if isinstance(options.image.image_size, int) else 0,
    )
    config = with_preprocessing(config, source)
    assumed = image_assumed or text_assumed
    return ImportPlan(config, key_table(config), vocab_size=config.vocab_size, heads_assumed=assumed)


def _siglip_json(config: ClipConfig) -> dict[str, Any]:
    """Return the config.json that `transformers` reads."""
    pictures = {"image_size": config.image_size[0] + config.margin, "patch_size": config.patch}
    words = {"vocab_size": config.vocab_size, "max_position_embeddings": config.positions}
    marks = {"bos_token_id": None, "eos_token_id": None}  # The network reads neither, and the defaults are CLIP's.
    return {
        "model_type": "siglip",
        "vision_config": tower_json(config.image) | pictures,
        "text_config": tower_json(config.text) | words | marks | {"projection_size": config.embed_width},
    }


def _config_files(config: ClipConfig, card: ModelCard, tensor_names: Collection[str]) -> ConfigFiles:
    return {CONFIG: _siglip_json(config), PREPROCESSOR: preprocessor_json(config)}


# The counterpart in `transformers`.


def _random_inputs(config: ClipConfig, rng: np.random.Generator) -> list[np.ndarray]:
    (ids_BL,) = random_texts(config, rng)
    return [ids_BL, rng.normal(size=(len(ids_BL), *config.image_size, 3)).astype(np.float32)]


def _run_jax(network: Clip, ids_BL: np.ndarray, pixels_BHWC: np.ndarray) -> Outputs:
    return {
        "image": network.image(TowerState.of_images(jnp.asarray(pixels_BHWC))).states,
        "text": network.text(network.text_input(jnp.asarray(ids_BL))).states,
        "scale": network.scale(),
        "bias": network.bias(),
    }


def _run_torch(model: Any, ids_BL: Any, pixels_BHWC: Any) -> Outputs:
    return {
        "image": model.vision_model(pixel_values=pixels_BHWC.permute(0, 3, 1, 2)).pooler_output,
        "text": model.text_model(input_ids=ids_BL).pooler_output,
        "scale": model.logit_scale.exp(),
        "bias": model.logit_bias.detach(),
    }


SIGLIP: ModelFamily = ModelFamily(
    name="siglip",
    config_type=ClipConfig,
    build=Clip,
    matches=lambda source: _QUERY in source.tensors and _PROJECTION in source.tensors,
    read=_read,
    key_table=key_table,
    config_files=_config_files,
    backbones=lambda config: [Backbone(SIGLIP, config, parts=("image/", "text/", "logit_"))],
    counterpart=Counterpart(
        lambda backbone, tensors: (_siglip_json(backbone.config), tensors), _random_inputs, _run_jax, _run_torch
    ),
    tokenizer_type=SiglipTokenizer,
    usual_tokenizers={32_000: "google/siglip-base-patch16-224", 256_000: DEFAULT_MODEL},
)
