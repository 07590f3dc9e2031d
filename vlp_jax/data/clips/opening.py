"""Opens what `data.path` names for a recipe that reads clips."""

import functools
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np

from vlp_jax.console import log
from vlp_jax.data import splits
from vlp_jax.data.cached import CachedArrays, digest
from vlp_jax.data.clips import demo
from vlp_jax.data.clips.clip_set import Clips, ClipSet, PreparedClipSet
from vlp_jax.data.clips.original import Channels, PickledClipSet
from vlp_jax.data.frames import ClipSpan
from vlp_jax.data.splits import needs_validation
from vlp_jax.data.store import MANIFEST, Dataset, is_prepared, partial_folder
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError

_LOG = "log.json"
_FORMS = f"Give a folder made by `vlp-jax prepare` from videos, CLIP4MC's log file, or {demo.CLIPS}."


def names_clip_set(path: str) -> bool:
    """Whether `path` is meant as a data set, and not as videos."""
    root = Path(path).expanduser()
    return path == demo.CLIPS or is_prepared(root) or root.suffix.lower() == ".json" or (root / _LOG).is_file()


def open_clips(
    path: str, channels: Channels | None, option: str = "--config.data.channels=", held_out: float = 0.0
) -> ClipSet:
    """Open a data set of clips. If it has no validation split, the share `held_out` of train serves as one."""
    data = _open(path, channels, option)
    return HeldOutClipSet(data, held_out) if needs_validation(data.splits, held_out) else data


def _open(path: str, channels: Channels | None, option: str) -> ClipSet:
    if not path:
        raise UserError(f"config.data.path is not set. {_FORMS}")
    root = demo.clips_dataset() if path == demo.CLIPS else Path(path).expanduser()
    if (root / MANIFEST).is_file() or partial_folder(root).exists():
        if channels == "bgr":
            log.warning(f"{option}bgr is for CLIP4MC's pickles, and does nothing to {root}.")
        return PreparedClipSet(Dataset(root))
    file = root / _LOG if root.is_dir() else root
    if not file.is_file() or file.suffix.lower() in (".csv", ".tsv", ".vtt", ".srt", ".mp4"):
        raise UserError(f"{root} {'is not a data set of clips' if root.exists() else 'does not exist'}. {_FORMS}")
    return PickledClipSet(file, channels, option)


class HeldOutClipSet(ClipSet):
    """The clips of one video stay together, and so do copies."""

    def __init__(self, whole: ClipSet, share: float) -> None:
        self._whole, self._share = whole, share
        self.root, self.splits = whole.root, splits.with_validation(whole.splits)
        self.size, self.frames, self.videos, self.has_texts = whole.size, whole.frames, whole.videos, whole.has_texts

    def _split(self, name: str) -> Clips:
        if name not in splits.PARTS:
            return self._whole.split(name)
        return _ClipsPart(self._whole.split("train"), self._drawn[name])

    @functools.cached_property
    def _drawn(self) -> CachedArrays:
        fingerprint = self._whole.split("train").fingerprint
        return splits.draw_validation(self.root, "clips", fingerprint, self._share, self._training_clips)

    def _training_clips(self) -> tuple[list[str], list[list[Hashable]]]:
        clips = self._whole.split("train")
        names = list(clips.names())
        if self.has_texts:
            keys = [splits.content_key(clips.frames(clip, self.frames)) for clip in range(len(clips))]
        else:  # CLIP4MC's pickles take too long to read whole. Each has one transcript, which its copies share.
            keys = [splits.content_key(ids) for ids in clips.tokens(None, 0)["ids"]]
        return names, [[ClipSpan.of(name).video, key] for name, key in zip(names, keys, strict=True)]


class _ClipsPart(Clips):
    """Some of the clips of `whole`, which `clips` names by their numbers in ascending order."""

    def __init__(self, whole: Clips, clips: np.ndarray) -> None:
        def build() -> dict[str, np.ndarray]:
            captions, caption_clips = splits.renumbered(whole.caption_clips, clips)
            sizes = whole.entity_sizes[clips]
            return {"clips": clips, "captions": captions, "caption_clips": caption_clips, "entity_sizes": sizes}

        self._whole, self.fingerprint = whole, f"{whole.fingerprint}-{digest([clips]).item()[:16]}"
        self._index = CachedArrays("clips-part", self.fingerprint, build)

    @property
    def seconds(self) -> float:
        return self._whole.seconds

    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> CachedArrays:
        tokens = self._whole.tokens(tokenizer, positions)
        inputs = self.fingerprint, tokens.name
        return CachedArrays("clips-part-tokens", inputs, lambda: {"ids": tokens["ids"][self._index["captions"]]})

    def frames(self, clip: int, count: int) -> np.ndarray:
        return self._whole.frames(int(self._index["clips"][clip]), count)

    def names(self) -> Iterator[str]:
        return splits.picked(self._whole.names(), self._index["clips"])

    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        return splits.picked(self._whole.texts(tokenizer), self._index["captions"])
