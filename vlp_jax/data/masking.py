"""Masking of words and regions. Counts are drawn first, so that the planner can make room for them."""

import numpy as np

from vlp_jax.data.tokenizers.wordpiece import WordPiece

WORD_RATE = 0.15


def mask_words(
    pieces: np.ndarray, count: int, tokenizer: WordPiece, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The corrupted pieces and the positions to predict. If `count` is 0, the first piece is masked."""
    positions = _subset(len(pieces), count, rng) if count else np.zeros(1, np.int64)
    fate = rng.random(count) if count else np.zeros(1)
    return corrupt(pieces, positions, fate, tokenizer.ids["[MASK]"], tokenizer.ordinary_ids, rng), positions


def corrupt(
    pieces: np.ndarray, positions: np.ndarray, fate: np.ndarray, mask: int, ids: range, rng: np.random.Generator
) -> np.ndarray:
    """By its `fate` in [0, 1), each position becomes `mask` (80%) or one of `ids` (10%), or stays."""
    corrupted, replaced = pieces.copy(), np.where(fate < 0.8, mask, rng.integers(ids.start, ids.stop, len(positions)))
    corrupted[positions] = np.where(fate < 0.9, replaced, pieces[positions])
    return corrupted


def mask_regions(regions: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """The regions to hide and predict: at least one."""
    return _subset(regions, max(1, count), rng)


def _subset(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(size)[:count])
