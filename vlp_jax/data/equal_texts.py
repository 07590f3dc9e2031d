"""Finds the captions of a split that are equal, once, and keeps the result in the cache folder.

Two captions are equal if the model reads the same tokens for them, apart from full stops and exclamation marks at the
end. So spacing never counts, and letter case only if the tokeniser keeps it.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.index import Index
from vlp_jax.metrics.relevance import shared_text_arrays

FINAL_MARKS = ".!\N{IDEOGRAPHIC FULL STOP}\N{FULLWIDTH EXCLAMATION MARK}\N{FULLWIDTH FULL STOP}\N{DEVANAGARI DANDA}"
_BETWEEN_MESSAGES = 1_000_000


def final_mark_ids(spellings: Sequence[str]) -> frozenset[int]:
    """Return the ids of the tokens that consist of final marks alone."""
    return frozenset(number for number, text in enumerate(spellings) if text and not text.strip(FINAL_MARKS))


def equal_text_index(
    inputs: object, tokens: Iterable[np.ndarray], marks: Collection[int], image_of_N: np.ndarray, images: int
) -> Index:
    """Return the tables of a `Relevance`.

    `tokens` has each caption's ids without the start and end tokens, and is read only if the index is not cached.
    `inputs` is everything that decides them.
    """

    def build() -> dict[str, np.ndarray]:
        hash_N = np.fromiter(_hashes(tokens, marks), np.int64, len(image_of_N))
        return shared_text_arrays(hash_N, image_of_N, images)

    return Index("equal-texts", (inputs, sorted(marks)), build)


def _hashes(tokens: Iterable[np.ndarray], marks: Collection[int]) -> Iterator[int]:
    """Among ten million captions, two unequal ones get the same 64 bits with a chance of three in a million."""
    for count, ids in enumerate(tokens, 1):
        end = len(ids)
        while end and int(ids[end - 1]) in marks:
            end -= 1
        digest = hashlib.blake2b(ids[:end].astype(np.int32).tobytes(), digest_size=8).digest()
        if count % _BETWEEN_MESSAGES == 0:
            log.info(f"Looked for equal ones among {count:,} captions. This is done once.")
        yield int.from_bytes(digest, "little", signed=True)
