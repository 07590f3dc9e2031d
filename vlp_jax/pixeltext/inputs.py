"""One split as the towers read it: pixels and token ids, or else the cached states of the frozen layers."""

import abc
from collections.abc import Iterator

import numpy as np

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.backbones.clip.inputs import token_rows
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.cached_rows import CachedRows
from vlp_jax.data.packing import Pack, pad, round_up
from vlp_jax.weights.folder import ClipTokenizer

_TEXTS_AT_ONCE = 10_000


class TowerInputs(abc.ABC):
    """The inputs of one split. A subclass supplies the pictures, which for clips of video are their frames.

    A *text* is a distinct row of token ids, which equal captions share.
    """

    picture_noun = "pictures"  # in messages

    def __init__(self, tokens: CachedArrays) -> None:
        self.tokens = tokens  # from `distinct_texts`
        self.states: dict[str, CachedRows] = {}  # by tower, once its frozen layers are cached

    @property
    @abc.abstractmethod
    def picture_count(self) -> int:
        """The number of pictures that the image tower reads."""

    @property
    @abc.abstractmethod
    def pictures_fingerprint(self) -> str:
        """A name that changes when the pictures do."""

    @abc.abstractmethod
    def pictures_from(self, first: int) -> Iterator[np.ndarray]:
        """Yield the pictures from the number `first` on, as uint8 at the model's size."""

    @property
    def caption_texts(self) -> np.ndarray:
        """The number of each caption's text."""
        return self.tokens["caption_texts"]

    def caption_tokens(self) -> Iterator[np.ndarray]:
        """Yield each caption's ids, without the end mark."""
        return (self.tokens["ids"][text, : self.tokens["lengths"][text] - 1] for text in self.caption_texts)

    def text_arrays(self, texts: np.ndarray, capacity: int) -> Pack:
        """Return a pack's arrays for the text tower."""
        arrays = {"ids": pad(self.tokens["ids"][texts], capacity, np.int32)}
        if "text" in self.states:
            arrays["text_states"] = self.states["text"].read(texts, capacity)
        return arrays


def tokenised(captions: list[str], tokenizer: ClipTokenizer, config: ClipConfig) -> dict[str, np.ndarray]:
    """Return the `distinct_texts` of these captions."""
    batches = (captions[start : start + _TEXTS_AT_ONCE] for start in range(0, len(captions), _TEXTS_AT_ONCE))
    rows_NL = np.concatenate([token_rows(tokenizer, batch, config) for batch in batches])
    (end_mark,) = tokenizer.encode([""], config.positions)[0][-1:]
    texts = distinct_texts(rows_NL, end_mark)
    if full := int((texts["lengths"] == config.positions).sum()):
        log.info(f"{full:,} texts fill the model's {config.positions} positions. Any longer are cut to that length.")
    if not config.siglip:  # Nothing after CLIP's end mark is read.
        texts["ids"] = texts["ids"][:, : round_up(int(texts["lengths"].max()), 8)]
    return texts


def distinct_texts(rows_NL: np.ndarray, end_mark: int) -> dict[str, np.ndarray]:
    """Return the distinct rows of the captions' ids with their lengths, and the row of each caption."""
    ids_UL, text_N = np.unique(rows_NL, axis=0, return_inverse=True)
    return {"ids": ids_UL, "lengths": 1 + (ids_UL == end_mark).argmax(1), "caption_texts": text_N.ravel()}
