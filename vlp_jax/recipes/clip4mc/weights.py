"""CLIP4MC's model family, which includes MineCLIP: their key tables, and their import and export."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from vlp_jax.backbones.clip.config import TowerConfig
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.tables import ClipNames, TowerNames
from vlp_jax.backbones.clip.weights import CLIP, POSITIONS, ClipFileOptions, clip_backbone, clip_json, read_towers
from vlp_jax.console import log
from vlp_jax.data.clips.frames import USUAL_FRAMES
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError
from vlp_jax.recipes.clip4mc.model import GAPS, HEAD_WIDTH, MEAN_AND_STD, Clip4mc, Clip4mcConfig, Motion, TemporalConfig
from vlp_jax.weights.family import Backbone, ConfigFiles, ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, under

_KERNEL = "image/stem/kernel"
_OVER_GAPS = "temporal_encoder2.model."
_MOTION_ALIASES = (
    ("temporal_encoder.", "difference_encoder."),
    ("temporal_encoder.", "temporal_difference_encoder."),
    ("video_adapter.", "motion_adapter."),
)


# The key tables.


@dataclasses.dataclass(frozen=True)
class _Names:
    """What one program calls the model's tensors."""

    towers: ClipNames
    temporal: str
    adapter: str  # This and `residual` have {} for "video" or "text".
    residual: str
    stride: int = 2  # The step between the numbers of an adapter's linear layers.
    aliases: tuple[tuple[str, str], ...] = ()  # A prefix, and another under which a file repeats those tensors.


def _tower_names(image: str, text: str, logit_scale: str = "logit_scale") -> ClipNames:
    """Return MineCLIP's names for the towers under these prefixes. CLIP4MC has them too."""

    def tower(prefix: str, inputs: str, head_norm: str) -> TowerNames:
        return TowerNames(*(prefix + name for name in (inputs, "pos_embed", "blocks", head_norm, "projection")))

    towers = tower(image, "conv1.weight", "ln_post"), tower(text, "token_embedding.weight", "ln_final")
    return ClipNames(*towers, class_token=f"{image}cls_token", stem_norm=f"{image}ln_pre", logit_scale=logit_scale)


def _mineclip_names(prefix: str) -> _Names:
    clip = f"{prefix}clip_model."
    head = f"{prefix}reward_head."
    return _Names(
        _tower_names(f"{clip}vision_model.", f"{clip}text_model.", f"{clip}logit_scale"),
        temporal=f"{prefix}temporal_encoder.attn.model.",
        adapter=head + "{}_adapter",
        residual=head + "{}_residual_weight",
        stride=3,
        aliases=((f"{clip}vision_model.", f"{prefix}image_encoder."), (clip, f"{head}clip_model.")),
    )


_NATIVE = _Names(
    _tower_names("vit.", "gpt."),
    temporal="temporal_encoder.model.",
    adapter="{}_adapter.adapter",
    residual="{}_adapter.residual_weight",
)
_MINECLIP = _mineclip_names("model.")
_PLAN4MC = _Names(  # Plan4MC and COPL use this copy of MineCLIP.
    _tower_names("image_encoder.", "text_encoder."),
    temporal="temporal_encoder.model.",
    adapter="reward_adapter.{}_adapter",
    residual="reward_adapter.{}_residual_weight",
)
_KNOWN_NAMES = (_NATIVE, _MINECLIP, _mineclip_names(""), _PLAN4MC)


def key_table(config: Clip4mcConfig, names: _Names = _NATIVE) -> Table:
    """Return the key table under one program's names, by default CLIP4MC's own."""
    table = names.towers.key_table(config)
    if config.temporal:
        table += under("temporal/", names.temporal, _temporal_table(config.temporal))
    if config.over_gaps:
        table += under("over_gaps/", _OVER_GAPS, _temporal_table(config.over_gaps))
        table += layer_norm("motion_norm", "trans_layernorm")
    for side, layers in (("video", config.video_adapter), ("text", config.text_adapter)):
        if layers:
            table.append(Entry(f"{side}_adapter/residual", names.residual.format(side)))
        for i in range(layers):
            table += linear(f"{side}_adapter/linear_{i}", f"{names.adapter.format(side)}.{names.stride * i}")
    aliases = names.aliases if config.motion == "none" else _MOTION_ALIASES

    def copies(name: str) -> tuple[str, ...]:
        return tuple(alias + name.removeprefix(prefix) for prefix, alias in aliases if name.startswith(prefix))

    return [dataclasses.replace(entry, copies=copies(entry.theirs)) for entry in table]


def _temporal_table(config: TemporalConfig) -> Table:
    table = [Entry("positions", "pos_emb.emb.weight"), *layer_norm("norm", "norm")]
    for i in range(config.layers):
        attention = f"attn_layers.layers.{2 * i}"
        ffn = f"attn_layers.layers.{2 * i + 1}"
        block = [
            Entry("attention/query/kernel", f"{attention}.1.to_q.weight", axes=(1, 0)),
            Entry("attention/key/kernel", f"{attention}.1.to_k.weight", axes=(1, 0)),
            Entry("attention/value/kernel", f"{attention}.1.to_v.weight", axes=(1, 0)),
            Entry("attention/output/kernel", f"{attention}.1.to_out.weight", axes=(1, 0)),
            *layer_norm("attention_norm", f"{attention}.0.0"),
            *layer_norm("ffn_norm", f"{ffn}.0.0"),
            *linear("ffn_in", f"{ffn}.1.net.0.proj"),
            *linear("ffn_out", f"{ffn}.1.net.3"),
        ]
        table += under(f"layer_{i}/", "", block)
    return table


# Import.


def _names(source: TorchCheckpoint) -> _Names | None:
    return next((names for names in _KNOWN_NAMES if names.towers.class_token in source.tensors), None)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    names = _names(source) or _NATIVE
    options = ClipFileOptions.of(source)
    clip, heads_assumed = read_towers(source, names.towers, options, heads)
    temporal = _read_temporal(source, names.temporal)
    over_gaps = _read_temporal(source, _OVER_GAPS)
    motion: Motion = "none"
    if over_gaps:
        motion = "full"
    elif source.has("difference_encoder."):
        motion = "simple"
    config = Clip4mcConfig(
        **vars(clip),
        temporal=temporal,
        video_adapter=math.ceil(source.count_layers(names.adapter.format("video")) / names.stride),
        text_adapter=math.ceil(source.count_layers(names.adapter.format("text")) / names.stride),
        motion=motion,
        over_gaps=over_gaps,
        normalisation="minecraft",
        frames=options.frames or min(USUAL_FRAMES, temporal.positions if temporal else USUAL_FRAMES),
    )
    check_frames(config, f"frames in the config of {source.origin}")
    return ImportPlan(config, key_table(config, names), vocab_size=clip.vocab_size, heads_assumed=heads_assumed)


def _read_temporal(source: TorchCheckpoint, prefix: str) -> TemporalConfig | None:
    if not source.has(prefix):
        return None
    attention_width = source.matrix_shape(f"{prefix}attn_layers.layers.0.1.to_q.weight")[0]
    layers = (source.count_layers(f"{prefix}attn_layers.layers") + 1) // 2  # Each is an attention and a feed-forward.
    positions = source.matrix_shape(f"{prefix}pos_emb.emb.weight")[0]
    return TemporalConfig(layers, max(1, attention_width // HEAD_WIDTH), positions)


def video_config(card: ModelCard) -> Clip4mcConfig:
    """Return the config of a CLIP4MC, or that of a plain CLIP or SigLIP as a model of videos."""
    return CLIP4MC.config_of(card) if card.kind == CLIP4MC.name else Clip4mcConfig(**vars(CLIP.config_of(card)))


def check_frames(config: Clip4mcConfig, setting: str) -> None:
    """Refuse a number of frames that the model cannot read, and name the `setting` that gave it."""
    fewest = 1 + max(GAPS[config.motion], default=0)
    most = config.temporal.positions if config.temporal else 256
    if not fewest <= config.frames <= most:
        raise UserError(f"This model reads {fewest} to {most} frames of a clip, not {config.frames}. Change {setting}.")


# Export.


def _write(config: Clip4mcConfig, weights: Weights, layout: str | None) -> ExportPlan:
    """Write CLIP4MC's file or MineCLIP's. Only MineCLIP has a model without a temporal encoder."""
    if config.siglip:
        raise UnfitError("it has SigLIP's towers")
    if config.from_mean and config.temporal:
        raise UnfitError("it adds its temporal encoder's output to the mean of the frames (config.model.from_mean)")
    _require_openai_towers(config)
    native = config.temporal is not None and layout is None
    if native:
        _require_shared_adapter_layers(config, weights)
    elif config.motion != "none":
        raise UnfitError("MineCLIP has no motion branch")
    if config.normalisation != "minecraft":
        weights = _for_minecraft(config, weights)
        config = dataclasses.replace(config, normalisation="minecraft")
        log.info("Folded the pixels' mean and deviation into the first layer, since the original has Minecraft's.")
    if native:
        return ExportPlan(config, weights, key_table(config))
    return ExportPlan(config, weights, key_table(config, _MINECLIP), wrapper="state_dict")


def _require_openai_towers(config: Clip4mcConfig) -> None:
    for tower in (config.image, config.text):
        fixed = TowerConfig(tower.width, tower.layers, tower.heads, 4 * tower.width)
        for key, value in vars(fixed).items():
            if getattr(tower, key) != value:
                raise UnfitError(f"its towers have the {key} {value}, not {getattr(tower, key)}")


def _require_shared_adapter_layers(config: Clip4mcConfig, weights: Weights) -> None:
    """Refuse adapters that CLIP4MC cannot hold: its adapter.py repeats one module for all layers but the last."""
    for side, layers in (("video", config.video_adapter), ("text", config.text_adapter)):
        for name in ("kernel", "bias"):
            hidden = [weights[f"{side}_adapter/linear_{i}/{name}"] for i in range(layers - 1)]
            if not all(np.array_equal(other, hidden[0]) for other in hidden):
                raise UnfitError(f"the first {layers - 1} of {layers} {side} adapter layers would share one matrix")


def _for_minecraft(config: Clip4mcConfig, weights: Weights) -> Weights:
    """Return weights that compute the same from pixels with Minecraft's normalisation.

    The patches' projection has no bias, so their positions take the constant.
    """
    mean_C, std_C = np.array(config.mean_and_std)
    minecraft_mean_C, minecraft_std_C = np.array(MEAN_AND_STD["minecraft"])
    kernel_PPCD = weights[_KERNEL]
    positions_LD = weights[POSITIONS].copy()
    positions_LD[1:] += np.einsum("pqcd,c->d", kernel_PPCD, (minecraft_mean_C - mean_C) / std_C)
    kernel_PPCD = (kernel_PPCD * (minecraft_std_C / std_C)[:, None]).astype(np.float32)
    return weights | {_KERNEL: kernel_PPCD, POSITIONS: positions_LD}


def _config_files(config: Clip4mcConfig, card: ModelCard, tensor_names: Collection[str]) -> ConfigFiles:
    if config.frames != USUAL_FRAMES:
        log.warning(f"This model reads {config.frames} frames of a clip. The original's loader takes {USUAL_FRAMES}.")
    if config.motion != "none":
        log.warning("This model has a motion branch. Use the original's commit 428f5cc, not its last.")
    towers = {key: value for key, value in clip_json(config).items() if key.endswith("_config")}
    return {
        CONFIG: towers | {"image_size": list(config.image_size), "frames": config.frames},
        "config.yaml": _clip4mc_yaml(config) if _NATIVE.towers.class_token in tensor_names else _mineclip_yaml(config),
    }


def _clip4mc_yaml(config: Clip4mcConfig) -> dict[str, Any]:
    """Return the sections of CLIP4MC's config.yaml that describe the network."""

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
    if temporal := config.temporal:
        sections["temporal_encoder_config"] = {
            "input_dim": width,
            "embed_dim": None,
            "depth": temporal.layers,
            "num_heads": temporal.heads,
            "max_seq_len": temporal.positions,
            "ff_glu": True,
            "ff_swish": True,
            "attn_one_kv_head": False,
            "rel_pos_bias": False,
        }
    return sections


def _mineclip_yaml(config: Clip4mcConfig) -> dict[str, Any]:
    """Return the arguments of the class `MineCLIP`."""
    temporal = config.temporal
    return {
        "arch": "vit_base_p16",
        "resolution": list(config.image_size),
        "pool_type": f"attn.d{temporal.layers}.nh{temporal.heads}.glusw" if temporal else "avg",
        "image_feature_dim": config.embed_width,
        "hidden_dim": config.embed_width,
        "mlp_adapter_spec": f"v0-{config.video_adapter}.t{config.text_adapter}",
    }


def _backbones(config: Clip4mcConfig) -> list[Backbone]:
    parts = {
        "a temporal encoder": config.temporal is not None,
        "a video adapter": config.video_adapter > 0,
        "a text adapter": config.text_adapter > 0,
        "a motion branch": config.motion != "none",
    }
    lacks = tuple(part for part, is_present in parts.items() if is_present)
    if config.siglip:
        return [dataclasses.replace(backbone, lacks=lacks) for backbone in SIGLIP.backbones(config.towers)]
    return [clip_backbone(config.towers, lacks)]


CLIP4MC: ModelFamily = ModelFamily(
    name="clip4mc",
    config_type=Clip4mcConfig,
    build=Clip4mc,
    matches=lambda source: _names(source) is not None,
    read=_read,
    write=_write,
    config_files=_config_files,
    layouts=("mineclip",),
    backbones=_backbones,
    tokenizer_type=ClipPairs,
    usual_tokenizers=CLIP.usual_tokenizers,
)
