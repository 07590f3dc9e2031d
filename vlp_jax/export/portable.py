"""How a dual encoder describes itself, so that it can be written in other formats."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import tokenizers

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.weights.tables import Tensors, Weights


class Input(NamedTuple):
    """An input of a tower, for one example. An axis with a name in place of a size may have any length."""

    shape: tuple[int | str, ...]
    dtype: type


class Tower(NamedTuple):
    """One side of a dual encoder, from ids or pixels to the finished vector."""

    function: Callable[..., jax.Array]  # of the weights and then the inputs, for one example, in float32
    weights: Weights  # It may have more than the function reads.
    inputs: Mapping[str, Input]


@dataclasses.dataclass(frozen=True)
class PictureFit:
    """How a picture is brought to a tower's size. `encode.py` follows it as `fit_picture` does a config."""

    height: int
    width: int
    resampling: str
    crop: bool = False  # whether the middle is cut out, and not the whole picture stretched
    margin: int = 0
    frames: int = 0  # of a clip, for a tower that reads those

    @classmethod
    def of(cls, config: ClipConfig) -> "PictureFit":
        height, width = config.image_size
        return cls(height, width, config.resampling, not config.squash and height == width, config.margin)

    def as_input(self) -> dict[str, Input]:
        frames = (self.frames,) if self.frames else ()
        return {"pixels": Input((*frames, self.height, self.width, 3), np.uint8)}


class Towers(NamedTuple):
    """Both towers of a dual encoder."""

    text: Tower  # It reads `input_ids`, and perhaps `attention_mask`.
    image: Tower  # It reads `pixels`, or else `features` and `boxes`.
    fit: PictureFit | None  # None if it reads regions


class SentenceModule(NamedTuple):
    """One step of a sentence-transformers model."""

    kind: str  # the class's name
    files: Mapping[str, Mapping[str, Any]]  # JSON, by file name
    tensors: Tensors


class Exportable(Protocol):
    """What an export needs of a dual encoder."""

    name: str
    width: int
    scale: float
    bias: float

    def towers(self) -> Towers: ...

    def sentence_modules(self) -> list[SentenceModule]: ...

    def standalone_tokenizer(self) -> tokenizers.Tokenizer: ...

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray: ...

    def embed_images(self, images: Iterable[Any]) -> np.ndarray: ...
