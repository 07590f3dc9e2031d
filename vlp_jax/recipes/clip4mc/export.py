"""Exports CLIP4MC, under its own names or under MineCLIP's."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.frames import USUAL_FRAMES
from vlp_jax.models.clip import ClipConfig, TowerConfig
from vlp_jax.recipes.clip4mc.model import MEAN_AND_STD, Clip4mcConfig
from vlp_jax.recipes.clip4mc.weights import CLIP4MC, MINECLIP, NATIVE, key_table
from vlp_jax.weights.clip import POSITIONS
from vlp_jax.weights.export import CONFIG, Documents, Exporter, Trunk, UnfitError, Writing
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.trunks import clip_json, clip_trunk

_KERNEL = "image/stem/kernel"


def _write(config: Clip4mcConfig, weights: Weights, layout: str | None) -> Writing:
    """Only MineCLIP has a model without a temporal encoder."""
    _require_openai_towers(config)
    native = config.temporal and layout is None
    if native:
        _require_shared_adapter_layers(config, weights)
    elif config.motion != "none":
        raise UnfitError("MineCLIP has no motion branch")
    if config.normalisation != "minecraft":
        config, weights = dataclasses.replace(config, normalisation="minecraft"), _for_minecraft(config, weights)
        log.info("Folded the pixels' mean and deviation into the first layer, since the original has Minecraft's.")
    if native:
        return Writing(config, weights, key_table(config))
    return Writing(config, weights, key_table(config, MINECLIP), wrapper="state_dict")


def _require_openai_towers(config: Clip4mcConfig) -> None:
    for tower in (config.image, config.text):
        fixed = TowerConfig(tower.width, tower.layers, tower.heads, 4 * tower.width)
        if odd := [key for key, value in vars(fixed).items() if getattr(tower, key) != value]:
            raise UnfitError(f"its towers have the {odd[0]} {getattr(fixed, odd[0])}, not {getattr(tower, odd[0])}")


def _require_shared_adapter_layers(config: Clip4mcConfig, weights: Weights) -> None:
    """CLIP4MC's adapter.py repeats one module for all layers but the last."""
    for side, layers in (("video", config.video_adapter), ("text", config.text_adapter)):
        for name in ("kernel", "bias"):
            hidden = [weights[f"{side}_adapter/linear_{i}/{name}"] for i in range(layers - 1)]
            if not all(np.array_equal(other, hidden[0]) for other in hidden):
                raise UnfitError(f"the first {layers - 1} of {layers} {side} adapter layers would share one matrix")


def _for_minecraft(config: Clip4mcConfig, weights: Weights) -> Weights:
    """The patches' projection has no bias, so their positions take the constant."""
    mean_C, std_C = np.array(config.mean_and_std)
    their_mean_C, their_std_C = np.array(MEAN_AND_STD["minecraft"])
    kernel_PPCD, positions_LD = weights[_KERNEL], weights[POSITIONS].copy()
    positions_LD[1:] += np.einsum("pqcd,c->d", kernel_PPCD, (their_mean_C - mean_C) / std_C)
    kernel_PPCD = (kernel_PPCD * (their_std_C / std_C)[:, None]).astype(np.float32)
    return weights | {_KERNEL: kernel_PPCD, POSITIONS: positions_LD}


def _describe(config: Clip4mcConfig, card: ModelCard, names: Collection[str]) -> Documents:
    if config.frames != USUAL_FRAMES:
        log.warning(f"This model reads {config.frames} frames of a clip. The original's loader takes {USUAL_FRAMES}.")
    if config.motion != "none":
        log.warning("This model has a motion branch. Use the original's commit 428f5cc, not its last.")
    towers = {key: value for key, value in clip_json(config).items() if key.endswith("_config")}
    return {
        CONFIG: towers | {"image_size": list(config.image_size), "frames": config.frames},
        "config.yaml": _sections(config) if NATIVE.towers.first in names else _mineclips_arguments(config),
    }


def _sections(config: Clip4mcConfig) -> dict[str, Any]:
    """Those of CLIP4MC's config.yaml that describe the network."""

    def sizes(tower: TowerConfig) -> dict[str, int]:
        return {"width": tower.width, "layers": tower.layers, "heads": tower.heads}

    width = config.embed_width
    pictures = {"pretrained_resolution": 224, "image_resolution": list(config.image_size), "patch_size": config.patch}
    words = {"context_length": config.positions, "vocab_size": config.vocab_size}
    sections: dict[str, Any] = {
        "vit_config": pictures | sizes(config.image) | {"output_dim": width},
        "gpt_config": words | sizes(config.text) | {"embed_dim": width},
        "video_adapter_config": {"adapter_layers": config.video_adapter, "feature_dim": width},
        "text_adapter_config": {"adapter_layers": config.text_adapter, "feature_dim": width},
    }
    if own := config.temporal:
        sections["temporal_encoder_config"] = {
            "input_dim": width,
            "embed_dim": None,
            "depth": own.layers,
            "num_heads": own.heads,
            "max_seq_len": own.positions,
            "ff_glu": True,
            "ff_swish": True,
            "attn_one_kv_head": False,
            "rel_pos_bias": False,
        }
    return sections


def _mineclips_arguments(config: Clip4mcConfig) -> dict[str, Any]:
    temporal = config.temporal
    return {
        "arch": "vit_base_p16",
        "resolution": list(config.image_size),
        "pool_type": f"attn.d{temporal.layers}.nh{temporal.heads}.glusw" if temporal else "avg",
        "image_feature_dim": config.embed_width,
        "hidden_dim": config.embed_width,
        "mlp_adapter_spec": f"v0-{config.video_adapter}.t{config.text_adapter}",
    }


def _trunks(config: Clip4mcConfig) -> list[Trunk]:
    clip = ClipConfig(**{field.name: getattr(config, field.name) for field in dataclasses.fields(ClipConfig)})
    mean, std = config.mean_and_std
    parts = {
        "a temporal encoder": config.temporal is not None,
        "a video adapter": config.video_adapter > 0,
        "a text adapter": config.text_adapter > 0,
        "a motion branch": config.motion != "none",
    }
    lacks = tuple(part for part, is_present in parts.items() if is_present)
    return [clip_trunk(dataclasses.replace(clip, pixel_mean=mean, pixel_std=std), lacks)]


CLIP4MC_EXPORTER = Exporter(CLIP4MC, _write, _describe, _trunks, ("mineclip",))
