"""The settings that the recipes on CLIP's towers share."""

from pydantic import Field

from vlp_jax.train.settings import Section


class TowerSettings(Section):
    """The sizes of towers that start from scratch."""

    width: int | None = Field(None, ge=1, description="Without `init`: both towers' width; if unset, ViT-B/16's sizes.")
    layers: int = Field(12, ge=1, description="Without `init`: the blocks of each tower.")
    heads: int | None = Field(
        None, ge=1, description="Without `init`: each tower's heads; if unset, its width over 64."
    )
    patch_size: int = Field(16, ge=1, description="Without `init`: a patch's side, in pixels.")
