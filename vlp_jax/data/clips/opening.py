"""Opens what `data.path` names for a recipe that reads clips."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.clips.clip_set import Clips, ClipSet, PreparedClipSet
from vlp_jax.data.clips.frames import ClipSpan
from vlp_jax.data.clips.kind import KIND
from vlp_jax.data.clips.original import Channels, PickledClipSet
from vlp_jax.data.clips.source_videos import source_video
from vlp_jax.data.held_out import HeldOut, Subset
from vlp_jax.data.splits import content_key, items_at, needs_validation
from vlp_jax.data.store import MANIFEST, Dataset, is_prepared, partial_folder
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError

_LOG = "log.json"
_FORMS = f"Give a folder made by `vlp-jax prepare` from videos, CLIP4MC's log file, or {KIND.demo}."


def names_clip_set(path: str) -> bool:
    """Return whether `path` is meant as a data set, and not as videos."""
    root = Path(path).expanduser()
    return path == KIND.demo or is_prepared(root) or root.suffix.lower() == ".json" or (root / _LOG).is_file()


def open_clips(
    path: str,
    channels: Channels | None,
    option: str = "--config.data.channels=",
    held_out: float = 0.0,
    *,
    separate_videos: bool = False,
) -> ClipSet:
    """Open a data set of clips. If it has no validation split, the share `held_out` of train serves as one.

    `channels` is the order of the colours in CLIP4MC's pickles, and `option` is how the user states that.
    With `separate_videos`, train shares no source video with a split that may be scored.
    """
    data = _open(path, channels, option)
    if needs_validation(data.splits, held_out):
        data = HeldOutClipSet(data, held_out, by_source=separate_videos)
    return SeparatedClipSet(data) if separate_videos else data


def shares_video(clips: Clips, others: Iterable[Clips]) -> np.ndarray:
    """Return for each of the `clips` whether its source video also has a clip among the `others`."""
    videos = {source_video(name) for other in others for name in other.names()}
    return np.array([source_video(name) in videos for name in clips.names()], bool)


def _open(path: str, channels: Channels | None, option: str) -> ClipSet:
    if not path:
        raise UserError(f"config.data.path is not set. {_FORMS}")
    root = KIND.locate(path)
    if (root / MANIFEST).is_file() or partial_folder(root).exists():
        if channels == "bgr":
            log.warning(f"{option}bgr is for CLIP4MC's pickles, and does nothing to {root}.")
        dataset = Dataset(root)
        if not KIND.holds(dataset):
            raise UserError(f"{root} holds photos, posts or idioms, not clips. Make clips with `vlp-jax prepare`.")
        return PreparedClipSet(dataset)
    file = root / _LOG if root.is_dir() else root
    if not file.is_file() or file.suffix.lower() in (".csv", ".tsv", ".vtt", ".srt", ".mp4"):
        raise UserError(f"{root} {'is not a data set of clips' if root.exists() else 'does not exist'}. {_FORMS}")
    return PickledClipSet(file, channels, option)


class HeldOutClipSet(HeldOut, ClipSet):
    """Clips with a validation split that is drawn from train. Those of one video stay together, and so do copies.

    A video is a file, or with `by_source` all the files that are named as its cuts.
    """

    noun = "clips"

    def __init__(self, whole: ClipSet, share: float, *, by_source: bool = False) -> None:
        super().__init__(whole.root, whole.splits, share)
        self._whole = whole
        self._by_source = by_source
        self.size = whole.size
        self.frames = whole.frames
        self.videos = whole.videos
        self.has_texts = whole.has_texts

    def _split(self, name: str) -> Clips:
        clips = self._whole.split(self._stored_split(name))
        return _ClipsPart(clips, self._positions[name]) if self._is_drawn(name) else clips

    @functools.cached_property
    def _positions(self) -> CachedArrays:
        fingerprint = self._whole.split("train").fingerprint
        return self._draw(f"{fingerprint} by source" if self._by_source else fingerprint, self._training_clips)

    def _training_clips(self) -> tuple[list[str], list[list[Hashable]]]:
        clips = self._whole.split("train")
        names = list(clips.names())
        if self.has_texts:
            keys = [content_key(clips.frames(clip, self.frames)) for clip in range(len(clips))]
        else:  # CLIP4MC's pickles take too long to read whole. Each has one transcript, which its copies share.
            keys = [content_key(ids) for ids in clips.tokens(None, 0)["ids"]]
        videos = [source_video(name) if self._by_source else ClipSpan.of(name).video for name in names]
        return names, [[video, key] for video, key in zip(videos, keys, strict=True)]


class SeparatedClipSet(ClipSet):
    """A data set whose `train` leaves out the clips of every source video that a held-out split also has."""

    def __init__(self, whole: ClipSet) -> None:
        self._whole = whole
        self.root = whole.root
        self.splits = whole.splits
        self.size = whole.size
        self.frames = whole.frames
        self.videos = whole.videos
        self.has_texts = whole.has_texts

    @property
    def left_out(self) -> int:
        """The number of training clips that are left out."""
        return len(self._whole.split("train")) - len(self._train)

    def _split(self, name: str) -> Clips:
        return self._train if name == "train" else self._whole.split(name)

    @functools.cached_property
    def _train(self) -> Clips:
        train = self._whole.split("train")
        held_out = [self._whole.split(name) for name in self.splits if not name.startswith("train")]
        fingerprints = [clips.fingerprint for clips in (train, *held_out)]
        shared_N = CachedArrays("shared-videos", fingerprints, lambda: self._shared(train, held_out))["shared"]
        return _ClipsPart(train, np.flatnonzero(~shared_N)) if shared_N.any() else train

    def _shared(self, train: Clips, held_out: Iterable[Clips]) -> dict[str, np.ndarray]:
        shared_N = shares_video(train, held_out)
        if shared_N.mean() > 0.5:
            example = next(items_at(train.names(), np.flatnonzero(shared_N)))
            raise UserError(
                f"{shared_N.sum():,} of the {len(train):,} training clips of {self.root}, such as {example}, are from "
                "videos that a held-out split also has, so its scores would say nothing about new footage. Prepare "
                "three or more videos with --split-by videos, or accept that with --config.data.separate_videos=False."
            )
        return {"shared": shared_N}


class _ClipsPart(Clips):
    """Some of the clips of `whole`, which `clips` names by their numbers in ascending order."""

    def __init__(self, whole: Clips, clips: np.ndarray) -> None:
        self._whole = whole
        self._subset = Subset(whole.fingerprint, whole.caption_clips, clips)
        self.fingerprint = self._subset.fingerprint
        self._entity_sizes = whole.entity_sizes[clips]

    @property
    def caption_clips(self) -> np.ndarray:
        return self._subset.caption_owners

    @property
    def entity_sizes(self) -> np.ndarray:
        return self._entity_sizes

    @property
    def seconds(self) -> float:
        return self._whole.seconds

    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> CachedArrays:
        tokens = self._whole.tokens(tokenizer, positions)
        inputs = self.fingerprint, tokens.name
        return CachedArrays("clips-part-tokens", inputs, lambda: {"ids": tokens["ids"][self._subset.captions]})

    def frames(self, clip: int, count: int) -> np.ndarray:
        return self._whole.frames(int(self._subset.members[clip]), count)

    def names(self) -> Iterator[str]:
        return items_at(self._whole.names(), self._subset.members)

    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        return items_at(self._whole.texts(tokenizer), self._subset.captions)
