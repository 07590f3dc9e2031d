"""A data set of clips with a validation split that is drawn from train."""

import functools
from collections.abc import Hashable, Iterator

import numpy as np

from vlp_jax.data import held_out
from vlp_jax.data.clip_pairs import ClipPairs
from vlp_jax.data.clips.clip_set import Clips, ClipSet
from vlp_jax.data.frames import Span
from vlp_jax.data.index import Index, digest


class HeldOutClipSet(ClipSet):
    """The clips of one video stay together, and so do copies."""

    def __init__(self, whole: ClipSet, share: float) -> None:
        self._whole, self._share = whole, share
        self.root, self.splits = whole.root, held_out.with_validation(whole.splits)
        self.size, self.frames, self.videos, self.has_texts = whole.size, whole.frames, whole.videos, whole.has_texts

    def _split(self, name: str) -> Clips:
        if name not in held_out.PARTS:
            return self._whole.split(name)
        return _ClipsPart(self._whole.split("train"), self._drawn[name])

    @functools.cached_property
    def _drawn(self) -> Index:
        fingerprint = self._whole.split("train").fingerprint
        return held_out.draw_validation(self.root, "clips", fingerprint, self._share, self._training_clips)

    def _training_clips(self) -> tuple[list[str], list[list[Hashable]]]:
        clips = self._whole.split("train")
        names = list(clips.names())
        if self.has_texts:
            keys = [held_out.content_key(clips.frames(clip, self.frames)) for clip in range(len(clips))]
        else:  # CLIP4MC's pickles take too long to read whole. Each has one transcript, which its copies share.
            keys = [held_out.content_key(ids) for ids in clips.tokens(None, 0)["ids"]]
        return names, [[Span.of(name).video, key] for name, key in zip(names, keys, strict=True)]


class _ClipsPart(Clips):
    """Some of the clips of `whole`, which `clips` names by their numbers in ascending order."""

    def __init__(self, whole: Clips, clips: np.ndarray) -> None:
        def build() -> dict[str, np.ndarray]:
            captions, caption_clips = held_out.renumbered(whole.caption_clips, clips)
            sizes = whole.entity_sizes[clips]
            return {"clips": clips, "captions": captions, "caption_clips": caption_clips, "entity_sizes": sizes}

        self._whole, self.fingerprint = whole, f"{whole.fingerprint}-{digest([clips]).item()[:16]}"
        self._index = Index("clips-part", self.fingerprint, build)

    @property
    def seconds(self) -> float:
        return self._whole.seconds

    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> Index:
        tokens = self._whole.tokens(tokenizer, positions)
        inputs = self.fingerprint, tokens.name
        return Index("clips-part-tokens", inputs, lambda: {"ids": tokens["ids"][self._index["captions"]]})

    def frames(self, clip: int, count: int) -> np.ndarray:
        return self._whole.frames(int(self._index["clips"][clip]), count)

    def names(self) -> Iterator[str]:
        return held_out.picked(self._whole.names(), self._index["clips"])

    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        return held_out.picked(self._whole.texts(tokenizer), self._index["captions"])
