"""Texts as word pieces, tokenised once and mapped from the cache folder."""

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.metrics.relevance import shared_text_arrays

_BATCH, _BETWEEN_MESSAGES = 10_000, 500_000


class EncodedTexts:
    """`inputs` is everything that decides what `texts` returns."""

    def __init__(self, inputs: object, texts: Callable[[], Iterable[str]], tokenizer: WordPiece) -> None:
        self._index = CachedArrays("texts", (inputs, tokenizer.fingerprint), lambda: _encode(iter(texts()), tokenizer))

    @property
    def lengths(self) -> np.ndarray:
        return self._index["lengths"]

    def __getitem__(self, number: int) -> np.ndarray:
        start, end = self._index["starts"][number : number + 2].tolist()
        return self._index["pieces"][start:end].astype(np.int32)


def _encode(texts: Iterator[str], tokenizer: WordPiece) -> dict[str, np.ndarray]:
    dtype = np.min_scalar_type(len(tokenizer))  # Two bytes for most vocabularies, which halves the index.
    encode, pieces, lengths = tokenizer.encoder(), [np.zeros(0, dtype)], [0]
    while encoded := encode(list(itertools.islice(texts, _BATCH))):
        pieces.append(np.fromiter(itertools.chain.from_iterable(encoded), dtype))
        lengths += map(len, encoded)
        if len(lengths) % _BETWEEN_MESSAGES == 1:
            log.info(f"Tokenised {len(lengths) - 1:,} texts. This is done once.")
    return {"pieces": np.concatenate(pieces), "starts": np.cumsum(lengths), "lengths": np.array(lengths[1:], np.int32)}


FINAL_MARKS = ".!\N{IDEOGRAPHIC FULL STOP}\N{FULLWIDTH EXCLAMATION MARK}\N{FULLWIDTH FULL STOP}\N{DEVANAGARI DANDA}"
_COMPARED_BETWEEN_MESSAGES = 1_000_000


def final_mark_ids(spellings: Sequence[str]) -> frozenset[int]:
    """Return the ids of the tokens that consist of final marks alone."""
    return frozenset(number for number, text in enumerate(spellings) if text and not text.strip(FINAL_MARKS))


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
    """Among ten million captions, two unequal ones get the same 64 bits with a chance of three in a million."""
    for count, ids in enumerate(tokens, 1):
        end = len(ids)
        while end and int(ids[end - 1]) in marks:
            end -= 1
        digest = hashlib.blake2b(ids[:end].astype(np.int32).tobytes(), digest_size=8).digest()
        if count % _COMPARED_BETWEEN_MESSAGES == 0:
            log.info(f"Looked for equal ones among {count:,} captions. This is done once.")
        yield int.from_bytes(digest, "little", signed=True)
