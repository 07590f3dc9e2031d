"""Trained models, applied to a caller's texts and images."""

import abc
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlp_jax.console import log
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import require_readable
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.errors import UserError
from vlp_jax.inference.batching import GivenPairs, StoredRegions, with_usual_shape
from vlp_jax.inference.predictor import Predictor, check_lengths, listed
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.feature_files import read_features
from vlp_jax.prepare.images import UnreadableImageError, read_image
from vlp_jax.prepare.options import RegionSettings
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.runner import PerExample, collected
from vlp_jax.weights.folder import Model

Picture = str | os.PathLike | Image.Image | Regions  # A path names a picture or an npz file of features.


class UnreadablePictureError(UserError):
    pass


class RegionReader(Predictor):
    @functools.cached_property
    def _features(self) -> FeatureInfo:
        return self._model.card.features or FeatureInfo("unknown", self._config.feature_width, 0)

    def regions_of(self, images: Iterable[Picture]) -> list[Regions]:
        """Made as those of the model's training data were."""
        images = listed(images, Picture, "image", "a path or a Pillow image")
        found: dict[int, Any] = {
            i: one if isinstance(one, Regions) else self._stored(one) for i, one in enumerate(images)
        }
        self._require_own_files([found[i] for i, one in enumerate(images) if is_feature_file(one)])
        if photos := [i for i, regions in found.items() if regions is None]:
            found |= self._detector.stream((i, self.picture(images[i])) for i in photos)
        return [found[i] for i in range(len(images))]

    def check_features(self, features: FeatureInfo, data: object = "the data") -> None:
        """Refuse data whose features the model was not trained on."""
        if self._model.card.features:
            self._model.card.features.require_like(features, self._name, data)

    def _require_own_files(self, read: list[Regions]) -> None:
        if not self._features.could_have_made(read):
            raise UserError(
                f"{self._name} reads features from {self._features}, and these npz files are from another detector. "
                "Give images as its training data had them, or fine-tune it on these first (--config.init=MODEL)."
            )

    def _stored(self, image: Any) -> Regions | None:
        if not is_feature_file(image):
            return None
        regions = self._from_file(Path(image).expanduser())
        self._require_width(regions, str(image))
        return regions

    def _from_file(self, path: Path) -> Regions:
        return read_features(path, RegionSettings.of(self._features.settings))

    def picture(self, image: Any) -> Image.Image:
        if isinstance(image, Image.Image):
            return image
        try:
            return read_image(Path(image).expanduser(), self._detector.settings.size)
        except UnreadableImageError as error:
            raise UnreadablePictureError(
                f"{image} cannot be read: {error}. Give a picture such as a JPEG or PNG."
            ) from error

    def _require_width(self, regions: Regions, image: str) -> None:
        width, wanted = regions.features_RD.shape[1], self._config.feature_width
        if width != wanted:
            boxed = " If the last six values of a row are its box, as in Oscar's files, leave them out."
            raise UserError(
                f"{image} has {width}-wide features, but {self._name} reads {wanted}. "
                f"Make them as the model's training data was made.{boxed * (width == wanted + 6)}"
            )

    @property
    def reads_photos(self) -> bool:
        return self._features.from_photos

    def require_detector(self) -> None:
        if not self.reads_photos:
            raise UserError(
                f"{self._name} was trained on features from {self._features}, which cannot be made from photos here. "
                "Give features of that kind: a data set, the originals' files, or npz files."
            )

    @functools.cached_property
    def _detector(self) -> Detector:
        self.require_detector()
        return Detector.from_features(self._features)


def is_feature_file(image: Picture) -> bool:
    return isinstance(image, str | os.PathLike) and os.fspath(image).lower().endswith(".npz")


class RegionTextPredictor(RegionReader):
    """A model of captions and regions."""

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        assert model.card.word_pieces
        self.tokenizer, self._encode = model.card.word_pieces, model.card.word_pieces.encoder()

    def _run(self, name: str, function: PerExample, pairs: GivenPairs, view: View, positions: int) -> np.ndarray:
        if len(pairs.caption_lengths) and pairs.caption_lengths.max() > positions - 2:
            log.warning(f"{self._name} reads the first {positions - 2} word pieces of a text, and longer ones are cut.")
        task = PairTask(Selection(pairs, self.tokenizer, positions - 2, cut_captions=True), view)
        return collected(self._runner, name, function, with_usual_shape(task)) if len(task) else np.zeros(0, np.float32)

    def _pieces(self, texts: Iterable[str]) -> list[list[int]]:
        texts = listed(texts, str, "text", "a string")
        check_lengths(texts)
        texts = [text.encode(errors="replace").decode() for text in texts]
        pieces = self._encode(texts)
        require_readable(self.tokenizer, texts, pieces, self._name)
        return pieces

    def _regions(self, images: Iterable[Picture]) -> list[Regions]:
        return [self._fitted(regions, i) for i, regions in enumerate(self.regions_of(images))]

    def stored_images(self, corpus: Corpus, splits: Sequence[str]) -> Iterator[tuple[str, Regions]]:
        """The names and regions of a data set's images. The splits are checked at once."""
        self._check(corpus)
        parts = [corpus.pairs(split, self.tokenizer, self._config.max_regions) for split in splits]
        for split, pairs in zip(splits, parts, strict=True):
            self._check_split(pairs, f"{split} of {corpus.root}")
        return (
            (name, StoredRegions.of(pairs.regions(image, class_probs=False), pairs.tags(image)))
            for pairs in parts
            for image, name in enumerate(pairs.image_names())
        )

    def _check(self, corpus: Corpus) -> None:
        corpus.require_width(self._config.feature_width, self._name)
        self.check_features(corpus.features, corpus.root)

    def _check_split(self, pairs: Pairs, place: str) -> None:
        """Refuse a split whose images lack something that the model was trained with."""

    def _fitted(self, regions: Regions, number: int) -> Regions:
        self._require_width(regions, f"Image {number + 1}")
        regions = regions.first(self._config.max_regions)
        features_RD = regions.features_RD.astype(np.float32)  # One pack has one type.
        return dataclasses.replace(regions, features_RD=features_RD)


class PairModel(RegionTextPredictor, abc.ABC):
    @abc.abstractmethod
    def score(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray: ...

    def score_all(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """[images, texts]"""
        texts, regions = listed(texts, str, "text", "a string"), self.regions_of(images)
        scores = self.score(texts * len(regions), [one for one in regions for _ in texts])
        return scores.reshape(len(regions), len(texts))
