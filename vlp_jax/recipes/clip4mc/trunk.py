"""CLIP4MC or MineCLIP under a user's own head. A clip takes the place of a picture."""

from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.data.clips.clip_set import ClipSet
from vlp_jax.data.clips.opening import names_clip_set, open_clips
from vlp_jax.data.packing import Pack, pad, places_in_groups
from vlp_jax.data.store import is_prepared
from vlp_jax.data.streams import Task
from vlp_jax.errors import UserError
from vlp_jax.heads.pixel_trunks import PixelTrunk
from vlp_jax.heads.targets import SplitListing
from vlp_jax.heads.tasks import RowLoader
from vlp_jax.heads.trunk import Arrays
from vlp_jax.inference import clips
from vlp_jax.inference.predictor import checked_list
from vlp_jax.nn.answering import Inputs
from vlp_jax.pixeltext.frozen import cached_state
from vlp_jax.recipes.clip4mc.inputs import ClipInputs
from vlp_jax.recipes.clip4mc.model import Clip4mc
from vlp_jax.recipes.clip4mc.recipe import video_text_rule
from vlp_jax.recipes.clip4mc.settings import Clip4mcSettings
from vlp_jax.recipes.clip4mc.weights import CLIP4MC
from vlp_jax.train.recipe import ParameterRule
from vlp_jax.weights.folder import ModelCard

_TEXT_PARTS = ("text/", "text_adapter/")
_VIDEO_PARTS = ("image/", "temporal/", "over_gaps/", "motion_norm/", "video_adapter/")


class Clip4mcTrunk(PixelTrunk):
    """The model whose vectors are those of `embed_texts` and `embed_clips`. Its `regions` are the frames' features."""

    families = (CLIP4MC,)
    examples_at_once = 2

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        super().__init__(name, card, inputs, dropout, dtype)
        self.network = Clip4mc(self.config, dtype)
        self.parts = {"both": _TEXT_PARTS + _VIDEO_PARTS, "text": _TEXT_PARTS, "pictures": _VIDEO_PARTS}[inputs]
        if self.reads_pictures:
            self.widths["regions"] = self.config.embed_width

    def parameter_rule(self, path: str) -> ParameterRule:
        return video_text_rule(path, self.config, Clip4mcSettings(recipe="clip4mc"))

    @property
    def towers(self) -> Clip:
        return Clip(self.config.towers, self.network.dtype)

    @property
    def region_layers(self) -> int:
        return self.config.image.depth

    def text_vectors(self, model: Clip4mc, state: TowerState) -> jax.Array:
        return model.text_vectors(state)

    def picture_features(self, model: Clip4mc, pack: Pack) -> Arrays:
        if "image_states" in pack:
            states_NLD = pack["image_states"].reshape(-1, *pack["image_states"].shape[2:])
            state = cached_state(model, "image", self.cached_layers["image"], states_NLD, None)
        else:
            state = model.pictures(pack["frames"])
        frames_NTD = model.image(state).states.reshape(len(pack["real"]), -1, self.config.embed_width)
        return {
            "image": model.video_vectors(frames_NTD),
            "regions": frames_NTD,
            "region_mask": jnp.ones(frames_NTD.shape[:2], bool),
        }

    def open(self, path: str, held_out: float) -> ClipSet:
        root = Path(path).expanduser()
        if names_clip_set(path) and root.exists() and not is_prepared(root):
            raise UserError(
                f"{path} holds CLIP4MC's own files, and a head of your own reads a prepared data set. "
                "Make one with `vlp-jax prepare CAPTIONS --videos VIDEOS --out DIR`."
            )
        data = open_clips(path, None, held_out=held_out)
        if self.reads_pictures and not self.config.stretches_frames:
            data.require_size(self.config.image_size, self.name)
        return data

    def check_split(self, data: ClipSet, split: str, *, training: bool) -> None:
        self.require_readable(list(data.split(split).texts(None)))

    def split(self, data: ClipSet, split: str, examples_per_pack: int) -> tuple[Task, SplitListing]:
        """Return the task and the listing, in which a text's id is CLIP#N for its place among its clip's."""
        stored = data.split(split)
        inputs = self.opened[split] = ClipInputs(stored, self.tokenizer, self.config.towers, self.config.frames)
        names, clip_N = list(stored.names()), stored.caption_clips
        ids = [f"{names[clip]}#{place}" for clip, place in zip(clip_N, places_in_groups(clip_N), strict=True)]
        listing = SplitListing(names, clip_N, zip(ids, stored.texts(None), strict=True))
        return self.split_task(inputs, inputs.frame_arrays, listing, examples_per_pack, stored.fingerprint), listing

    def picture_loader(self, images: Iterable[clips.Clip]) -> tuple[RowLoader, int]:
        if isinstance(images, np.ndarray) and images.ndim == 5:
            images = list(images)
        given = checked_list(images, clips.Clip, "clip", "a path or a uint8 array")
        reader = clips.ClipReader(self.config.frames, self.config.image_size)

        def load(numbers: np.ndarray, capacity: int) -> Pack:
            frames = [reader.read(given[number], f"Clip {number + 1}") for number in numbers]
            return {"frames": pad(frames, capacity, np.uint8)}

        return load, len(given)
