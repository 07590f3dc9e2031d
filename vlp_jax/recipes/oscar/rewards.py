"""The CIDEr-D reward of self-critical training."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from vlp_jax.data.pickles import read_pickle
from vlp_jax.errors import UserError
from vlp_jax.metrics.captions import Frequencies, cider
from vlp_jax.metrics.words import scored_words, split_unspaced

RewardStyle = Literal["normalised", "2021", "2020"]
_END = " <eos>"  # So that a caption which stops in mid-phrase loses some n-grams.


def cider_rewards(
    candidates: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    style: RewardStyle,
    frequencies: Frequencies | None,
) -> np.ndarray:
    """Return the CIDEr-D of each image's candidate captions, as [images, candidates].

    Without `frequencies`, each candidate's references count as one document, as in the release of 2020.
    """
    candidates = [[compared_form(text, style) for text in texts] for texts in candidates]
    references = [[compared_form(text, style) for text in texts] for texts in references]
    images = list(zip(candidates, references, strict=True))
    frequencies = frequencies or Frequencies.of(targets for samples, targets in images for _ in samples)
    return np.array([cider(samples, targets, frequencies) for samples, targets in images])


def compared_form(text: str, style: RewardStyle) -> str:
    """Return a caption as the reward compares it.

    The originals compare lower-case samples with raw references, so there a capitalised word never matches.
    """
    if style == "2020":
        return split_unspaced(text)
    if style == "2021":
        return split_unspaced(text.strip().removesuffix(".")) + _END
    return scored_words(text) + _END


def frequencies_of(references: Sequence[Sequence[str]]) -> Frequencies:
    """Count the n-grams of each image's captions, by the convention of `coco-train-words.p`."""
    return Frequencies.of([compared_form(text, "normalised") for text in texts] for texts in references if texts)


def read_frequencies(path: Path) -> Frequencies:
    """Read the document frequencies of a file such as the original's `coco-train-words.p`."""
    content = read_pickle(path)
    fields = content if isinstance(content, dict) else {}
    counts, images = fields.get("document_frequency"), fields.get("ref_len")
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
