"""Searching an index: its images from a sentence or a picture, and its captions from an image."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

import vlp_jax  # Models open through `vlp_jax.opening`, which knows the systems, and is imported on first use.
from vlp_jax.console import log
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.clips import frames
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.formats.paths import IMAGE_FILE, VIDEO_FILE, MediaFolder
from vlp_jax.data.formats.shard_set import embedded_picture
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError
from vlp_jax.gpus import require_given_gpus
from vlp_jax.inference import storage
from vlp_jax.inference.regions import RegionTextPredictor, Reranker
from vlp_jax.inference.reranking import mixing_weight
from vlp_jax.inference.sources import is_video_name
from vlp_jax.metrics.reranking import mix
from vlp_jax.prepare.images import UnreadableImageError
from vlp_jax.report.pictures import Album, albums_of, file_still

if TYPE_CHECKING:
    from vlp_jax.inference.indexing import DualEncoder

_MOST_RESULTS = 10_000
_USUAL_DEPTH = 20
_Rerank = Reranker | str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class Hit:
    """One result of a search: an image, a clip or a caption."""

    score: float  # the inner product of the query's vector and this one's
    image: str | None  # the image's name; of a caption, that of its own image if it has one
    path: Path | None  # the picture's file, if it is known and still there
    caption: str | None = None
    rerank_score: float | None = None  # the mix of this score's logit and the re-ranker's
    start: float | None = None  # in seconds, of a clip that is a part of its video
    end: float | None = None

    def as_json(self, rank: int) -> dict[str, Any]:
        """Return the object that `search --json` prints."""
        return {"rank": rank} | vars(self) | {"path": self.path and str(self.path)}


class Index:
    """The vectors of a collection, with the dual encoder that made them.

    `data` and `images` name the indexed data set and the pictures' folder, if they have moved. An image may be a clip,
    whose picture is its video. The object stays as it was opened: load the index again to see an update.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, data: str | None = None, images: str | os.PathLike[str] | None = None
    ) -> None:
        require_given_gpus()
        self._folder = Path(path).expanduser()
        self._manifest, self._images, self._captions = storage.open_snapshot(self._folder)
        self._source = self._manifest.source
        self._data = data or self._source.location
        self._rerankers: dict[str, Reranker] = {}
        self._weights: dict[tuple[str, int], float] = {}  # by re-ranker and depth
        self._pictures = self._open_pictures(images)
        self._reopen = functools.partial(Index, path, data=data, images=images)

    def __len__(self) -> int:
        return self._images.count

    def search(
        self,
        text: str,
        top: int = 10,
        *,
        rerank: _Rerank = None,
        depth: int = _USUAL_DEPTH,
        rerank_weight: float | None = None,
        approximate: bool = False,
    ) -> list[Hit]:
        """Return the images that suit `text` best.

        A `rerank` model helps to order the first `depth`, or `top` if more. Its share of the score is `rerank_weight`,
        which is otherwise fitted on validation data.
        """
        if not isinstance(text, str):
            raise UserError(f"The query is a {type(text).__name__}. Give one string.")
        if not text.strip():
            raise UserError("The query is empty. Describe the picture that you are looking for.")
        count = _candidate_count(top, depth, rerank)
        reranker = self._reranker(rerank, rerank_weight)
        query_D = self._checked_vector(self.model.embed_texts([text]))
        numbers, hits = self._nearest_images(query_D, count, approximate)
        if reranker:
            logits = reranker.logits([text], [self._regions(number) for number in numbers])
            hits = self._reordered(hits, logits, reranker, rerank_weight)
        return hits[:top]

    def search_like(self, image: Any, top: int = 10, *, approximate: bool = False) -> list[Hit]:
        """Return the images most like a picture or a clip. It may also be given by its name in the index."""
        count = _candidate_count(top, _USUAL_DEPTH, None)
        if self._is_name(image):
            query_D = self._mean_vector(self._numbers_of(os.fspath(image)))
        else:
            query_D = self._checked_vector(self.model.embed_media([image]))
        return self._nearest_images(query_D, count, approximate)[1]

    def search_vector(self, query_D: np.ndarray, top: int = 10) -> list[Hit]:
        """Return the images whose vectors have the largest inner products with one of the same model."""
        count = _candidate_count(top, _USUAL_DEPTH, None)
        return self._nearest_images(self._checked_vector(query_D[None]), count, approximate=False)[1]

    def search_captions(
        self,
        image: Any,
        top: int = 10,
        *,
        rerank: _Rerank = None,
        depth: int = _USUAL_DEPTH,
        rerank_weight: float | None = None,
        approximate: bool = False,
    ) -> list[Hit]:
        """Return the captions that suit an image best. It may also be given by its name in the index."""
        if not self._captions.count:
            raise UserError(f"{self._folder} has no captions. Index a data set, or add sentences with --captions.")
        count = _candidate_count(top, depth, rerank)
        reranker = self._reranker(rerank, rerank_weight)
        if self._is_name(image):
            numbers = self._numbers_of(os.fspath(image))
            query_D = self._mean_vector(numbers)
            if reranker:
                image = self._regions(numbers[0])
        else:
            if reranker:  # The detector runs once for both models.
                image = self._region_encoder().regions_of([image])[0]
            query_D = self._checked_vector(self.model.embed_media([image]))
        numbers, scores = self._captions.nearest(query_D, count, approximate=approximate)
        records = self._captions.records(numbers)
        hits = [self._hit(score, name, text) for score, (text, name) in zip(scores, records, strict=True)]
        if reranker:
            logits = reranker.logits([text for text, _ in records], [image])
            hits = self._reordered(hits, logits, reranker, rerank_weight)
        return hits[:top]

    def warm_up(
        self,
        *,
        images: bool = False,
        rerank: _Rerank = None,
        depth: int = _USUAL_DEPTH,
        rerank_weight: float | None = None,
    ) -> None:
        """Load the model and compile all that a search from a sentence needs, so that no query has to wait for it.

        With `images`, do so for queries that are pictures or clips too. The other options are those of later searches.
        """
        count = min(_candidate_count(1, depth, rerank), len(self))
        reranker = self._reranker(rerank, rerank_weight)
        self.model.warm_up(images=images)
        if reranker:
            reranker.warm_up(images=False)  # The index's own model makes the regions of a photo.
            if rerank_weight is None:
                self._fitted_weight(reranker, count)

    def picture(self, name: str | None) -> Path | None:
        """Return the file of an indexed image, if it is known and still there."""
        if not name or not self._pictures:
            return None
        file_name = self._span(name).video
        return self._pictures.file(file_name) if self._pictures.has(file_name) else None

    def still(self, name: str, size: int) -> Image.Image:
        """Return an indexed photo at `size` pixels, or four frames of a clip: from its file, shard or data set."""
        if file := self.picture(name) or (self._pictures and embedded_picture(self._pictures.root, name)):
            return file_still(file, name, self.is_clip(name), size)
        for album in self._albums:
            if album.holds(name):
                return album.stored_still(name, size)
        raise UnreadableImageError("no picture file")

    def names(self) -> Iterator[str]:
        """Yield the images' names, in the order of their rows."""
        return self._images.all_records()

    def rows(self, numbers: Sequence[int]) -> list[Hit]:
        """Return the images in some rows, with a score of 0."""
        return [self._hit(0.0, name) for name in self._images.records(numbers)]

    def vector(self, number: int) -> np.ndarray:
        """Return the vector in one row."""
        return self._images.vectors[number]

    def reopened(self) -> "Index":
        """Return the index as it is on the disk now. It shares this one's model, if it was made with the same."""
        index = self._reopen()
        if self._manifest.model_id and index._manifest.model_id == self._manifest.model_id:
            index.model = self.model
        return index

    @functools.cached_property
    def _albums(self) -> list[Album]:
        return albums_of(self.data_set) if self.data_set else []

    @property
    def data_set(self) -> str | None:
        """The place of the indexed data set, or None for the index of a folder."""
        return self._data if self._source.is_data_set else None

    def is_clip(self, name: str) -> bool:
        """Tell whether a name of the index, or of a file, stands for a video or a part of one."""
        return is_video_name(frames.ClipSpan.of(name).video, self._source.media)

    def _open_pictures(self, moved_to: str | os.PathLike[str] | None) -> MediaFolder | None:
        folder = moved_to or self._source.pictures
        if not folder:
            return None
        if not moved_to and not Path(folder).is_dir():
            log.warning(f"The pictures are no longer in {folder}. Name their folder with --images.")
            return None
        return MediaFolder(Path(folder).expanduser(), IMAGE_FILE if "pictures" in self._source.media else VIDEO_FILE)

    @functools.cached_property
    def model(self) -> "DualEncoder":
        """The index's model, which was checked when it made the index. A query reads only the weights that it uses."""
        name = self._manifest.model_name(self._folder)
        return vlp_jax.opening.load_dual_encoder(name, lazy=True, kind=self._manifest.model_kind)

    def _checked_vector(self, vectors_1D: np.ndarray) -> np.ndarray:
        """Return the vector that the model gave for a query, and refuse one that no score could be made from."""
        if not np.isfinite(vectors_1D).all():
            raise UserError(
                f"{self.model.name} gives NaN or infinity for this query. "
                "Check the query, and copy or download the model again."
            )
        return vectors_1D[0]

    def _span(self, name: str | os.PathLike[str]) -> frames.ClipSpan:
        """Split an image's name into its file and, for a clip, its times."""
        name = os.fspath(name)
        return frames.ClipSpan.of(name) if self.is_clip(name) else frames.ClipSpan(name)

    def _hit(self, score: float, name: str | None, caption: str | None = None) -> Hit:
        span = self._span(name or "")
        return Hit(score, name, self.picture(name), caption, start=span.start, end=span.end)

    def _nearest_images(self, query_D: np.ndarray, count: int, approximate: bool) -> tuple[list[int], list[Hit]]:
        numbers, scores = self._images.nearest(query_D, count, approximate=approximate)
        names = self._images.records(numbers)
        return numbers, [self._hit(score, name) for score, name in zip(scores, names, strict=True)]

    def _is_name(self, image: Any) -> bool:
        """Tell whether a query names an image of the index. A file of that name comes first."""
        if not isinstance(image, str | os.PathLike):
            return False
        file = frames.ClipSpan.of(os.fspath(image)).video if "videos" in self._source.media else image
        return not os.path.isfile(os.path.expanduser(file))  # noqa: PTH111, PTH113 - unlike Path's, they never raise

    def _numbers_of(self, name: str) -> list[int]:
        """Return the row of an image or a clip, or else the rows of all clips of a video."""
        clips = []
        for number, indexed_name in enumerate(self._images.all_records()):
            if indexed_name == name:
                return [number]
            if indexed_name.startswith(name) and self._span(indexed_name).video == name:
                clips.append(number)
        if clips:
            return clips
        (example,) = self._images.records([0])
        raise UserError(
            f"{name} is neither a file nor an image of {self._folder}, whose names are like {example}. Check it."
        )

    def _mean_vector(self, numbers: Sequence[int]) -> np.ndarray:
        """Return the mean direction of some rows, with their mean length."""
        vectors_ND = self._images.vectors[list(numbers)]
        if len(numbers) == 1:
            return vectors_ND[0]
        mean_D = vectors_ND.mean(0)
        return mean_D * (np.linalg.norm(vectors_ND, axis=1).mean() / np.linalg.norm(mean_D))

    def _reranker(self, rerank: _Rerank, weight: float | None) -> Reranker | None:
        """Return the model that `rerank` is or names, once it is known to read this index's regions."""
        if rerank is None:
            return None
        if weight is not None and not 0 <= weight <= 1:
            raise UserError(f"--rerank-weight is {weight}. Give 0 to 1, where 1 orders by the re-ranker alone.")
        tokenizer = self._region_encoder().tokenizer
        if isinstance(rerank, str | os.PathLike):
            name = os.fspath(rerank)
            if name not in self._rerankers:
                self._rerankers[name] = vlp_jax.opening.load_reranker(name, tokenizer)
            rerank = self._rerankers[name]
        if not isinstance(rerank, Reranker):
            raise UserError(f"rerank is a {type(rerank).__name__}. Give a cross-encoder, or its path.")
        assert self._source.features
        rerank.check_features(self._source.features, self._folder)
        return rerank

    def _reordered(
        self, hits: Sequence[Hit], logits: np.ndarray, reranker: Reranker, weight: float | None
    ) -> list[Hit]:
        """Return the hits in the order of their own logits mixed with the re-ranker's."""
        if weight is None:
            weight = self._fitted_weight(reranker, len(hits))
        scores = mix(self.model.scale * np.array([hit.score for hit in hits]), logits, weight)
        return [dataclasses.replace(hits[i], rerank_score=float(scores[i])) for i in np.argsort(-scores, kind="stable")]

    def _fitted_weight(self, reranker: Reranker, depth: int) -> float:
        key = reranker.checksum, depth
        if key not in self._weights:
            self._weights[key] = mixing_weight(self.model, reranker, depth, self.data_set)
        return self._weights[key]

    def _region_encoder(self) -> RegionTextPredictor:
        """Return the index's model as a reader of regions, which re-ranking needs it to be."""
        if not isinstance(self.model, RegionTextPredictor):
            raise UserError(f"Re-ranking reads regions, and {self._folder} was made without any. Leave out --rerank.")
        return self.model

    def _regions(self, number: int) -> Regions:
        """Read an indexed image's regions from the index, or else from its data set."""
        if self._manifest.has_regions:
            return self._images.regions(number)
        for split, pairs in zip(self._source.region_splits, self._split_pairs, strict=True):
            if number < split.images:
                return pairs.regions(number, class_probs=False)
            number -= split.images
        raise UserError(f"{self._folder / storage.MANIFEST} lists too few images. Make the index again.")

    @functools.cached_property
    def _split_pairs(self) -> list[Pairs]:
        """The indexed splits, checked to be as they were."""
        remedy = "If it has moved, give its place with --data; otherwise make the index again."
        try:
            corpus = open_corpus(self._data)
        except UserError as error:
            raise UserError(f"Re-ranking reads the indexed data set, and {self._data} is not one. {remedy}") from error
        tokenizer = self._region_encoder().tokenizer
        splits = [corpus.pairs(split.name, tokenizer, storage.ALL_REGIONS) for split in self._source.region_splits]
        if [pairs.fingerprint for pairs in splits] != [split.fingerprint for split in self._source.region_splits]:
            raise UserError(f"{self._data} is not the data that {self._folder} was made from. {remedy}")
        return splits


def _candidate_count(top: int, depth: int, rerank: _Rerank) -> int:
    """Return how many results to look up by their vectors."""
    for name, value in (("top", top), ("depth", depth)):
        if not 1 <= value <= _MOST_RESULTS:
            raise UserError(f"--{name} is {value}. Give a number from 1 to {_MOST_RESULTS:,}.")
    return top if rerank is None else max(top, depth)
