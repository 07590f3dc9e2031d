"""What every data set of clips offers."""

import abc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vlp_jax.data.clip_pairs import ClipPairs
from vlp_jax.data.index import Index
from vlp_jax.data.store import require_known_split
from vlp_jax.errors import UserError


class Clips(abc.ABC):
    """One split. It is pickled to worker processes."""

    fingerprint: str
    _index: Index

    def __len__(self) -> int:
        return len(self.entity_sizes)

    @property
    def caption_clips(self) -> np.ndarray:
        """The number of each caption's clip, ascending."""
        return self._index["caption_clips"]

    @property
    def entity_sizes(self) -> np.ndarray:
        """Of each clip; NaN where it is not known."""
        return self._index["entity_sizes"]

    @property
    @abc.abstractmethod
    def seconds(self) -> float:
        """The length of a typical clip."""

    @abc.abstractmethod
    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> Index:
        """Its "ids" have a row for each caption, and are as wide as the longest."""

    @abc.abstractmethod
    def frames(self, clip: int, count: int) -> np.ndarray:
        """uint8 RGB, [count, height, width, 3]."""

    @abc.abstractmethod
    def names(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        """The captions. Those that are stored as tokens need the tokeniser."""


class ClipSet(abc.ABC):
    root: Path
    splits: list[str]
    size: tuple[int, int]  # a frame's height and width
    frames: int  # that a model should read, unless it is told otherwise
    videos: Path | None = None  # the folder of the video files, if it is known
    has_texts: bool = True  # False if the captions are stored as CLIP's tokens

    def split(self, name: str) -> Clips:
        require_known_split(self.root, name, self.splits)
        return self._split(name)

    def require_size(self, size: tuple[int, int], reader: str) -> None:
        if self.size != size:
            raise UserError(
                f"{self.root} has frames of {self.size[0]} x {self.size[1]}, but {reader} reads {size[0]} x {size[1]}. "
                f"Prepare the clips with --frame-size {size[0]}x{size[1]}."
            )

    @abc.abstractmethod
    def _split(self, name: str) -> Clips: ...
