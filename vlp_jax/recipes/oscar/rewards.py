"""The CIDEr-D reward of self-critical training."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from vlp_jax.data.pickles import read_pickle
from vlp_jax.errors import UserError
from vlp_jax.metrics.captions import Frequencies, cider
from vlp_jax.metrics.words import scored_words, split_unspaced

Style = Literal["normalised", "2021", "2020"]
_END = " <eos>"  # So that a caption which stops in mid-phrase loses some n-grams.


def compared_form(text: str, style: Style) -> str:
    """The originals compare lower-case samples with raw references, so a capitalised word never matches."""
    if style == "2020":
        return split_unspaced(text)
    if style == "2021":
        return split_unspaced(text.strip().removesuffix(".")) + _END
    return scored_words(text) + _END


def frequencies_of(references: Sequence[Sequence[str]]) -> Frequencies:
    """By the convention of `coco-train-words.p`."""
    return Frequencies.of([compared_form(text, "normalised") for text in texts] for texts in references if texts)


def read_frequencies(path: Path) -> Frequencies:
    content = read_pickle(path)
    counts, images = (
        content.get(key) if isinstance(content, dict) else None for key in ("document_frequency", "ref_len")
    )
    remedy = "Set --config.cider_cached_tokens=none to count the n-grams of the training captions instead."
    if not isinstance(counts, Mapping) or not isinstance(images, int | float) or not math.isfinite(images):
        raise UserError(f"{path} lacks document_frequency or ref_len. {remedy}")
    if not all(isinstance(gram, tuple) and isinstance(count, int | float) for gram, count in counts.items()):
        raise UserError(f"{path}: document_frequency does not map tuples of words to numbers. {remedy}")
    if images < max(counts.values(), default=1):
        raise UserError(
            f"{path}: ref_len={images} is below an n-gram's count, so it is not the number of images. {remedy}"
        )
    return Frequencies(counts, round(images))


def rewards(
    candidates: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    style: Style,
    frequencies: Frequencies | None,
) -> np.ndarray:
    """[images, candidates]. Without `frequencies`, each candidate's references are a document, as in 2020."""
    form = functools.partial(compared_form, style=style)
    wanted = [list(map(form, texts)) for texts in references]
    frequencies = frequencies or Frequencies.of(
        texts for texts, own in zip(wanted, candidates, strict=True) for _ in own
    )
    return np.array(
        [cider(list(map(form, own)), texts, frequencies) for own, texts in zip(candidates, wanted, strict=True)]
    )
