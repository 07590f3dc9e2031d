"""CLIP4MC's model: CLIP's or SigLIP's towers with a temporal encoder and adapters, and the motion branch of 2023.

Shapes: B clips, T frames, D width, G gaps between frames.
"""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.data.clips.frames import USUAL_FRAMES, USUAL_SECONDS
from vlp_jax.nn.block import Block
from vlp_jax.nn.layers import apply_dense, layer_norm, unit_length
from vlp_jax.nn.resampling import resized
from vlp_jax.recipes.clip4mc.settings import Normalisation

Motion = Literal["none", "simple", "full"]
HEAD_WIDTH = 64  # of the temporal encoder, however wide its input is
GAPS = {"none": (), "simple": (1,), "full": (1, 2, 4, 3)}  # between the frames that the motion branch compares
_NORM_EPS = 1e-5
MEAN_AND_STD = {
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "minecraft": ((0.3331, 0.3245, 0.3051), (0.2439, 0.2493, 0.2873)),
}


@dataclasses.dataclass(frozen=True)
class TemporalConfig:
    """The sizes of a temporal encoder."""

    layers: int = 2
    heads: int = 8
    positions: int = 32


@dataclasses.dataclass(frozen=True)
class Clip4mcConfig(ClipConfig):
    """The sizes of a model. With the defaults it is plain CLIP, and a clip's feature is the mean of its frames'."""

    temporal: TemporalConfig | None = None
    video_adapter: int = 0  # layers
    text_adapter: int = 0
    motion: Motion = "none"
    over_gaps: TemporalConfig | None = None  # the second temporal encoder, of full motion
    normalisation: Normalisation = "clip"
    frames: int = USUAL_FRAMES
    seconds: float = USUAL_SECONDS  # of a typical training clip
    # Whether the temporal encoder's output is added to the mean of the frames, and does not replace it.
    # An index knows its model by the config's repr, which must stay as it is for models without this field.
    from_mean: bool = dataclasses.field(default=False, repr=False)

    @property
    def mean_and_std(self) -> tuple[tuple[float, float, float], tuple[float, float, float]]:
        """The statistics that pixels are normalised with: Minecraft's, or those of the CLIP that it started from."""
        return MEAN_AND_STD["minecraft"] if self.normalisation == "minecraft" else (self.pixel_mean, self.pixel_std)

    @property
    def towers(self) -> ClipConfig:
        """The config of the CLIP or SigLIP inside, which normalises pixels as this model does."""
        clip = ClipConfig(**{field.name: getattr(self, field.name) for field in dataclasses.fields(ClipConfig)})
        mean, std = self.mean_and_std
        return dataclasses.replace(clip, pixel_mean=mean, pixel_std=std)

    @property
    def stretches_frames(self) -> bool:
        """Whether a data set's frames are stretched to the towers' size. CLIP4MC fits its towers to the frames."""
        return self.siglip or self.from_mean


class Clip4mc(Clip):
    """CLIP for clips: the image tower reads each frame, and their features are pooled over time."""

    config: Clip4mcConfig

    def setup(self) -> None:
        super().setup()
        config = self.config
        self.temporal = TemporalEncoder(config.temporal, self.dtype) if config.temporal else None
        self.over_gaps = TemporalEncoder(config.over_gaps, self.dtype) if config.over_gaps else None
        self.motion_norm = layer_norm(_NORM_EPS, jnp.float32)
        self.video_adapter = Adapter(config.video_adapter, self.dtype)
        self.text_adapter = Adapter(config.text_adapter, self.dtype)

    @nn.nowrap
    def pictures(self, frames_BTHWC: jax.Array, crop_B4: jax.Array | None = None) -> TowerState:
        """Return the image tower's input, from RGB values up to 255. A crop is (top, left, height, width)."""
        size = self.config.image_size
        if crop_B4 is not None:
            cropped = jax.vmap(lambda frames, box: resized(frames, size, box, self.dtype))(frames_BTHWC, crop_B4)
            frames_BTHWC = jnp.round(cropped.clip(0, 255))
        mean_C, std_C = jnp.array(self.config.mean_and_std)
        return TowerState.of_images((frames_BTHWC.reshape(-1, *size, 3).astype(jnp.float32) / 255 - mean_C) / std_C)

    def frame_features(self, frames_BTHWC: jax.Array) -> jax.Array:
        return self.image(self.pictures(frames_BTHWC)).states.reshape(*frames_BTHWC.shape[:2], -1)

    def pooled(self, features_BTD: jax.Array) -> jax.Array:
        if not self.temporal:
            return features_BTD.mean(1)
        encoded_BD = self.temporal(features_BTD)
        return features_BTD.mean(1) + encoded_BD if self.config.from_mean else encoded_BD

    def branches(self, features_BTD: jax.Array) -> dict[str, jax.Array]:
        """Return a unit vector for each branch: "video", and "motion" if the model has it."""
        vectors = {"video": unit_length(self.video_adapter(self.pooled(features_BTD)))}
        if self.config.motion != "none":
            vectors["motion"] = unit_length(self._motion(features_BTD))
        return vectors

    def video_vectors(self, features_BTD: jax.Array) -> jax.Array:
        """Return the sum of the branches, whose inner product with a text's vector is the score."""
        return jnp.sum(jnp.stack(list(self.branches(features_BTD).values())), axis=0)

    def text_vectors(self, texts: TowerState) -> jax.Array:
        return unit_length(self.text_adapter(self.text(texts).states))

    def probe(self) -> tuple[jax.Array, ...]:
        image_1D, text_1D, scale = super().probe()
        return self.video_vectors(jnp.repeat(image_1D[None], self.config.frames, 1)), self.text_adapter(text_1D), scale

    def _motion(self, features_BTD: jax.Array) -> jax.Array:
        """Return the motion branch's feature, which pools pairs of frames that lie a gap apart."""
        rows, _, width = features_BTD.shape

        def across(gap: int) -> jax.Array:
            pairs_N2D = jnp.stack([features_BTD[:, gap:], features_BTD[:, :-gap]], axis=2).reshape(-1, 2, width)
            return self.pooled(self.pooled(pairs_N2D).reshape(rows, -1, width))

        by_gap_BGD = jnp.stack([across(gap) for gap in GAPS[self.config.motion]], axis=1)
        if self.over_gaps:
            return self.video_adapter(2 * jax.nn.sigmoid(self.motion_norm(self.over_gaps(by_gap_BGD))) - 1)
        return 2 * jax.nn.sigmoid(jax.nn.standardize(self.video_adapter(by_gap_BGD[:, 0]), epsilon=_NORM_EPS)) - 1


def neutral_weights(config: Clip4mcConfig) -> dict[str, np.ndarray]:
    """Return the zeros with which a `from_mean` model gives its towers' own vectors, whatever its other weights.

    They silence the last layer of each new part. An adapter then only scales its input, which keeps its direction.
    """
    width = config.embed_width
    shapes: dict[str, tuple[int, ...]] = {}
    if config.temporal:
        shapes |= {"temporal/norm/scale": (width,), "temporal/norm/bias": (width,)}
    for adapter, layers in (("video_adapter", config.video_adapter), ("text_adapter", config.text_adapter)):
        if layers:
            last = f"{adapter}/linear_{layers - 1}"
            shapes |= {f"{last}/kernel": (width, width), f"{last}/bias": (width,)}
    return {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}


class TemporalEncoder(nn.Module):
    """A transformer over a clip's frames, which returns the mean of its outputs."""

    config: TemporalConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        config = self.config
        rows, length, width = x_BTD.shape
        positions = self.param("positions", nn.initializers.normal(1.0), (config.positions, width))
        x_SD = (x_BTD + positions[:length] * width**-0.5).reshape(-1, width).astype(self.dtype)
        for i in range(config.layers):
            block = Block(
                config.heads,
                4 * width,
                "swish",
                _NORM_EPS,
                init_std=None,
                dtype=self.dtype,
                pre_norm=True,
                gated=True,
                head_width=HEAD_WIDTH,
                attention_bias=False,
                name=f"layer_{i}",
            )
            x_SD = block(x_SD, jnp.ones((rows, 1, 1), bool))
        return layer_norm(_NORM_EPS, jnp.float32, "norm")(x_SD).reshape(x_BTD.shape).mean(1)


class Adapter(nn.Module):
    """A few layers, mixed with their input. At first the input has 98% of the weight."""

    layers: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_BD: jax.Array) -> jax.Array:
        if not self.layers:
            return x_BD
        input_share = jax.nn.sigmoid(self.param("residual", nn.initializers.constant(4.0), ()))
        y_BD = x_BD
        for i in range(self.layers):
            y_BD = apply_dense(jax.nn.relu(y_BD) if i else y_BD, x_BD.shape[1], None, self.dtype, f"linear_{i}")
        return input_share * x_BD + (1 - input_share) * y_BD
