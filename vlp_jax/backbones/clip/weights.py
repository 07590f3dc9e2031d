"""CLIP's model family: its import and export, and its counterpart in `transformers`. The key tables are next door.

Without a config, the activation is `quick_gelu`, or `gelu` for open_clip's files. A bare file with OpenAI's names is
judged by its dtypes, with a warning. The image is a square if the patches make one. Otherwise it is the shape nearest
to 160 x 256, with a warning if the aspect differs.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pydantic
from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from vlp_jax import files
from vlp_jax.backbones.clip.config import ClipConfig, TowerConfig
from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.backbones.clip.tables import HUGGING_FACE, OPENAI, ClipNames, TowerNames, as_hugging_face
from vlp_jax.console import log
from vlp_jax.data.tokenizers.clip_pairs import CLIP_PIECES, ClipPairs
from vlp_jax.errors import UserError
from vlp_jax.nn.resampling import bicubic_matrix, resized
from vlp_jax.weights.family import Backbone, ConfigFiles, Counterpart, ExportPlan, ImportPlan, ModelFamily, Outputs
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sizes import checked_activation, checked_heads, heads_of_stack
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint, invalid_field
from vlp_jax.weights.tables import Tensors, Weights
from vlp_jax.weights.verify import random_texts

POSITIONS = "image/stem/positions"
PREPROCESSOR = "preprocessor_config.json"
_OPEN_CLIP_CONFIG = "open_clip_config.json"
_OPENAI_MARK = "input_resolution"  # Only OpenAI's own archives have this tensor.
_MINECRAFT_ASPECT = 256 / 160
_RESAMPLINGS: dict[int | str, Any] = {2: "bilinear", 3: "bicubic", "bilinear": "bilinear", "bicubic": "bicubic"}


# Import.


class TowerOptions(pydantic.BaseModel):
    """A tower's section of a config file, under Hugging Face's names or open_clip's."""

    heads: int | None = Field(None, validation_alias=AliasChoices("num_attention_heads", "heads"))
    head_width: PositiveInt | None = None
    image_size: Any = None
    hidden_act: str | None = None
    layer_norm_eps: PositiveFloat = 1e-5
    pool_type: str = "tok"
    global_average_pool: bool = False
    no_causal_mask: bool = False


class _PixelOptions(pydantic.BaseModel):
    """How pictures are resized and normalised, under Hugging Face's names or open_clip's."""

    mean: tuple[float, float, float] = Field(ClipConfig.pixel_mean, validation_alias=AliasChoices("image_mean", "mean"))
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = Field(
        ClipConfig.pixel_std, validation_alias=AliasChoices("image_std", "std")
    )
    resampling: int | str = Field("bicubic", validation_alias=AliasChoices("resample", "interpolation"))
    do_center_crop: bool = True
    resize_mode: str = "shortest"


class ClipFileOptions(pydantic.BaseModel):
    """What a config file says that tensors do not reveal. The last three keys are our own, for --model-config."""

    image: TowerOptions = Field(TowerOptions(), validation_alias=AliasChoices("vision_config", "vision_cfg"))
    text: TowerOptions = Field(TowerOptions(), validation_alias=AliasChoices("text_config", "text_cfg"))
    quick_gelu: bool | None = None
    activation: str | None = None
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    frames: PositiveInt | None = None

    @classmethod
    def of(cls, source: TorchCheckpoint) -> "ClipFileOptions":
        config = source.config
        if isinstance(config.get("model_cfg"), dict):  # This is open_clip's file.
            config = {"quick_gelu": False} | config["model_cfg"]
        try:
            return cls.model_validate(config)
        except pydantic.ValidationError as error:
            fault = f"{invalid_field(error)}. {error.errors()[0]['msg']}"
            raise UserError(f"The config of {source.origin} has a bad {fault}. Correct it.") from error


def _names(source: TorchCheckpoint) -> ClipNames | None:
    return next((names for names in (HUGGING_FACE, OPENAI) if names.image.inputs in source.tensors), None)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    names = _names(source) or OPENAI
    if names.image.projection not in source.tensors or "logit_bias" in source.tensors:
        raise UserError(
            f"{source.origin} is not a plain CLIP with a vision transformer, as {names.image.projection} or "
            "logit_bias shows. Choose one such as ViT-B/16, or a SigLIP in the layout of transformers."
        )
    if names is OPENAI and not source.config and (path := source.find(_OPEN_CLIP_CONFIG)):
        source = dataclasses.replace(source, config=files.read_options(path))
    options = ClipFileOptions.of(source)
    if names is OPENAI and options.quick_gelu is None and not options.activation:
        options.quick_gelu = _guess_quick_gelu(source)

    config, heads_assumed = read_towers(source, names, options, heads)
    config = with_preprocessing(config, source)
    if _OPENAI_MARK in source.tensors or "model_cfg" in source.config:  # Both mean that heads are 64 wide.
        heads_assumed = False
    return ImportPlan(config, names.key_table(config), vocab_size=config.vocab_size, heads_assumed=heads_assumed)


def read_towers(
    source: TorchCheckpoint, names: ClipNames, options: ClipFileOptions, heads: Sequence[int]
) -> tuple[ClipConfig, bool]:
    """Return the config of the CLIP with these names, and whether a number of heads is a guess.

    Sizes come from the tensors, and the rest from `options`.
    """
    usual = "gelu" if options.quick_gelu is False else "quick_gelu"

    def read(tower: TowerNames, stated: TowerOptions, stack: int) -> tuple[TowerConfig, bool]:
        stated = stated.model_copy(update={"hidden_act": options.activation or stated.hidden_act or usual})
        return read_tower(source, tower, stated, heads_of_stack(heads, stack))

    image, image_assumed = read(names.image, options.image, 0)
    text, text_assumed = read(names.text, options.text, 1)
    patch = patch_size(source, names.image)
    patches = source.matrix_shape(names.image.positions)[0] - 1
    config = ClipConfig(
        image,
        text,
        embed_width=source.matrix_shape(names.text.projection)[0 if names.hugging_face else 1],
        vocab_size=source.matrix_shape(names.text.inputs)[0],
        positions=source.matrix_shape(names.text.positions)[0],
        patch=patch,
        grid=_grid(source, patches, patch, options.image_size),
    )
    return config, image_assumed or text_assumed


def read_tower(
    source: TorchCheckpoint, names: TowerNames, stated: TowerOptions, heads: int | None
) -> tuple[TowerConfig, bool]:
    """Return one tower's config, and whether its number of heads is a guess. `stated` must have the activation."""
    width = source.matrix_shape(names.positions)[1]
    if heads is None:
        heads = stated.heads
    if heads is None and stated.head_width:
        heads = width // stated.head_width
    ffn_in = "fc1" if names.blocks.endswith("encoder.layers") else "c_fc"
    ffn_width = source.matrix_shape(f"{names.blocks}.0.mlp.{ffn_in}.weight")[0]
    activation = checked_activation(source, stated.hidden_act or "", "the activation")
    _require_plain_tower(source, stated)
    sizes = (width, source.count_layers(names.blocks), checked_heads(source, width, heads), ffn_width)
    return TowerConfig(*sizes, activation, stated.layer_norm_eps), heads is None


def patch_size(source: TorchCheckpoint, names: TowerNames) -> int:
    """Return the side of the image tower's patches, in pixels."""
    kernel = source.tensors.get(names.inputs)
    if kernel is None or kernel.ndim != 4 or not kernel.size:
        raise UserError(f"{source.origin} lacks the kernel {names.inputs}. Check that it is a whole model.")
    return kernel.shape[-1]


def _require_plain_tower(source: TorchCheckpoint, stated: TowerOptions) -> None:
    if stated.pool_type not in ("tok", "argmax"):
        raise UserError(f"{source.origin} pools by {stated.pool_type}, unlike plain CLIP. Choose a plain CLIP.")
    if stated.global_average_pool or stated.no_causal_mask:
        raise UserError(f"{source.origin} has global_average_pool or no_causal_mask. Choose a plain CLIP.")


def _grid(source: TorchCheckpoint, patches: int, patch: int, size: tuple[int, int] | None) -> tuple[int, int]:
    """Return the patches down and across: as `size` has them, or else a square, or else nearest to Minecraft's."""
    if size:
        height, width = size
        if height % patch or width % patch or height * width != patches * patch**2:
            raise UserError(
                f"{source.origin} has {patches} patches of {patch} pixels, which do not make {height} x {width}. "
                "Correct image_size in its config."
            )
        return height // patch, width // patch
    if not patches:
        raise UserError(f"{source.origin} has no positions for patches. Use another copy.")
    side = math.isqrt(patches)
    if side**2 == patches:
        return side, side
    grids = [(down, patches // down) for down in range(1, side + 1) if patches % down == 0]
    down, across = min(grids, key=lambda grid: abs(math.log(grid[1] / grid[0] / _MINECRAFT_ASPECT)))
    if across / down != _MINECRAFT_ASPECT:
        log.warning(
            f"{source.origin} does not state the size of its pictures: taking {down * patch} x {across * patch}. "
            'If that is wrong, convert it with a --model-config that holds {"image_size": [HEIGHT, WIDTH]}.'
        )
    return down, across


def _guess_quick_gelu(source: TorchCheckpoint) -> bool:
    """Tell OpenAI's files, which use `quick_gelu`, from open_clip's, which have the same names."""
    if _OPENAI_MARK in source.tensors:
        return True
    # OpenAI's code keeps the kernel in float16 and the positions in float32.
    names = [name for name in (OPENAI.image.inputs, OPENAI.image.positions) if name in source.tensors]
    is_openai = [source.tensors[name].dtype for name in names] == [np.float16, np.float32]
    guess = "quick_gelu, as OpenAI" if is_openai else "gelu, as open_clip"
    log.warning(
        f"{source.origin} does not state its activation: taking {guess} does. If that is wrong, "
        'convert it with a --model-config that holds {"activation": "quick_gelu"} or "gelu".'
    )
    return is_openai


def with_preprocessing(config: ClipConfig, source: TorchCheckpoint) -> ClipConfig:
    """Return `config` with what the source's files say about resizing and normalising pictures."""
    stated = source.config.get("preprocess_cfg")
    if stated is None and (path := source.find(PREPROCESSOR)):
        stated = files.read_options(path)
    try:
        pixels = _PixelOptions.model_validate(stated or {})
    except pydantic.ValidationError as error:
        raise UserError(
            f"The pictures' mean or deviation in the config of {source.origin} is not three numbers. Correct it."
        ) from error
    if pixels.resampling not in _RESAMPLINGS:
        raise UserError(
            f"The config of {source.origin} resizes pictures by the method {pixels.resampling!r}. "
            "Set `resample` there to 2 (bilinear) or 3 (bicubic)."
        )
    return dataclasses.replace(
        config,
        pixel_mean=pixels.mean if "mean" in pixels.model_fields_set else config.pixel_mean,
        pixel_std=pixels.std if "std" in pixels.model_fields_set else config.pixel_std,
        squash=config.squash or not pixels.do_center_crop or pixels.resize_mode == "squash",
        resampling=_RESAMPLINGS[pixels.resampling],
    )


def with_grid(weights: Weights, old: tuple[int, int], new: tuple[int, int]) -> Weights:
    """Return the weights with the table of positions resampled for another grid of patches."""
    table_LD = weights[POSITIONS]
    patches_PD = np.asarray(resized(table_LD[1:].reshape(1, *old, -1), new)).reshape(new[0] * new[1], -1)
    return weights | {POSITIONS: np.concatenate([table_LD[:1], patches_PD])}


# Export.


def _write(config: ClipConfig, weights: Weights, layout: str | None) -> ExportPlan:
    square, positions_LD = _squared(config, weights[POSITIONS])
    if square != config:
        height, width = config.image_size
        log.warning(
            f"The model reads pictures of {height} x {width}, and transformers holds only square ones. "
            "Give it pictures of that size there, with interpolate_pos_encoding=True."
        )
    return ExportPlan(square, weights | {POSITIONS: positions_LD}, HUGGING_FACE.key_table(config))


def _squared(config: ClipConfig, positions_LD: np.ndarray) -> tuple[ClipConfig, np.ndarray]:
    """Return a square of positions, which is all that `transformers` holds, that it resamples to exactly these."""
    side = max(config.grid)
    if min(config.grid) == side:
        return config, positions_LD

    def inverse(count: int) -> np.ndarray:
        shrink_NS = np.asarray(bicubic_matrix(side, count, 0, side), np.float64)
        stretch_SN = np.asarray(bicubic_matrix(count, side, 0, count), np.float64)
        return stretch_SN + np.linalg.pinv(shrink_NS) @ (np.eye(count) - shrink_NS @ stretch_SN)

    down_SH, across_SW = map(inverse, config.grid)
    patches_HWD = positions_LD[1:].reshape(*config.grid, -1)
    square_SSD = np.einsum("sh,hwd,tw->std", down_SH, patches_HWD, across_SW, optimize=True)
    table_LD = np.concatenate([positions_LD[:1], square_SSD.reshape(side**2, -1)], dtype=np.float32)
    return dataclasses.replace(config, grid=(side, side)), table_LD


def _config_files(config: ClipConfig, card: ModelCard, tensor_names: Collection[str]) -> ConfigFiles:
    if HUGGING_FACE.class_token in tensor_names:
        return {CONFIG: clip_json(config), PREPROCESSOR: preprocessor_json(config)}
    return {_OPEN_CLIP_CONFIG: _open_clip_json(config)}


def clip_json(config: ClipConfig) -> dict[str, Any]:
    """Return the config.json that `transformers` reads."""
    projection = {"projection_dim": config.embed_width}
    last = config.vocab_size - 1
    words = {"vocab_size": config.vocab_size, "max_position_embeddings": config.positions}
    marks = {"bos_token_id": last - 1, "eos_token_id": last, "pad_token_id": last}
    return {
        "model_type": "clip",
        "projection_dim": config.embed_width,
        "vision_config": tower_json(config.image) | projection | _picture_sizes(config),
        "text_config": tower_json(config.text) | projection | words | marks,
    }


def tower_json(tower: TowerConfig) -> dict[str, Any]:
    """Return a tower's sizes under the names of `transformers`."""
    return {
        "hidden_size": tower.width,
        "num_hidden_layers": tower.layers,
        "num_attention_heads": tower.heads,
        "intermediate_size": tower.ffn_width,
        "hidden_act": tower.activation,
        "layer_norm_eps": tower.norm_eps,
    }


def preprocessor_json(config: ClipConfig) -> dict[str, Any]:
    """Return the file from which `transformers` prepares pictures as `inputs.fit_picture` does."""
    height, width = (side + config.margin for side in config.image_size)
    size = {"height": height, "width": width}
    pixels = {
        "resample": 2 if config.resampling == "bilinear" else 3,
        "image_mean": config.pixel_mean,
        "image_std": config.pixel_std,
    }
    if config.siglip:
        return {"image_processor_type": "SiglipImageProcessor", "size": size} | pixels
    return {
        "image_processor_type": "CLIPImageProcessor",
        "size": size if config.squash or height != width else {"shortest_edge": height},
        "do_center_crop": not config.squash,
        "crop_size": size,
    } | pixels


def _open_clip_json(config: ClipConfig) -> dict[str, Any]:
    def section(tower: TowerConfig) -> dict[str, Any]:
        return {"width": tower.width, "layers": tower.layers, "mlp_ratio": tower.ffn_width / tower.width}

    image, text = config.image, config.text
    words = {"context_length": config.positions, "vocab_size": config.vocab_size}
    model = {
        "embed_dim": config.embed_width,
        "quick_gelu": image.activation == "quick_gelu",
        "vision_cfg": section(image) | _picture_sizes(config) | {"head_width": image.width // image.heads},
        "text_cfg": section(text) | words | {"heads": text.heads},
    }
    pixels = {"mean": config.pixel_mean, "std": config.pixel_std, "interpolation": config.resampling}
    return {"model_cfg": model, "preprocess_cfg": pixels | {"resize_mode": "squash" if config.squash else "shortest"}}


def _picture_sizes(config: ClipConfig) -> dict[str, Any]:
    height, width = config.image_size
    return {"image_size": height if height == width else [height, width], "patch_size": config.patch}


def clip_backbone(config: ClipConfig, lacks: tuple[str, ...] = ()) -> Backbone:
    """Return a model's CLIP. Its preprocessor has the model's own size, also where that is not square."""
    config_files = {PREPROCESSOR: preprocessor_json(config)}
    return Backbone(CLIP, config, parts=("image/", "text/", "logit_scale"), config_files=config_files, lacks=lacks)


# The counterpart in `transformers`.


def _adapt(backbone: Backbone, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    state = as_hugging_face(tensors)
    config, positions_LD = _squared(backbone.config, state[HUGGING_FACE.image.positions])
    return clip_json(config), state | {HUGGING_FACE.image.positions: positions_LD}


def _random_inputs(config: ClipConfig, rng: np.random.Generator) -> list[np.ndarray]:
    (ids_BL,) = random_texts(config, rng)
    ids_BL[:, -2] = config.vocab_size - 1  # The end mark.
    return [ids_BL, rng.normal(size=(len(ids_BL), *config.image_size, 3)).astype(np.float32)]


def _run_jax(network: Clip, ids_BL: np.ndarray, pixels_BHWC: np.ndarray) -> Outputs:
    return {
        "image": network.image(TowerState.of_images(jnp.asarray(pixels_BHWC))).states,
        "text": network.text(TowerState.of_texts(jnp.asarray(ids_BL))).states,
        "scale": network.scale(),
    }


def _run_torch(model: Any, ids_BL: Any, pixels_BHWC: Any) -> Outputs:
    image = model.vision_model(pixel_values=pixels_BHWC.permute(0, 3, 1, 2), interpolate_pos_encoding=True)
    return {
        "image": model.visual_projection(image.pooler_output),
        "text": model.text_projection(model.text_model(input_ids=ids_BL).pooler_output),
        "scale": model.logit_scale.exp(),
    }


CLIP: ModelFamily = ModelFamily(
    name="clip",
    config_type=ClipConfig,
    build=Clip,
    matches=lambda source: _names(source) is not None,
    read=_read,
    write=_write,
    config_files=_config_files,
    backbones=lambda config: [clip_backbone(config)],
    counterpart=Counterpart(_adapt, _random_inputs, _run_jax, _run_torch),
    tokenizer_type=ClipPairs,
    usual_tokenizers={CLIP_PIECES: "openai/clip-vit-base-patch16"},
)
