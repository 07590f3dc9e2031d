"""CLIP or SigLIP under a user's own head."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.weights import CLIP
from vlp_jax.data.captions.pictures import PictureSet, open_pictures
from vlp_jax.data.packing import Pack, pad
from vlp_jax.data.streams import Task
from vlp_jax.heads.pixel_trunks import PixelTrunk
from vlp_jax.heads.targets import SplitListing
from vlp_jax.heads.tasks import RowLoader
from vlp_jax.heads.trunk import Arrays
from vlp_jax.inference.photos import checked_photos
from vlp_jax.nn.answering import Inputs
from vlp_jax.nn.layers import unit_length
from vlp_jax.pixeltext.frozen import cached_state
from vlp_jax.recipes.clip.inputs import SplitInputs
from vlp_jax.recipes.clip.predictor import Photo, read_pixels
from vlp_jax.recipes.clip.recipe import tower_rule
from vlp_jax.train.recipe import ParameterRule
from vlp_jax.weights.folder import ModelCard


class ClipTrunk(PixelTrunk):
    """The towers, whose vectors are those of `embed_texts` and `embed_images`."""

    families = (SIGLIP, CLIP)

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        super().__init__(name, card, inputs, dropout, dtype)
        self.network = Clip(self.config, dtype)
        self.parts = {"both": ("text/", "image/"), "text": ("text/",), "pictures": ("image/",)}[inputs]

    def parameter_rule(self, path: str) -> ParameterRule:
        return tower_rule(path, self.config)

    @property
    def region_layers(self) -> int:
        """All layers that compute every patch. CLIP's last block computes only its class token."""
        return self.config.image.depth - (1 if self.config.siglip else 2)

    def text_vectors(self, model: Clip, state: TowerState) -> jax.Array:
        return unit_length(model.text(state).states.astype(jnp.float32))

    def picture_features(self, model: Clip, pack: Pack) -> Arrays:
        if "image_states" in pack:
            state = cached_state(model, "image", self.cached_layers["image"], pack["image_states"], None)
        else:
            state = model.picture_input(pack["pixels"])
        state = model.image(state, self.region_layers)
        patches_NRD = state.states.reshape(len(pack["real"]), -1, state.states.shape[-1])
        if not self.config.siglip:  # The class token comes first.
            patches_NRD = patches_NRD[:, 1:]
        return {
            "image": unit_length(model.image(state).states.astype(jnp.float32)),
            "regions": patches_NRD,
            "region_mask": jnp.ones(patches_NRD.shape[:2], bool),
        }

    def open(self, path: str, held_out: float) -> PictureSet:
        return open_pictures(path, held_out)

    def check_split(self, data: PictureSet, split: str, *, training: bool) -> None:
        self.require_readable(data.split(split).texts())

    def split(self, data: PictureSet, split: str, examples_per_pack: int) -> tuple[Task, SplitListing]:
        pictures = data.split(split)
        inputs = self.opened[split] = SplitInputs(pictures, self.tokenizer, self.config)
        listing = SplitListing(pictures.names(), pictures.caption_images, pictures.captions(), pictures.labels())
        return self.split_task(inputs, inputs.picture_arrays, listing, examples_per_pack, pictures.fingerprint), listing

    def picture_loader(self, images: Iterable[Photo]) -> tuple[RowLoader, int]:
        photos = checked_photos(images)

        def load(numbers: np.ndarray, capacity: int) -> Pack:
            return {"pixels": pad([read_pixels(photos[number], self.config) for number in numbers], capacity, np.uint8)}

        return load, len(photos)
