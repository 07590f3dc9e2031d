"""The dual encoder protocol: what a model provides so that it can make an index and search it."""

import abc
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from vlp_jax.data.clips.original import Channels
from vlp_jax.data.formats.reading import read_sentences
from vlp_jax.errors import UserError
from vlp_jax.inference.batching import batched
from vlp_jax.inference.index import Index
from vlp_jax.inference.predictor import Predictor, checked_texts
from vlp_jax.inference.sources import Encoded, FolderSource, IndexRequest, Part, Source
from vlp_jax.inference.updating import update_index

_TEXTS_AT_ONCE = 64


class DualEncoder(Predictor):
    """A model that gives vectors for texts, and for pictures or clips. Their inner product is their score."""

    width: int  # of a vector
    hub_model: str | None = None  # NAME@COMMIT, if it was loaded from the hub

    @abc.abstractmethod
    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Return a float32 vector for each text."""

    @abc.abstractmethod
    def embed_media(self, media: Iterable[Any], /) -> np.ndarray:
        """Return a float32 vector for each picture or clip, as far as the model reads those."""

    @abc.abstractmethod
    def open_source(self, request: IndexRequest) -> Source:
        """Open and check the folder or data set that is to be indexed."""

    @abc.abstractmethod
    def encode_files(self, folder: FolderSource, parts: Sequence[Part]) -> Iterator[Encoded]:
        """Yield parts of a folder's files with their encodings, in any order, each as soon as it is done."""

    def stream_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the vector of each text, in memory that does not grow with their number."""
        for batch in batched(texts, _TEXTS_AT_ONCE):
            yield from self.embed_texts(batch)

    @functools.cached_property
    def identity(self) -> str:
        """A name that two models share only if they give the same vectors: the hub's commit, or a checksum."""
        if self.hub_model:
            return self.hub_model
        tokenizer = self.model.card.tokenizer
        checksums = [
            (path, isal_zlib.crc32(np.ascontiguousarray(weight, np.float32).reshape(-1).view(np.uint8).data))
            for path, weight in sorted(self.model.weights.items())
        ]
        described = repr([self.config, tokenizer.fingerprint if tokenizer else None, checksums])
        return hashlib.sha256(described.encode()).hexdigest()

    def index(
        self,
        source: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        splits: Sequence[str] = (),
        captions: str | os.PathLike[str] | Sequence[str] | None = None,
        approximate: bool | None = None,
        channels: Channels | None = None,
        prune: bool = False,
    ) -> Index:
        """Index a folder, or a data set with its captions, or bring the index in `out` up to date.

        `captions` are further sentences, or a file of them. An option that is not given stays as the index has it.
        `prune` allows an update that removes most of the index.
        """
        if not isinstance(source, str | os.PathLike):
            raise UserError(f"The source is a {type(source).__name__}. Give the path of a folder or a data set.")
        if isinstance(splits, str):
            splits = [splits]
        if isinstance(captions, str | os.PathLike):
            captions = read_sentences(Path(captions))
        sentences = None if captions is None else checked_texts(captions)
        folder = Path(out).expanduser()
        update_index(IndexRequest(os.fspath(source), folder, splits, sentences, approximate, channels, prune), self)
        return Index(folder)
