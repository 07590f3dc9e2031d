"""The dual encoder protocol: what a model provides so that it can make an index and search it."""

import abc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from vlp_jax.data.clips.original import Channels
from vlp_jax.data.formats.reading import read_sentences
from vlp_jax.errors import UserError
from vlp_jax.export.portable import SentenceModule, Towers
from vlp_jax.inference.index import Index
from vlp_jax.inference.photos import Photo
from vlp_jax.inference.predictor import WarmablePredictor, checked_texts
from vlp_jax.inference.sources import Encoded, FolderSource, IndexRequest, Part, Source
from vlp_jax.inference.updating import update_index
from vlp_jax.iterators import batched
from vlp_jax.nn.replicas import for_all_devices

_TEXTS_AT_ONCE = 64
_IMAGES_AT_ONCE = 64


class DualEncoder(WarmablePredictor):
    """A model that gives vectors for texts, and for pictures or clips. Their inner product is their score."""

    width: int  # of a vector
    scale: float  # It turns a score into a logit,
    bias = 0.0  # with this added.
    hub_model: str | None = None  # NAME@COMMIT, if it was loaded from the hub

    @abc.abstractmethod
    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Return a float32 vector for each text."""

    @abc.abstractmethod
    def embed_images(self, images: Iterable[Photo]) -> np.ndarray:
        """Return a float32 vector for each picture."""

    @abc.abstractmethod
    def embed_media(self, media: Iterable[Any], /) -> np.ndarray:
        """Return a float32 vector for each picture or clip, as far as the model reads those."""

    @abc.abstractmethod
    def open_source(self, request: IndexRequest) -> Source:
        """Open and check the folder or data set that is to be indexed."""

    @abc.abstractmethod
    def encode_files(self, folder: FolderSource, parts: Sequence[Part]) -> Iterator[Encoded]:
        """Yield parts of a folder's files with their encodings, in any order, each as soon as it is done."""

    def towers(self) -> Towers:
        """Return both towers as functions of one example, for an export to ONNX."""
        raise self._not_exportable()

    def sentence_modules(self) -> list[SentenceModule]:
        """Return the text tower as modules of sentence-transformers."""
        raise self._not_exportable()

    def standalone_tokenizer(self) -> tokenizers.Tokenizer:
        """Return a tokeniser that gives the whole input of either export."""
        raise self._not_exportable()

    def _not_exportable(self) -> UserError:
        return UserError(f"{self.name} is of a kind that has no export in this format. Leave out --format.")

    def stream_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the vector of each text, in memory that does not grow with their number."""
        for batch in batched(texts, _TEXTS_AT_ONCE):
            yield from self.embed_texts(batch)

    def training_images(self, data: str, names: Sequence[str]) -> Callable[[int], Iterator[np.ndarray]]:
        """Open the named training images of a data set as an index would, for a student to learn from.

        Return a function that yields their vectors, from the given place in `names` on.
        """
        source = self.open_source(IndexRequest(data, Path(), splits=["train"]))
        numbers = {name: number for number, name in enumerate(source.names)}
        if lacking := [name for name in names if name not in numbers]:
            raise UserError(
                f"The teacher {self.name} reads pictures, and {data} lacks that of {lacking[0]}. "
                "Prepare the data with all its pictures, or choose a teacher that reads regions."
            )

        def vectors_from(first: int) -> Iterator[np.ndarray]:
            for batch in batched(names[first:], for_all_devices(_IMAGES_AT_ONCE)):
                parts = {name: Part(numbers[name], "") for name in batch}
                encoded = dict(source.encode(list(parts.values())))
                for name in batch:
                    encoding = encoded[parts[name]]
                    if isinstance(encoding, str):
                        raise UserError(f"{name} of {data} cannot be read: {encoding}. Prepare the data again.")
                    yield encoding.vector_D

        return vectors_from

    @property
    def identity(self) -> str:
        """A name that two models share only if they give the same vectors: the hub's commit, or a checksum."""
        return self.hub_model or self.checksum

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
