"""Exports BERT, BART and CLIP as `transformers` has them."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.byte_pairs import END, PAD, START
from vlp_jax.models.bart import POSITION_OFFSET, BartConfig
from vlp_jax.models.bert import BertConfig
from vlp_jax.models.clip import ClipConfig, TowerConfig
from vlp_jax.nn.bicubic import resampling
from vlp_jax.weights import bart, bert, clip
from vlp_jax.weights.export import CONFIG, Documents, Exporter, Trunk, UnfitError, Writing
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights

_CLIP_PARTS = ("image/", "text/", "logit_scale")


def bert_sizes(config: BertConfig) -> dict[str, Any]:
    """Without a `model_type`, as UNITER writes them: `transformers` would take its file for a BERT with no weights."""
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "intermediate_size": config.ffn_width,
        "max_position_embeddings": config.positions,
        "type_vocab_size": config.token_types,
        "hidden_act": config.activation,
        "layer_norm_eps": config.norm_eps,
        "initializer_range": config.init_std,
    }


def bert_json(config: BertConfig) -> dict[str, Any]:
    return {"model_type": "bert"} | bert_sizes(config)


def bart_json(config: BartConfig) -> dict[str, Any]:
    stated = {
        "model_type": "bart",
        "is_encoder_decoder": True,
        "vocab_size": config.vocab_size,
        "d_model": config.width,
        "max_position_embeddings": config.positions,
        "extra_pos_embeddings": POSITION_OFFSET,
        "activation_function": config.activation,
        "init_std": config.init_std,
        "bos_token_id": START,
        "pad_token_id": PAD,
        "eos_token_id": END,
    }
    for name, stack in (("encoder", config.encoder), ("decoder", config.decoder)):
        sizes = {"layers": stack.layers, "attention_heads": stack.heads, "ffn_dim": stack.ffn_width}
        stated |= {f"{name}_{key}": size for key, size in sizes.items()}
    return stated


def clip_json(config: ClipConfig) -> dict[str, Any]:
    def tower(own: TowerConfig) -> dict[str, Any]:
        return {
            "hidden_size": own.width,
            "num_hidden_layers": own.layers,
            "num_attention_heads": own.heads,
            "intermediate_size": own.ffn_width,
            "hidden_act": own.activation,
            "layer_norm_eps": own.norm_eps,
            "projection_dim": config.embed_width,
        }

    last = config.vocab_size - 1
    words = {"vocab_size": config.vocab_size, "max_position_embeddings": config.positions}
    marks = {"bos_token_id": last - 1, "eos_token_id": last, "pad_token_id": last}
    return {
        "model_type": "clip",
        "projection_dim": config.embed_width,
        "vision_config": tower(config.image) | {"image_size": _size(config), "patch_size": config.patch},
        "text_config": tower(config.text) | words | marks,
    }


def preprocessor_json(config: ClipConfig) -> dict[str, Any]:
    """CLIP's own way: the shorter side is resized, and the middle is cut out."""
    height, width = config.image_size
    return {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": height} if height == width else {"height": height, "width": width},
        "crop_size": {"height": height, "width": width},
        "image_mean": config.pixel_mean,
        "image_std": config.pixel_std,
    }


def require_early_activation(config: BertConfig) -> None:
    """The originals' copies of BERT are older than `quick_gelu`."""
    if config.activation not in ("gelu", "relu", "swish"):
        raise UnfitError(f"it lacks the activation {config.activation}")


def require_fixed_bert(config: BertConfig) -> None:
    """For UNITER's copy, whose norms do not read the config."""
    require_early_activation(config)
    if config.norm_eps != BertConfig.norm_eps:
        raise UnfitError(f"its norms have the epsilon {BertConfig.norm_eps}, not {config.norm_eps}")


def squared(config: ClipConfig, positions_LD: np.ndarray) -> tuple[ClipConfig, np.ndarray]:
    """`transformers` holds only a square of positions. This is one that it resamples to exactly the model's own."""
    side = max(config.grid)
    if min(config.grid) == side:
        return config, positions_LD

    def inverse(count: int) -> np.ndarray:
        shrink_NS = np.asarray(resampling(side, count, 0, side), np.float64)
        stretch_SN = np.asarray(resampling(count, side, 0, count), np.float64)
        return stretch_SN + np.linalg.pinv(shrink_NS) @ (np.eye(count) - shrink_NS @ stretch_SN)

    down_SH, across_SW = map(inverse, config.grid)
    patches_HWD = positions_LD[1:].reshape(*config.grid, -1)
    square_SSD = np.einsum("sh,hwd,tw->std", down_SH, patches_HWD, across_SW, optimize=True)
    table_LD = np.concatenate([positions_LD[:1], square_SSD.reshape(side**2, -1)], dtype=np.float32)
    return dataclasses.replace(config, grid=(side, side)), table_LD


def _write_bert(config: BertConfig, weights: Weights, layout: str | None) -> Writing:
    """With its head as `BertForMaskedLM` has it, and else as `BertModel` does."""
    if "mlm_head/bias" in weights:
        return Writing(config, weights, bert.key_table(config, "bert."))
    table = [dataclasses.replace(e, copies=()) for e in bert.key_table(config, "") if e.ours.startswith("trunk/")]
    return Writing(config, weights, table)


def _write_clip(config: ClipConfig, weights: Weights, layout: str | None) -> Writing:
    square, positions_LD = squared(config, weights[clip.POSITIONS])
    if square != config:
        height, width = config.image_size
        log.warning(
            f"The model reads pictures of {height} x {width}, and transformers holds only square ones. "
            "Give it pictures of that size there, with interpolate_pos_encoding=True."
        )
    table = clip.HUGGING_FACE.table(config.image.layers, config.text.layers)
    return Writing(square, weights | {clip.POSITIONS: positions_LD}, table)


def _describe_clip(config: ClipConfig, card: ModelCard, names: Collection[str]) -> Documents:
    if clip.HUGGING_FACE.first in names:
        return {CONFIG: clip_json(config), clip.PREPROCESSOR: preprocessor_json(config)}
    image, text = config.image, config.text
    image_sizes = {"image_size": _size(config), "patch_size": config.patch, "head_width": image.width // image.heads}
    text_sizes = {"context_length": config.positions, "vocab_size": config.vocab_size, "heads": text.heads}
    towers = {
        name: {"width": own.width, "layers": own.layers, "mlp_ratio": own.ffn_width / own.width} | sizes
        for name, own, sizes in (("vision_cfg", image, image_sizes), ("text_cfg", text, text_sizes))
    }
    stated = {"embed_dim": config.embed_width, "quick_gelu": image.activation == "quick_gelu"}
    pixels = {"mean": config.pixel_mean, "std": config.pixel_std}
    return {"open_clip_config.json": {"model_cfg": stated | towers, "preprocess_cfg": pixels}}


def clip_trunk(config: ClipConfig, lacks: tuple[str, ...] = ()) -> Trunk:
    """Returns the towers of a CLIP. Its preprocessor has the model's own size, also where that is not square."""
    documents = {clip.PREPROCESSOR: preprocessor_json(config)}
    return Trunk(CLIP_EXPORTER, config, _CLIP_PARTS, documents=documents, lacks=lacks)


def _size(config: ClipConfig) -> Any:
    height, width = config.image_size
    return height if height == width else [height, width]


BERT_EXPORTER: Exporter = Exporter(
    bert.BERT,
    _write_bert,
    lambda config, *_: {CONFIG: bert_json(config)},
    lambda config: [Trunk(BERT_EXPORTER, config, ("trunk/", "mlm_head/"))],
)
BART_EXPORTER: Exporter = Exporter(
    bart.BART,
    lambda config, weights, _: Writing(config, weights, bart.key_table(config, "")),
    lambda config, *_: {CONFIG: bart_json(config)},
    lambda config: [Trunk(BART_EXPORTER, config)],
)
CLIP_EXPORTER: Exporter = Exporter(
    clip.CLIP,
    _write_clip,
    _describe_clip,
    lambda config: [clip_trunk(config)],
)
