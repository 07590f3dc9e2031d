"""The key tables of CLIP, as each library names its tensors, and how its sizes are read from a file."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pydantic

from vlp_jax import files
from vlp_jax.backbones.bert.weights import checked_heads, matrix_shape
from vlp_jax.backbones.clip.model import Clip, ClipConfig, TowerConfig
from vlp_jax.console import log
from vlp_jax.data.tokenizers.clip_pairs import read_clip_pairs
from vlp_jax.errors import UserError, closest
from vlp_jax.nn.layers import ACTIVATIONS
from vlp_jax.nn.resampling import resampling, resized
from vlp_jax.weights.family import CONFIG, Backbone, Documents, ExportPlan, ImportPlan, ModelFamily
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, under

POSITIONS = "image/stem/positions"
PREPROCESSOR = "preprocessor_config.json"
_MINECRAFT_ASPECT = 256 / 160
_PARTS = ("query", "key", "value")
_BLOCK = [
    *(Entry(f"attention/{p}/kernel", "attn.in_proj_weight", (1, 0), part=(i, 3)) for i, p in enumerate(_PARTS)),
    *(Entry(f"attention/{p}/bias", "attn.in_proj_bias", part=(i, 3)) for i, p in enumerate(_PARTS)),
    *linear("attention/output", "attn.out_proj"),
    *layer_norm("attention_norm", "ln_1"),
    *linear("ffn_in", "mlp.c_fc"),
    *linear("ffn_out", "mlp.c_proj"),
    *layer_norm("ffn_norm", "ln_2"),
]
_HUGGING_FACE_BLOCK = [
    *(entry for part in _PARTS for entry in linear(f"attention/{part}", f"self_attn.{part[0]}_proj")),
    *linear("attention/output", "self_attn.out_proj"),
    *layer_norm("attention_norm", "layer_norm1"),
    *linear("ffn_in", "mlp.fc1"),
    *linear("ffn_out", "mlp.fc2"),
    *layer_norm("ffn_norm", "layer_norm2"),
]


@dataclasses.dataclass(frozen=True)
class TowerNames:
    inputs: str  # the patches' kernel, or the table of words
    positions: str
    blocks: str
    head_norm: str
    projection: str


@dataclasses.dataclass(frozen=True)
class Names:
    """What one library calls CLIP's tensors."""

    image: TowerNames
    text: TowerNames
    first: str
    stem_norm: str
    logit_scale: str = "logit_scale"
    hugging_face: bool = False  # which has blocks of its own, and stores the projections as linear layers

    def table(self, image_layers: int, text_layers: int) -> Table:
        table = [
            Entry("image/stem/kernel", self.image.inputs, (2, 3, 1, 0)),
            Entry("image/stem/first", self.first),
            *layer_norm("image/stem/norm", self.stem_norm),
            Entry("text/stem/words", self.text.inputs),
            Entry("logit_scale", self.logit_scale),
        ]
        block, axes = (_HUGGING_FACE_BLOCK, (1, 0)) if self.hugging_face else (_BLOCK, None)
        for ours, names, layers in (("image", self.image, image_layers), ("text", self.text, text_layers)):
            table.append(Entry(f"{ours}/stem/positions", names.positions))
            table += [e for i in range(layers) for e in under(f"{ours}/layer_{i}/", f"{names.blocks}.{i}.", block)]
            table += layer_norm(f"{ours}/head/norm", names.head_norm)
            table.append(Entry(f"{ours}/head/projection", names.projection, axes))
        return table


def _prefixed(prefix: str, *names: str) -> list[str]:
    return [prefix + name for name in names]


def mineclip_names(image: str, text: str, logit_scale: str) -> Names:
    """MineCLIP's and CLIP4MC's, under the prefixes of their towers."""
    return Names(
        TowerNames(*_prefixed(image, "conv1.weight", "pos_embed", "blocks", "ln_post", "projection")),
        TowerNames(*_prefixed(text, "token_embedding.weight", "pos_embed", "blocks", "ln_final", "projection")),
        f"{image}cls_token",
        f"{image}ln_pre",
        logit_scale,
    )


OPENAI = Names(
    TowerNames(
        *_prefixed("visual.", "conv1.weight", "positional_embedding", "transformer.resblocks", "ln_post", "proj")
    ),
    TowerNames(
        "token_embedding.weight", "positional_embedding", "transformer.resblocks", "ln_final", "text_projection"
    ),
    "visual.class_embedding",
    "visual.ln_pre",
)
HUGGING_FACE = Names(
    TowerNames(
        *_prefixed("vision_model.embeddings.", "patch_embedding.weight", "position_embedding.weight"),
        *_prefixed("vision_model.", "encoder.layers", "post_layernorm"),
        *["visual_projection.weight"],
    ),
    TowerNames(
        *_prefixed("text_model.embeddings.", "token_embedding.weight", "position_embedding.weight"),
        *_prefixed("text_model.", "encoder.layers", "final_layer_norm"),
        *["text_projection.weight"],
    ),
    "vision_model.embeddings.class_embedding",
    "vision_model.pre_layrnorm",
    hugging_face=True,
)


class _StatedTower(pydantic.BaseModel):
    """Under Hugging Face's names or open_clip's."""

    heads: int | None = pydantic.Field(None, validation_alias=pydantic.AliasChoices("num_attention_heads", "heads"))
    head_width: pydantic.PositiveInt | None = None
    hidden_act: str | None = None
    layer_norm_eps: pydantic.PositiveFloat = 1e-5
    pool_type: str = "tok"
    global_average_pool: bool = False
    no_causal_mask: bool = False


class _StatedPixels(pydantic.BaseModel):
    """How pictures are normalised, under Hugging Face's names or open_clip's."""

    mean: tuple[float, float, float] = pydantic.Field(
        ClipConfig.pixel_mean, validation_alias=pydantic.AliasChoices("image_mean", "mean")
    )
    std: tuple[pydantic.PositiveFloat, pydantic.PositiveFloat, pydantic.PositiveFloat] = pydantic.Field(
        ClipConfig.pixel_std, validation_alias=pydantic.AliasChoices("image_std", "std")
    )


class Stated(pydantic.BaseModel):
    """What a config says that tensors do not reveal. The last three keys are our own, for --model-config."""

    image: _StatedTower = pydantic.Field(
        _StatedTower(), validation_alias=pydantic.AliasChoices("vision_config", "vision_cfg")
    )
    text: _StatedTower = pydantic.Field(
        _StatedTower(), validation_alias=pydantic.AliasChoices("text_config", "text_cfg")
    )
    quick_gelu: bool | None = None
    activation: str | None = None
    image_size: tuple[pydantic.PositiveInt, pydantic.PositiveInt] | None = None
    frames: pydantic.PositiveInt | None = None

    @classmethod
    def of(cls, source: TorchCheckpoint, config: Mapping[str, Any] | None = None) -> "Stated":
        config = source.config if config is None else config
        if isinstance(inner := config.get("model_cfg"), dict):
            config = {"quick_gelu": False} | inner
        try:
            return cls.model_validate(config)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise UserError(f"The config of {source.origin} has a bad {place}. {fault['msg']}. Correct it.") from error


def depth(source: TorchCheckpoint, prefix: str) -> int:
    """How many numbers follow `prefix` in the tensors' names, gaps included."""
    numbered = re.compile(re.escape(prefix) + r"\.(\d{1,3})\.")
    return 1 + max((int(found[1]) for name in source.tensors if (found := numbered.match(name))), default=-1)


def read_towers(source: TorchCheckpoint, names: Names, stated: Stated, heads: Sequence[int]) -> tuple[ClipConfig, bool]:
    """Sizes come from the tensors and the rest from the config. Also says whether a head count is assumed."""
    towers, assumed = [], False
    for place, (own, told) in enumerate(((names.image, stated.image), (names.text, stated.text))):
        width = matrix_shape(source, own.positions)[1]
        count = heads[min(place, len(heads) - 1)] if heads else told.heads
        count = width // told.head_width if count is None and told.head_width else count
        inner = matrix_shape(source, f"{own.blocks}.0.mlp.{'fc1' if names.hugging_face else 'c_fc'}.weight")[0]
        activation = stated.activation or told.hidden_act or ("gelu" if stated.quick_gelu is False else "quick_gelu")
        if activation not in ACTIVATIONS:
            raise UserError(
                f"{source.origin}: the activation {activation!r} is unknown. {closest(activation, ACTIVATIONS)}"
            )
        if told.pool_type not in ("tok", "argmax"):
            raise UserError(f"{source.origin} pools by {told.pool_type}, unlike plain CLIP. Choose a plain CLIP.")
        if told.global_average_pool or told.no_causal_mask:
            raise UserError(f"{source.origin} has global_average_pool or no_causal_mask. Choose a plain CLIP.")
        sizes = (width, depth(source, own.blocks), checked_heads(source, width, count), inner)
        towers.append(TowerConfig(*sizes, activation, told.layer_norm_eps))
        assumed |= count is None
    kernel = source.tensors.get(names.image.inputs)
    if kernel is None or kernel.ndim != 4 or not kernel.size:
        raise UserError(f"{source.origin} lacks the kernel {names.image.inputs}. Check that it is a whole model.")
    patch, patches = kernel.shape[-1], matrix_shape(source, names.image.positions)[0] - 1
    embed_width = matrix_shape(source, names.text.projection)[0 if names.hugging_face else 1]
    vocab_size, positions = (matrix_shape(source, name)[0] for name in (names.text.inputs, names.text.positions))
    grid = _grid(source, patches, patch, stated.image_size)
    return ClipConfig(towers[0], towers[1], embed_width, patch, grid, vocab_size, positions), assumed


def with_grid(weights: Weights, old: tuple[int, int], new: tuple[int, int]) -> Weights:
    """With the table of positions resampled for another number of patches."""
    table = weights[POSITIONS]
    patches = np.asarray(resized(table[1:].reshape(1, *old, -1), new)).reshape(new[0] * new[1], -1)
    return weights | {POSITIONS: np.concatenate([table[:1], patches])}


def _grid(source: TorchCheckpoint, patches: int, patch: int, size: tuple[int, int] | None) -> tuple[int, int]:
    if size:
        if size[0] % patch or size[1] % patch or size[0] * size[1] != patches * patch**2:
            raise UserError(
                f"{source.origin} has {patches} patches of {patch} pixels, which do not make {size[0]} x {size[1]}. "
                "Correct image_size in its config."
            )
        return size[0] // patch, size[1] // patch
    grids = [(down, patches // down) for down in range(1, math.isqrt(patches) + 1) if patches % down == 0]
    if not grids:
        raise UserError(f"{source.origin} has no positions for patches. Use another copy.")
    down, across = min(grids, key=lambda grid: abs(math.log(grid[1] / grid[0] / _MINECRAFT_ASPECT)))
    if math.isqrt(patches) ** 2 == patches:
        return grids[-1]
    if across / down != _MINECRAFT_ASPECT:
        log.warning(
            f"{source.origin} does not state the size of its pictures: taking {down * patch} x {across * patch}. "
            'If that is wrong, convert it with a --model-config that holds {"image_size": [HEIGHT, WIDTH]}.'
        )
    return down, across


def _names(tensors: Mapping[str, np.ndarray]) -> Names | None:
    return next((names for names in (HUGGING_FACE, OPENAI) if names.image.inputs in tensors), None)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    names, config = _names(source.tensors) or OPENAI, source.config
    if names.image.projection not in source.tensors or "logit_bias" in source.tensors:
        raise UserError(
            f"{source.origin} is not a plain CLIP with a vision transformer, as {names.image.projection} or "
            "logit_bias shows. ResNet and SigLIP models do not fit: choose one such as ViT-B/16."
        )
    if names is OPENAI and not config and (own := source.find("open_clip_config.json")):
        config = files.read_options(own)
    stated = Stated.of(source, config)
    if names is OPENAI and stated.quick_gelu is None and not stated.activation:
        stated.quick_gelu = "input_resolution" in source.tensors or _in_halves(source)
        if "input_resolution" not in source.tensors:
            log.warning(
                f"{source.origin} does not state its activation: taking "
                f"{'quick_gelu, as OpenAI' if stated.quick_gelu else 'gelu, as open_clip'} does. If that is wrong, "
                'convert it with a --model-config that holds {"activation": "quick_gelu"} or "gelu".'
            )
    clip, assumed = read_towers(source, names, stated, heads)
    pixels = _read_pixels(source, config)
    clip = dataclasses.replace(clip, pixel_mean=pixels.mean, pixel_std=pixels.std)
    assumed &= "input_resolution" not in source.tensors and "model_cfg" not in config  # Both mean 64-wide heads.
    return ImportPlan(clip, names.table(clip.image.layers, clip.text.layers), (), clip.vocab_size, None, assumed)


def _read_pixels(source: TorchCheckpoint, config: Mapping[str, Any]) -> _StatedPixels:
    stated = config.get("preprocess_cfg")
    if stated is None and (path := source.find(PREPROCESSOR)):
        stated = files.read_options(path)
    try:
        return _StatedPixels.model_validate(stated or {})
    except pydantic.ValidationError as error:
        raise UserError(
            f"The pictures' mean or deviation in the config of {source.origin} is not three numbers. Correct it."
        ) from error


def _in_halves(source: TorchCheckpoint) -> bool:
    """OpenAI's code keeps the kernel in float16 and the positions in float32."""
    types = [
        source.tensors[name].dtype for name in (OPENAI.image.inputs, OPENAI.image.positions) if name in source.tensors
    ]
    return types == [np.float16, np.float32]


_CLIP_PARTS = ("image/", "text/", "logit_scale")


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


def _write_clip(config: ClipConfig, weights: Weights, layout: str | None) -> ExportPlan:
    square, positions_LD = squared(config, weights[POSITIONS])
    if square != config:
        height, width = config.image_size
        log.warning(
            f"The model reads pictures of {height} x {width}, and transformers holds only square ones. "
            "Give it pictures of that size there, with interpolate_pos_encoding=True."
        )
    table = HUGGING_FACE.table(config.image.layers, config.text.layers)
    return ExportPlan(square, weights | {POSITIONS: positions_LD}, table)


def _describe_clip(config: ClipConfig, card: ModelCard, names: Collection[str]) -> Documents:
    if HUGGING_FACE.first in names:
        return {CONFIG: clip_json(config), PREPROCESSOR: preprocessor_json(config)}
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


def clip_trunk(config: ClipConfig, lacks: tuple[str, ...] = ()) -> Backbone:
    """Returns the towers of a CLIP. Its preprocessor has the model's own size, also where that is not square."""
    documents = {PREPROCESSOR: preprocessor_json(config)}
    return Backbone(CLIP, config, _CLIP_PARTS, documents=documents, lacks=lacks)


def _size(config: ClipConfig) -> Any:
    height, width = config.image_size
    return height if height == width else [height, width]


CLIP: ModelFamily = ModelFamily(
    name="clip",
    config_type=ClipConfig,
    build=Clip,
    matches=lambda tensors: _names(tensors) is not None,
    read=_read,
    read_tokenizer=read_clip_pairs,
    write=_write_clip,
    describe=_describe_clip,
    backbones=lambda config: [clip_trunk(config)],
)
