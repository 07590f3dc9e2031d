"""Texts as word pieces, tokenised once and mapped from the cache folder."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.index import Index
from vlp_jax.data.tokenizer import WordPiece

_BATCH, _BETWEEN_MESSAGES = 10_000, 500_000


class EncodedTexts:
    """`inputs` is everything that decides what `texts` returns."""

    def __init__(self, inputs: object, texts: Callable[[], Iterable[str]], tokenizer: WordPiece) -> None:
        self._index = Index("texts", (inputs, tokenizer.fingerprint), lambda: _encode(iter(texts()), tokenizer))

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
