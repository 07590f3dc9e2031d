"""Texts as word pieces, tokenised once and mapped from the cache folder."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from vlp_jax.data.index import Index
from vlp_jax.data.tokenizer import WordPiece

_BATCH = 8192


class EncodedTexts:
    """`inputs` is everything that decides what `texts` returns."""

    def __init__(self, inputs: object, texts: Callable[[], Iterable[str]], tokenizer: WordPiece) -> None:
        self._index = Index("texts", (inputs, tokenizer.fingerprint), lambda: _encode(iter(texts()), tokenizer))

    @property
    def lengths(self) -> np.ndarray:
        return self._index["lengths"]

    def __getitem__(self, number: int) -> np.ndarray:
        start, end = self._index["starts"][number : number + 2]
        return self._index["pieces"][start:end]


def _encode(texts: Iterator[str], tokenizer: WordPiece) -> dict[str, np.ndarray]:
    encode, pieces, lengths = tokenizer.encoder(), [np.zeros(0, np.int32)], [0]
    while encoded := encode(list(itertools.islice(texts, _BATCH))):
        pieces.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
        lengths += map(len, encoded)
    return {"pieces": np.concatenate(pieces), "starts": np.cumsum(lengths), "lengths": np.array(lengths[1:], np.int32)}
