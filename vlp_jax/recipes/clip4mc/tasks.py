"""Packs of clips, of captions, or of both. Every clip has as many frames, so a pack is just so many rows."""

import dataclasses
import functools

import numpy as np

from vlp_jax.data.clips.clip_set import Clips
from vlp_jax.data.packing import Pack, PackShape, Rows, pad
from vlp_jax.data.streams import PackPlan
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.pixeltext.crops import random_box
from vlp_jax.recipes.clip4mc.inputs import ClipInputs

_SMALLEST_CROP = 0.2  # as a share of the frame


@dataclasses.dataclass(frozen=True)
class _ClipTask:
    inputs: ClipInputs
    size: int  # of a pack

    @property
    def clips(self) -> Clips:
        return self.inputs.clips

    @functools.cached_property
    def shape(self) -> PackShape:
        return PackShape(self.size, {"clips": Rows(1, self.size)})

    @property
    def fingerprint(self) -> str:
        return self.clips.fingerprint

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"example": examples, "clips": np.ones_like(examples)}


@dataclasses.dataclass(frozen=True)
class VideoTask(_ClipTask):
    """A split's clips, without their captions."""

    def __len__(self) -> int:
        return len(self.clips)

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return self.inputs.frame_arrays(plan.drawn["example"], self.size)


@dataclasses.dataclass(frozen=True)
class TextTask(_ClipTask):
    """A split's captions, without their clips."""

    @property
    def relevance(self) -> Relevance:
        return self.inputs.relevance

    def __len__(self) -> int:
        return len(self.clips.caption_clips)

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return self.inputs.text_arrays(self.inputs.caption_texts[plan.drawn["example"]], self.size)


@dataclasses.dataclass(frozen=True)
class CaptionedClipTask(TextTask):
    """The task of training, whose example is a caption with its clip, and the random draws of its label swap."""

    crop: bool

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        clips = self.clips.caption_clips[plan.drawn["example"]]
        pack = super().load(plan, rng) | self.inputs.frame_arrays(clips, self.size)
        pack |= {
            "clip": pad(clips + 1, self.size, np.int32),  # 0 is padding.
            "entity_size": pad(np.nan_to_num(self.clips.entity_sizes[clips], nan=1), self.size, np.float32),
            "swap_draw": pad(rng.random((len(clips), 2), np.float32), self.size, np.float32),
            "target_draw": pad(rng.random((len(clips), 2), np.float32), self.size, np.float32),
        }
        relevance = self.relevance
        if relevance.repeats:
            pack["caption_text"] = pad(relevance.texts(plan.drawn["example"]), self.size, np.int32)
            pack["image_texts"] = pad(relevance.image_texts(clips, relevance.most_texts), self.size, np.int32)
        if self.crop:
            height, width = pack["frames"].shape[2:4]
            pack["crop"] = pad([random_box(height, width, _SMALLEST_CROP, rng) for _ in clips], self.size, np.int32)
        return pack
