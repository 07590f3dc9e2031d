"""The key tables of CLIP4MC's files and of MineCLIP's."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.backbones.bert.weights import matrix_shape
from vlp_jax.backbones.clip.model import ClipConfig, TowerConfig
from vlp_jax.backbones.clip.weights import (
    CLIP,
    POSITIONS,
    Names,
    Stated,
    clip_json,
    clip_trunk,
    depth,
    mineclip_names,
    read_towers,
)
from vlp_jax.console import log
from vlp_jax.data.frames import USUAL_FRAMES
from vlp_jax.data.tokenizers.clip_pairs import read_clip_pairs
from vlp_jax.errors import UserError
from vlp_jax.recipes.clip4mc.model import GAPS, HEAD_WIDTH, MEAN_AND_STD, Clip4mc, Clip4mcConfig, Motion, TemporalConfig
from vlp_jax.weights.family import CONFIG, Backbone, Documents, ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, under

_OVER_GAPS = "temporal_encoder2.model."
_MOTION_ALIASES = (
    ("temporal_encoder.", "difference_encoder."),
    ("temporal_encoder.", "temporal_difference_encoder."),
    ("video_adapter.", "motion_adapter."),
)


@dataclasses.dataclass(frozen=True)
class KeyLayout:
    towers: Names
    temporal: str
    adapter: str  # with {} for video or text, as is `residual`
    residual: str
    stride: int = 2  # between the numbers of an adapter's linear layers
    aliases: tuple[tuple[str, str], ...] = ()  # a prefix, and another under which a file repeats those tensors


NATIVE = KeyLayout(
    mineclip_names("vit.", "gpt.", "logit_scale"),
    *("temporal_encoder.model.", "{}_adapter.adapter", "{}_adapter.residual_weight"),
)


def _official(top: str) -> KeyLayout:
    clip, head = f"{top}clip_model.", f"{top}reward_head."
    return KeyLayout(
        mineclip_names(f"{clip}vision_model.", f"{clip}text_model.", f"{clip}logit_scale"),
        *(f"{top}temporal_encoder.attn.model.", head + "{}_adapter", head + "{}_residual_weight"),
        stride=3,
        aliases=((f"{clip}vision_model.", f"{top}image_encoder."), (clip, f"{head}clip_model.")),
    )


_REKEYED = KeyLayout(  # the copy of MineCLIP that Plan4MC and COPL use
    mineclip_names("image_encoder.", "text_encoder.", "logit_scale"),
    *("temporal_encoder.model.", "reward_adapter.{}_adapter", "reward_adapter.{}_residual_weight"),
)
MINECLIP = _official("model.")
_LAYOUTS = (NATIVE, MINECLIP, _official(""), _REKEYED)


def key_table(config: Clip4mcConfig, layout: KeyLayout = NATIVE) -> Table:
    table = layout.towers.table(config.image.layers, config.text.layers)
    if config.temporal:
        table += under("temporal/", layout.temporal, _temporal_table(config.temporal))
    if config.over_gaps:
        table += under("over_gaps/", _OVER_GAPS, _temporal_table(config.over_gaps))
        table += layer_norm("motion_norm", "trans_layernorm")
    for side, layers in (("video", config.video_adapter), ("text", config.text_adapter)):
        table += [Entry(f"{side}_adapter/residual", layout.residual.format(side))] if layers else []
        for i in range(layers):
            table += linear(f"{side}_adapter/linear_{i}", f"{layout.adapter.format(side)}.{layout.stride * i}")
    aliases = layout.aliases if config.motion == "none" else _MOTION_ALIASES

    def copies(name: str) -> tuple[str, ...]:
        return tuple(other + name.removeprefix(own) for own, other in aliases if name.startswith(own))

    return [dataclasses.replace(entry, copies=copies(entry.theirs)) for entry in table]


def video_config(card: ModelCard) -> Clip4mcConfig:
    """Of a CLIP4MC or of a plain CLIP."""
    return Clip4mcConfig(**vars(CLIP.config_of(card))) if card.kind == CLIP.name else CLIP4MC.config_of(card)


def _temporal_table(config: TemporalConfig) -> Table:
    table = [Entry("positions", "pos_emb.emb.weight"), *layer_norm("norm", "norm")]
    for i in range(config.layers):
        attention, ffn = (f"attn_layers.layers.{2 * i + part}" for part in (0, 1))
        names = {"query": "q", "key": "k", "value": "v", "output": "out"}
        block = [Entry(f"attention/{own}/kernel", f"{attention}.1.to_{n}.weight", (1, 0)) for own, n in names.items()]
        block += layer_norm("attention_norm", f"{attention}.0.0") + layer_norm("ffn_norm", f"{ffn}.0.0")
        block += linear("ffn_in", f"{ffn}.1.net.0.proj") + linear("ffn_out", f"{ffn}.1.net.3")
        table += under(f"layer_{i}/", "", block)
    return table


def _layout(tensors: Mapping[str, np.ndarray]) -> KeyLayout | None:
    return next((layout for layout in _LAYOUTS if layout.towers.first in tensors), None)


def _read_temporal(source: TorchCheckpoint, prefix: str) -> TemporalConfig | None:
    if not any(name.startswith(prefix) for name in source.tensors):
        return None
    inner = matrix_shape(source, f"{prefix}attn_layers.layers.0.1.to_q.weight")[0]
    layers = (depth(source, f"{prefix}attn_layers.layers") + 1) // 2
    return TemporalConfig(layers, max(1, inner // HEAD_WIDTH), matrix_shape(source, f"{prefix}pos_emb.emb.weight")[0])


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    layout, stated = _layout(source.tensors) or NATIVE, Stated.of(source)
    clip, assumed = read_towers(source, layout.towers, stated, heads)
    temporal, over_gaps = _read_temporal(source, layout.temporal), _read_temporal(source, _OVER_GAPS)
    video, text = (-(-depth(source, layout.adapter.format(side)) // layout.stride) for side in ("video", "text"))
    aliased = any(name.startswith("difference_encoder.") for name in source.tensors)
    motion: Motion = "full" if over_gaps else "simple" if aliased else "none"
    frames = stated.frames or min(USUAL_FRAMES, temporal.positions if temporal else USUAL_FRAMES)
    config = Clip4mcConfig(
        **vars(clip),
        temporal=temporal,
        video_adapter=video,
        text_adapter=text,
        motion=motion,
        over_gaps=over_gaps,
        normalisation="minecraft",
        frames=frames,
    )
    check_frames(config, f"frames in the config of {source.origin}")
    return ImportPlan(config, key_table(config, layout), (), clip.vocab_size, None, assumed)


def check_frames(config: Clip4mcConfig, setting: str) -> None:
    fewest, most = 1 + max(GAPS[config.motion], default=0), config.temporal.positions if config.temporal else 256
    if not fewest <= config.frames <= most:
        raise UserError(f"This model reads {fewest} to {most} frames of a clip, not {config.frames}. Change {setting}.")


_KERNEL = "image/stem/kernel"


def _write(config: Clip4mcConfig, weights: Weights, layout: str | None) -> ExportPlan:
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
        return ExportPlan(config, weights, key_table(config))
    return ExportPlan(config, weights, key_table(config, MINECLIP), wrapper="state_dict")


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


def _trunks(config: Clip4mcConfig) -> list[Backbone]:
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


CLIP4MC: ModelFamily = ModelFamily(
    name="clip4mc",
    config_type=Clip4mcConfig,
    build=Clip4mc,
    matches=lambda tensors: _layout(tensors) is not None,
    read=_read,
    read_tokenizer=read_clip_pairs,
    write=_write,
    describe=_describe,
    backbones=_trunks,
    layouts=("mineclip",),
)
