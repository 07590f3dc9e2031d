"""The settings of `clip`."""

from typing import Literal

from pydantic import Field

from vlp_jax.pixeltext.settings import TowerSettings
from vlp_jax.train.settings import BestSettings, DataSettings, Settings


class PictureData(DataSettings):
    """The `data` section, for captioned pictures."""

    captions_per_picture: int = Field(
        1, ge=1, le=64, description="The most captions that a picture brings to a step. They are drawn anew each epoch."
    )
    smallest_crop: float = Field(
        1.0, gt=0, le=1, description="Below 1, training reads a random box with at least this share of the picture."
    )
    flip: bool = Field(False, description="Whether training mirrors half of the pictures.")
    patch_share: float = Field(
        1.0, gt=0, le=1, description="The share of a picture's patches that the trained layers see in training."
    )

    @property
    def augments(self) -> bool:
        """Whether a picture's pixels differ from epoch to epoch."""
        return self.smallest_crop < 1 or self.flip


class ClipModelSettings(TowerSettings):
    """The `model` section."""

    image_size: int = Field(224, ge=1, le=1024, description="Without `init`: a picture's side, in pixels.")


class ClipSettings(Settings):
    """The settings of `clip`."""

    tokenizer: str = Field("", description="CLIP's folder or hub name, if the starting weights bring no tokeniser.")
    loss: Literal["softmax", "sigmoid"] = Field("softmax", description="CLIP's loss, or SigLIP's.")
    image_freeze_layer: int = Field(
        0, description="Freezes the image tower's layers below this one. A negative number counts from the top."
    )
    text_freeze_layer: int = Field(0, description="The same for the text tower.")
    cache_frozen: bool = Field(
        False,
        description="Whether the frozen layers run once for each picture and text, and the disk keeps the result.",
    )
    data: PictureData = PictureData()
    model: ClipModelSettings = ClipModelSettings()
    best: BestSettings = BestSettings(from_start=True)

    def frozen_layers(self, tower: str, depth: int) -> int:
        """Return how many of a tower's `depth` layers are frozen, from its stem up."""
        first_trained = self.text_freeze_layer if tower == "text" else self.image_freeze_layer
        if first_trained < 0:
            first_trained += depth
        return min(depth, max(first_trained, self.optimizer.freeze_below))
