"""Captions as word pieces: tokenised once, searched once for equal ones, and masked for pre-training.

The first two results are mapped from the cache folder.
"""

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.metrics.relevance import shared_text_arrays

WORD_RATE = 0.15  # the share of word pieces that masked language modelling predicts
# Captions that differ only in these marks at their ends count as equal.
_FINAL_MARKS = ".!\N{IDEOGRAPHIC FULL STOP}\N{FULLWIDTH EXCLAMATION MARK}\N{FULLWIDTH FULL STOP}\N{DEVANAGARI DANDA}"
_BATCH = 10_000
_TOKENISED_BETWEEN_MESSAGES = 500_000
_COMPARED_BETWEEN_MESSAGES = 1_000_000


class EncodedTexts:
    """The word pieces of many texts, by number. `inputs` is everything that decides what `texts` returns."""

    def __init__(self, inputs: object, texts: Callable[[], Iterable[str]], tokenizer: TextTokenizer) -> None:
        self._index = CachedArrays("texts", (inputs, tokenizer.fingerprint), lambda: _encode(iter(texts()), tokenizer))

    @property
    def lengths(self) -> np.ndarray:
        return self._index["lengths"]

    def __getitem__(self, number: int) -> np.ndarray:
        start, end = self._index["starts"][number : number + 2].tolist()
        return self._index["pieces"][start:end].astype(np.int32)


def _encode(texts: Iterator[str], tokenizer: TextTokenizer) -> dict[str, np.ndarray]:
    dtype = np.min_scalar_type(len(tokenizer))  # Two bytes for most vocabularies, which halves the index.
    encode = tokenizer.encoder()
    pieces = [np.zeros(0, dtype)]
    lengths = [0]
    while encoded := encode(list(itertools.islice(texts, _BATCH))):
        pieces.append(np.fromiter(itertools.chain.from_iterable(encoded), dtype))
        lengths += map(len, encoded)
        if len(lengths) % _TOKENISED_BETWEEN_MESSAGES == 1:
            log.info(f"Tokenised {len(lengths) - 1:,} texts. This is done once.")
    return {"pieces": np.concatenate(pieces), "starts": np.cumsum(lengths), "lengths": np.array(lengths[1:], np.int32)}


def final_mark_ids(spellings: Sequence[str]) -> frozenset[int]:
    """Return the ids of the tokens that consist of final marks alone."""
    return frozenset(number for number, text in enumerate(spellings) if text and not text.strip(_FINAL_MARKS))


def equal_text_index(
    inputs: object, tokens: Iterable[np.ndarray], marks: Collection[int], image_of_N: np.ndarray, images: int
) -> CachedArrays:
    """Return the tables of a `Relevance`.

    `tokens` has each caption's ids without the start and end tokens, and is read only if the index is not cached.
    `inputs` is everything that decides them.
    """

    def build() -> dict[str, np.ndarray]:
        hash_N = np.fromiter(_hashes(tokens, marks), np.int64, len(image_of_N))
        return shared_text_arrays(hash_N, image_of_N, images)

    return CachedArrays("equal-texts", (inputs, sorted(marks)), build)


def _hashes(tokens: Iterable[np.ndarray], marks: Collection[int]) -> Iterator[int]:
    """Yield a hash of each caption without its final marks.

    Among ten million captions, two unequal ones get the same 64 bits with a chance of three in a million.
    """
    for count, ids in enumerate(tokens, 1):
        end = len(ids)
        while end and int(ids[end - 1]) in marks:
            end -= 1
        digest = hashlib.blake2b(ids[:end].astype(np.int32).tobytes(), digest_size=8).digest()
        if count % _COMPARED_BETWEEN_MESSAGES == 0:
            log.info(f"Looked for equal ones among {count:,} captions. This is done once.")
        yield int.from_bytes(digest, "little", signed=True)


def mask_words(
    pieces: np.ndarray, count: int, tokenizer: TextTokenizer, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Corrupt `count` random pieces as BERT does, and return all pieces and the positions to predict.

    The caller draws the count beforehand, so that the planner can make room. If it is 0, the first piece is masked.
    """
    if count:
        positions = np.sort(rng.permutation(len(pieces))[:count])
        fate = rng.random(count)
    else:
        positions = np.zeros(1, np.int64)
        fate = np.zeros(1)
    return corrupt(pieces, positions, fate, tokenizer.mask_id, tokenizer.ordinary_ids, rng), positions


def corrupt(
    pieces: np.ndarray, positions: np.ndarray, fate: np.ndarray, mask: int, ids: range, rng: np.random.Generator
) -> np.ndarray:
    """Return a copy in which each position, by its `fate` in [0, 1), is `mask` (80%), one of `ids` (10%) or kept."""
    replacements = np.where(fate < 0.8, mask, rng.integers(ids.start, ids.stop, len(positions)))
    corrupted = pieces.copy()
    corrupted[positions] = np.where(fate < 0.9, replacements, pieces[positions])
    return corrupted
