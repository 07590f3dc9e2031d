"""Clips in our own store."""

import itertools
from collections.abc import Iterator

import numpy as np

from vlp_jax.data.clip_pairs import ClipPairs
from vlp_jax.data.clips.clip_set import Clips, ClipSet
from vlp_jax.data.frames import spread_frames
from vlp_jax.data.index import Index
from vlp_jax.data.store import Dataset, Split
from vlp_jax.errors import UserError

_TEXTS_AT_ONCE = 8192


class PreparedClipSet(ClipSet):
    def __init__(self, dataset: Dataset) -> None:
        if not dataset.holds_clips:
            raise UserError(
                f"{dataset.root} holds photos, posts or idioms, not clips. Make clips with `vlp-jax prepare`."
            )
        self._dataset, stated = dataset, dataset.features.settings
        self.root, self.splits, self.videos = dataset.root, list(dataset.splits), dataset.pictures
        self.size, self.frames = (stated["height"], stated["width"]), stated["frames"]

    def _split(self, name: str) -> Clips:
        return _PreparedClips(self._dataset.split(name))


class _PreparedClips(Clips):
    def __init__(self, split: Split) -> None:
        self._split, self.fingerprint = split, split.fingerprint
        self._index = Index("clips", self.fingerprint, self._listed)

    @property
    def seconds(self) -> float:
        return round(float(np.median(self._index["seconds"])), 3)

    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> Index:
        if tokenizer is None:
            raise UserError("The model comes without a tokeniser. Name CLIP's with --config.tokenizer.")

        def encoded() -> dict[str, np.ndarray]:
            ids_NL = np.zeros((self._split.caption_count, positions), np.int32)
            texts, row = self.texts(tokenizer), itertools.count()
            while batch := list(itertools.islice(texts, _TEXTS_AT_ONCE)):
                for ids in tokenizer.encode(batch, positions):
                    ids_NL[next(row), : len(ids)] = ids
            return {"ids": ids_NL[:, : ids_NL.argmax(1).max() + 1]}

        return Index("clip-tokens", (self.fingerprint, tokenizer.fingerprint, positions), encoded)

    def frames(self, clip: int, count: int) -> np.ndarray:
        pixels_THWC = self._split.pixels(clip)
        return pixels_THWC[spread_frames(len(pixels_THWC), count)]

    def names(self) -> Iterator[str]:
        return (listing.name for listing in self._split.listings())

    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        return (text for _, text in self._split.captions())

    def _listed(self) -> dict[str, np.ndarray]:
        rows = [(len(one.captions), one.seconds, one.entity_size) for one in self._split.listings()]
        counts, seconds, sizes = np.array(rows, np.float32).T
        clips = np.repeat(np.arange(len(rows), dtype=np.int32), counts.astype(int))
        return {"caption_clips": clips, "seconds": seconds, "entity_sizes": sizes}
