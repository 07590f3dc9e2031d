"""Searching an index, in both directions."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.console import log
from vlp_jax.data import frames
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.formats.folder import IMAGE_FILE, VIDEO_FILE, ImageFolder
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError
from vlp_jax.gpus import require_given_gpus
from vlp_jax.inference import storage
from vlp_jax.inference.storage import Graph
from vlp_jax.metrics.ranking import nearest
from vlp_jax.recipes.clip4mc.recipe import FAMILIES
from vlp_jax.recipes.uniter.predictor import CrossEncoder
from vlp_jax.train.checkpoint.loading import load_model, load_model_of_family

MOST_RESULTS, USUAL_DEPTH = 10_000, 20
Reranker = CrossEncoder | str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class Hit:
    score: float  # the inner product of the query's vector and this one's
    image: str | None  # the image's name; of a caption, that of its own image if it has one
    path: Path | None  # the picture's file, if it is known and still there
    caption: str | None = None
    rerank_score: float | None = None
    start: float | None = None  # in seconds, of a clip that is a part of its video
    end: float | None = None


class Index:
    """`data` and `images` name the indexed data set and the pictures' folder, if they have moved.

    In an index of clips, an image is a clip and a picture is a video.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, data: str | None = None, images: str | os.PathLike[str] | None = None
    ) -> None:
        require_given_gpus()
        self._folder = Path(path).expanduser()
        self._manifest = storage.read_manifest(self._folder)
        self._images, self._captions = storage.sides(self._folder, self._manifest)
        self._data = data or self._manifest.data or str(self._folder / storage.PHOTOS)
        self._graph, self._cross_encoder = functools.cache(Graph), functools.cache(self._load_cross_encoder)
        pictures = images or self._manifest.pictures
        found = pictures and (images or Path(pictures).is_dir())
        self.holds_clips = self._manifest.features.kind == frames.KIND
        suffix = VIDEO_FILE if self.holds_clips else IMAGE_FILE
        self._pictures = ImageFolder(Path(pictures).expanduser(), suffix) if pictures and found else None
        if pictures and not found:
            log.warning(f"The pictures are no longer in {pictures}. Name their folder with --images.")

    def __len__(self) -> int:
        return self._images.count

    def search(
        self, text: str, top: int = 10, *, rerank: Reranker = None, depth: int = USUAL_DEPTH, approximate: bool = False
    ) -> list[Hit]:
        """The images that suit `text` best. With `rerank`, that model orders the first `depth`, or `top` if more."""
        if not isinstance(text, str):
            raise UserError(f"The query is a {type(text).__name__}. Give one string.")
        if not text.strip():
            raise UserError("The query is empty. Describe the picture that you are looking for.")
        count, cross = _count(top, depth, rerank), self._reranker(rerank)
        query_D = (self._video_model if self.holds_clips else self._model).embed_texts([text])[0]
        numbers, scores = self._nearest(self._images, query_D, count, approximate)
        hits = [self._hit(score, name) for score, name in zip(scores, self._images.records(numbers), strict=True)]
        return _reordered(hits, cross.score([text], [self._regions(n) for n in numbers]))[:top] if cross else hits

    def search_captions(
        self,
        image: Any,
        top: int = 10,
        *,
        rerank: Reranker = None,
        depth: int = USUAL_DEPTH,
        approximate: bool = False,
    ) -> list[Hit]:
        """The captions that suit an image best. It may also be given by its name in the index."""
        if not self._captions.count:
            raise UserError(f"{self._folder} has no captions. Index a data set, or add sentences with --captions.")
        count, cross = _count(top, depth, rerank), self._reranker(rerank)
        if isinstance(image, str | os.PathLike) and not Path(self._span(image).video).expanduser().is_file():
            number = self._number_of(os.fspath(image))
            query_D, image = self._images.vectors[number], self._regions(number) if cross else image
        elif self.holds_clips:
            query_D = self._video_model.embed_clips([image])[0]
        else:
            image = self._model.regions_of([image])[0]
            query_D = self._model.embed_images([image])[0]
        numbers, scores = self._nearest(self._captions, query_D, count, approximate)
        records = self._captions.records(numbers)
        hits = [self._hit(score, name, text) for score, (text, name) in zip(scores, records, strict=True)]
        return _reordered(hits, cross.score([text for text, _ in records], [image]))[:top] if cross else hits

    def picture(self, name: str | None) -> Path | None:
        """The file of an indexed image, if it is known and still there."""
        name = name and self._span(name).video
        return self._pictures.file(name) if name and self._pictures and self._pictures.has(name) else None

    def _span(self, name: str | os.PathLike[str]) -> frames.ClipSpan:
        return (frames.ClipSpan.of if self.holds_clips else frames.ClipSpan)(os.fspath(name))

    def _hit(self, score: float, name: str | None, caption: str | None = None) -> Hit:
        span = self._span(name or "")
        return Hit(score, name, self.picture(name), caption, start=span.start, end=span.end)

    @functools.cached_property
    def _video_model(self) -> Any:
        from vlp_jax.recipes.clip4mc.predictor import VideoEmbedder

        name = str(self._folder / storage.MODEL)
        return VideoEmbedder(name, load_model(name, FAMILIES))

    @functools.cached_property
    def _model(self) -> Any:
        from vlp_jax.recipes.lightningdot.predictor import Embedder

        name = str(self._folder / storage.MODEL)
        return Embedder(name, load_model(name, (Embedder.kind,)))

    def _nearest(
        self, side: storage.Side, query_D: np.ndarray, count: int, approximate: bool
    ) -> tuple[list[int], list[float]]:
        found = self._graph(side).nearest(query_D, count) if approximate else nearest(query_D, side.vectors, count)
        return found[0].tolist(), found[1].tolist()

    def _number_of(self, name: str) -> int:
        for number, known in enumerate(self._images):
            if known == name:
                return number
        raise UserError(
            f"{name} is neither a file nor an image of {self._folder}, whose names are like "
            f"{self._images.records([0])[0]}. Check it."
        )

    def _reranker(self, given: Reranker) -> CrossEncoder | None:
        if given is not None and self.holds_clips:
            raise UserError(f"{self._folder} holds clips, which UNITER cannot read. Leave out --rerank.")
        if isinstance(given, CrossEncoder):
            given.check_features(self._manifest.features, self._folder)
        if given is None or isinstance(given, CrossEncoder):
            return given
        if not isinstance(given, str | os.PathLike):
            raise UserError(f"rerank is a {type(given).__name__}. Give a UNITER model, or its path.")
        return self._cross_encoder(os.fspath(given))

    def _load_cross_encoder(self, name: str) -> CrossEncoder:
        model = load_model_of_family(name, UNITER)
        cross = CrossEncoder(name, model, self._model.tokenizer)
        cross.check_features(self._manifest.features, self._folder)
        return cross

    def _regions(self, number: int) -> Regions:
        for split, pairs in zip(self._manifest.splits, self._pairs, strict=True):
            if number < split.images:
                return pairs.regions(number, class_probs=False)
            number -= split.images
        raise UserError(f"{self._folder / storage.MANIFEST} lists too few images. Make the index again.")

    @functools.cached_property
    def _pairs(self) -> list[Pairs]:
        remedy = "If it has moved, give its place with --data; otherwise make the index again."
        try:
            corpus = open_corpus(self._data)
        except UserError as error:
            raise UserError(f"Re-ranking reads the indexed data set, and {self._data} is not one. {remedy}") from error
        pairs = [
            corpus.pairs(split.name, self._model.tokenizer, storage.ALL_REGIONS) for split in self._manifest.splits
        ]
        if [one.fingerprint for one in pairs] != [split.fingerprint for split in self._manifest.splits]:
            raise UserError(f"{self._data} is not the data that {self._folder} was made from. {remedy}")
        return pairs


def _count(top: int, depth: int, rerank: Reranker) -> int:
    for name, value in (("top", top), ("depth", depth)):
        if not 1 <= value <= MOST_RESULTS:
            raise UserError(f"--{name} is {value}. Give a number from 1 to {MOST_RESULTS:,}.")
    return top if rerank is None else max(top, depth)


def _reordered(hits: Sequence[Hit], scores: np.ndarray) -> list[Hit]:
    return [dataclasses.replace(hits[i], rerank_score=float(scores[i])) for i in np.argsort(-scores, kind="stable")]
