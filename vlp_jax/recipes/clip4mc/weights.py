"""The key tables of CLIP4MC's files and of MineCLIP's."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.data.clip_pairs import read_clip_pairs
from vlp_jax.data.frames import USUAL_FRAMES
from vlp_jax.errors import UserError
from vlp_jax.recipes.clip4mc.model import GAPS, HEAD_WIDTH, Clip4mc, Clip4mcConfig, Motion, TemporalConfig
from vlp_jax.weights.bert import matrix_shape
from vlp_jax.weights.clip import CLIP, Names, Stated, depth, mineclip_names, read_towers
from vlp_jax.weights.convert import Kind, Reading
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import Source
from vlp_jax.weights.tables import Entry, Table, layer_norm, linear, under

_OVER_GAPS = "temporal_encoder2.model."
_MOTION_ALIASES = (
    ("temporal_encoder.", "difference_encoder."),
    ("temporal_encoder.", "temporal_difference_encoder."),
    ("video_adapter.", "motion_adapter."),
)


@dataclasses.dataclass(frozen=True)
class Layout:
    towers: Names
    temporal: str
    adapter: str  # with {} for video or text, as is `residual`
    residual: str
    stride: int = 2  # between the numbers of an adapter's linear layers
    aliases: tuple[tuple[str, str], ...] = ()  # a prefix, and another under which a file repeats those tensors


NATIVE = Layout(
    mineclip_names("vit.", "gpt.", "logit_scale"),
    *("temporal_encoder.model.", "{}_adapter.adapter", "{}_adapter.residual_weight"),
)


def _official(top: str) -> Layout:
    clip, head = f"{top}clip_model.", f"{top}reward_head."
    return Layout(
        mineclip_names(f"{clip}vision_model.", f"{clip}text_model.", f"{clip}logit_scale"),
        *(f"{top}temporal_encoder.attn.model.", head + "{}_adapter", head + "{}_residual_weight"),
        stride=3,
        aliases=((f"{clip}vision_model.", f"{top}image_encoder."), (clip, f"{head}clip_model.")),
    )


_REKEYED = Layout(  # the copy of MineCLIP that Plan4MC and COPL use
    mineclip_names("image_encoder.", "text_encoder.", "logit_scale"),
    *("temporal_encoder.model.", "reward_adapter.{}_adapter", "reward_adapter.{}_residual_weight"),
)
MINECLIP = _official("model.")
_LAYOUTS = (NATIVE, MINECLIP, _official(""), _REKEYED)


def key_table(config: Clip4mcConfig, layout: Layout = NATIVE) -> Table:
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


def _layout(tensors: Mapping[str, np.ndarray]) -> Layout | None:
    return next((layout for layout in _LAYOUTS if layout.towers.first in tensors), None)


def _read_temporal(source: Source, prefix: str) -> TemporalConfig | None:
    if not any(name.startswith(prefix) for name in source.tensors):
        return None
    inner = matrix_shape(source, f"{prefix}attn_layers.layers.0.1.to_q.weight")[0]
    layers = (depth(source, f"{prefix}attn_layers.layers") + 1) // 2
    return TemporalConfig(layers, max(1, inner // HEAD_WIDTH), matrix_shape(source, f"{prefix}pos_emb.emb.weight")[0])


def _read(source: Source, heads: Sequence[int]) -> Reading:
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
    return Reading(config, key_table(config, layout), (), clip.vocab_size, None, assumed)


def check_frames(config: Clip4mcConfig, setting: str) -> None:
    fewest, most = 1 + max(GAPS[config.motion], default=0), config.temporal.positions if config.temporal else 256
    if not fewest <= config.frames <= most:
        raise UserError(f"This model reads {fewest} to {most} frames of a clip, not {config.frames}. Change {setting}.")


CLIP4MC = Kind("clip4mc", Clip4mcConfig, Clip4mc, lambda tensors: _layout(tensors) is not None, _read, read_clip_pairs)
