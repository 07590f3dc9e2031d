"""The sizes and options of CLIP and SigLIP. It imports no JAX, since data workers need it."""

import dataclasses
from typing import Literal

DEFAULT_MODEL = "google/siglip2-base-patch16-224"


@dataclasses.dataclass(frozen=True)
class TowerConfig:
    """The sizes and options of one tower."""

    width: int
    layers: int
    heads: int
    ffn_width: int
    activation: str = "quick_gelu"
    norm_eps: float = 1e-5

    @property
    def depth(self) -> int:
        """The number of all its layers: the stem, the blocks and the head."""
        return self.layers + 2


@dataclasses.dataclass(frozen=True)
class ClipConfig:
    """The sizes of a CLIP or SigLIP, and how it reads pictures."""

    image: TowerConfig
    text: TowerConfig
    embed_width: int
    patch: int
    grid: tuple[int, int]  # The patches down and across.
    vocab_size: int
    positions: int = 77
    pixel_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)  # For RGB values up to 1.
    pixel_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    siglip: bool = False
    squash: bool = False  # Whether a picture is stretched to the model's size, and not cut to its aspect.
    resampling: Literal["bicubic", "bilinear"] = "bicubic"
    margin: int = 0  # The pixels at the right and bottom of a resized picture that no whole patch covers.

    @property
    def image_size(self) -> tuple[int, int]:
        return self.grid[0] * self.patch, self.grid[1] * self.patch

    def tower(self, name: str) -> TowerConfig:
        """Return the sizes of the tower "image" or "text"."""
        return self.text if name == "text" else self.image

    def state_shape(self, tower: str, layers: int, text_length: int) -> tuple[int, int]:
        """Return the positions and the width of one input's state after so many of a tower's layers."""
        sizes = self.tower(tower)
        if layers == sizes.depth:
            return 1, self.embed_width
        pools_patches = self.siglip and tower == "image"
        if layers == sizes.depth - 1 and not pools_patches:  # The last block computes only the position that is read.
            return 1, sizes.width
        patches = self.grid[0] * self.grid[1]
        return text_length if tower == "text" else patches + (not self.siglip), sizes.width
