"""The settings of CLIP4MC. Where the original has the same flag, its name is kept."""

from typing import Annotated, Literal

from pydantic import Field

from vlp_jax.data import MAX_FRAMES
from vlp_jax.data.clips.original import Channels
from vlp_jax.pixeltext.settings import TowerSettings
from vlp_jax.train.settings import AnyCase, DataSettings, Section, Settings

Normalisation = Literal["clip", "minecraft"]
Ties = Literal["shared", "repeated"]


class ClipData(DataSettings):
    """The `data` section, for clips."""

    channels: Annotated[Channels | None, AnyCase] = Field(
        None, description="The order of colours in CLIP4MC's pickles, which need it."
    )
    crop: bool = Field(True, description="Whether training reads a random box of each clip, at the full size.")
    separate_videos: bool = Field(
        False, description="Whether training leaves out the clips of any video that a held-out split also has."
    )


class VideoModelSettings(TowerSettings):
    """The `model` section."""

    from_mean: bool = Field(
        False, description="Whether new parts start without effect, so that a clip is at first the mean of its frames."
    )
    temporal_layers: int = Field(2, ge=0, description="Of a new temporal encoder; with 0, frames are averaged.")
    temporal_heads: int = Field(8, ge=1, description="Of a new temporal encoder.")
    video_adapter_layers: int = Field(2, ge=0, description="Of a new adapter after the temporal encoder.")
    text_adapter_layers: int = Field(0, ge=0, description="Of a new adapter after the text tower.")
    frames: int | None = Field(
        None, ge=1, le=MAX_FRAMES, description="Frames read of a clip; if unset, those stored, or 16."
    )
    normalisation: Normalisation | None = Field(
        None, description="Whose mean and deviation pixels get; if unset, the starting model's, or CLIP's."
    )


class Swap(Section):
    """The `swap` section: when CLIP4MC's loss gives a pair a wrong label."""

    threshold: float = Field(0.02, gt=0, le=1, description="A clip whose entity covers less may get a wrong label.")
    most: float = Field(0.5, ge=0, le=1, description="The chance of that, if the entity covers nothing.")
    target: Literal["random", "first"] = Field(
        "random", description="The wrong label: any other pair of the step, or its first, as in the original."
    )


class Clip4mcSettings(Settings):
    """The settings of `clip4mc`."""

    may_change = (*Settings.may_change, "ties")
    scoring_keys = ("ties",)

    tokenizer: str = Field("", description="CLIP's folder or hub name, if the starting weights bring no tokeniser.")
    loss: Literal["plain", "swap"] = Field("plain", description="MineCLIP's InfoNCE, or CLIP4MC's with swapped labels.")
    video_freeze_layer: int = Field(
        0, description="Freezes the video side's layers below this one. A negative number counts from the top."
    )
    text_freeze_layer: int = Field(0, description="The same for the text side.")
    cache_frozen: bool = Field(
        False, description="Whether the frozen layers run once for each frame and text, and the disk keeps the result."
    )
    ties: Ties = Field(
        "shared", description="Whether a query with tied scores counts once, or at each tied rank as in the original."
    )
    swap: Swap = Swap()
    data: ClipData = ClipData()
    model: VideoModelSettings = VideoModelSettings()

    def frozen_layers(self, tower: str, depth: int) -> int:
        """Return how many layers are frozen on the side of the tower "image" or "text", which has `depth` layers.

        A side's layers are its tower's, then for video the temporal encoder, and then the adapter, even if it is empty.
        """
        first_trained, layers = self.video_freeze_layer, depth + 2
        if tower == "text":
            first_trained, layers = self.text_freeze_layer, depth + 1
        return max(0, first_trained + layers) if first_trained < 0 else first_trained
