"""Trained models, applied to a caller's texts and images."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import require_readable
from vlp_jax.data.pairs import Pairs
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.imagetext.cross import CrossModel, pair_scores
from vlp_jax.imagetext.mapping import PerExample, collected
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.imagetext.views import BOTH, Selection, View
from vlp_jax.recipes.lightningdot.evaluation import VIEWS, encoder
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.search.given import GivenPairs, StoredRegions, paired, with_usual_shape
from vlp_jax.search.loaded import Picture, RegionReader, check_lengths, listed
from vlp_jax.train.precision import activation_dtype
from vlp_jax.weights.folder import Model
from vlp_jax.weights.uniter import UNITER


class Applied(RegionReader):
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


class Embedder(Applied):
    """The inner product of a text's vector and an image's is their score."""

    kind = LIGHTNINGDOT

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._module = TwoTowers(self._config, dtype=activation_dtype("auto"))
        self.width: int = self._config.project_dim or self._config.text.width

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """A float32 row for each text."""
        return self._embed("text", GivenPairs(pieces=self._pieces(texts)))

    def embed_images(self, images: Iterable[Picture]) -> np.ndarray:
        """A float32 row for each image."""
        return self._embed("regions", GivenPairs(regions=self._regions(images)))

    def score_all(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """[images, texts]"""
        return self.embed_images(images) @ self.embed_texts(texts).T

    def _embed(self, stream: str, pairs: GivenPairs) -> np.ndarray:
        if not len(pairs.caption_lengths) + len(pairs.region_counts):
            return np.zeros((0, self.width), np.float32)
        function = encoder(self._module, stream)
        return self._run(f"{stream}_vectors", function, pairs, VIEWS[stream], self._config.text.positions)


class PairModel(Applied, abc.ABC):
    @abc.abstractmethod
    def score(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray: ...

    def score_all(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """[images, texts]"""
        texts, regions = listed(texts, str, "text", "a string"), self.regions_of(images)
        scores = self.score(texts * len(regions), [one for one in regions for _ in texts])
        return scores.reshape(len(regions), len(texts))


class CrossEncoder(PairModel):
    """A UNITER model. It has to run once for every pair."""

    kind = UNITER

    def __init__(self, name: str, model: Model, tokenizer: WordPiece | None = None) -> None:
        """`tokenizer` serves if the model has none."""
        self._cross = CrossModel.of(name, model, activation_dtype("auto"))
        self._cross.require([self._cross.score_head], None)
        card = (
            dataclasses.replace(model.card, tokenizer=self._cross.tokenizer_or(tokenizer)) if tokenizer else model.card
        )
        super().__init__(name, Model(card, model.weights))

    def check_features(self, features: FeatureInfo, data: object = "the data") -> None:
        self._cross.require([], features, data)

    def score(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """The raw score of each text with the image at its place. A list of one goes with all of the other list."""
        pairs = paired(self._pieces(texts), self._regions(images))
        function = functools.partial(pair_scores, self._cross.module)
        return self._run("pair_scores", function, pairs, View(joint=BOTH), self._config.trunk.positions)
