"""Packs of clips, of captions, or of both. Every clip has as many frames, so a pack is just so many rows."""

import dataclasses
import functools

import numpy as np

from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.clips.clip_set import Clips
from vlp_jax.data.packing import Pack, PackShape, Rows, pad
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.texts import equal_text_index, final_mark_ids
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.pixeltext.crops import random_box

_SMALLEST_CROP = 0.2  # as a share of the frame


@dataclasses.dataclass(frozen=True)
class _ClipTask:
    clips: Clips
    size: int  # of a pack

    @functools.cached_property
    def shape(self) -> PackShape:
        return PackShape(self.size, {"clips": Rows(1, self.size)})

    @property
    def fingerprint(self) -> str:
        return self.clips.fingerprint

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"example": examples, "clips": np.ones_like(examples)}

    def _frames(self, clips: np.ndarray, count: int) -> np.ndarray:
        return pad([self.clips.frames(clip, count) for clip in clips.tolist()], self.size, np.uint8)


@dataclasses.dataclass(frozen=True)
class VideoTask(_ClipTask):
    """A split's clips, without their captions."""

    frames: int

    def __len__(self) -> int:
        return len(self.clips)

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return {"frames": self._frames(plan.drawn["example"], self.frames)}


@dataclasses.dataclass(frozen=True)
class TextTask(_ClipTask):
    """A split's captions, without their clips."""

    tokens: CachedArrays
    equal_texts: CachedArrays  # from `find_equal_texts`

    @property
    def relevance(self) -> Relevance:
        return Relevance.of(self.clips.caption_clips, len(self.clips), self.equal_texts)

    def __len__(self) -> int:
        return len(self.clips.caption_clips)

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return {"ids": pad(self.tokens["ids"][plan.drawn["example"]], self.size, np.int32)}


@dataclasses.dataclass(frozen=True)
class CaptionedClipTask(TextTask):
    """The task of training, whose example is a caption with its clip, and the random draws of its label swap."""

    frames: int
    crop: bool

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        clips = self.clips.caption_clips[plan.drawn["example"]]
        pack = super().load(plan, rng) | {
            "frames": self._frames(clips, self.frames),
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


def find_equal_texts(clips: Clips, tokens: CachedArrays, tokenizer: ClipPairs | None) -> CachedArrays:
    """Return the tables of a split's `Relevance`. Without a tokeniser, a final full stop cannot be told from a word."""
    marks = final_mark_ids(tokenizer.spellings()) if tokenizer else frozenset()
    words = (ids[1 : ids.argmax()] for ids in tokens["ids"])  # The end token has the largest id.
    inputs = (clips.fingerprint, tokens.name)
    return equal_text_index(inputs, words, marks, clips.caption_clips, len(clips))
