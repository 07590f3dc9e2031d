"""The feature extractor that reads a picture with a CLIP or SigLIP, as a whole and as a grid of cells.

A region has:

- a feature in the space that the model's two towers share, with a root mean square of 1. The first region's is the
  picture's own vector. A cell's is what the image tower makes of that cell's patches when it pools them;
- a box: x1, y1, x2, y2 as fractions of the picture as the model sees it;
- class probabilities: the background, and then the words of `tags.py`.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from vlp_jax import console
from vlp_jax.backbones.clip.encoder import WORDS, ClipEncoder, cell_windows
from vlp_jax.backbones.clip.inputs import fit_picture, token_rows
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.weights import CLIP
from vlp_jax.data.cached_rows import CachedRows
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.errors import UserError
from vlp_jax.gpus import require_given_gpus
from vlp_jax.iterators import load_ahead, map_arrays
from vlp_jax.metrics.retrieval import unit_vectors
from vlp_jax.nn.layers import unit_length
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.replicas import for_all_devices
from vlp_jax.precision import activation_dtype, wants_int8
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.images import upright_rgb
from vlp_jax.prepare.options import GridSettings
from vlp_jax.prepare.tags import TagWords, commonest_words
from vlp_jax.train.checkpoint.loading import load_model, split_checkpoint
from vlp_jax.train.checkpoint.resume import weights_digest
from vlp_jax.weights.tables import Weights


class GridDetector(Detector):
    """A detector whose regions are the whole picture and the cells of a grid, row by row.

    `name` is a CLIP or SigLIP, in any form that `config.init` takes. Without `words`, it gives no tags or classes.
    """

    activity = "Encoding"
    settings: GridSettings

    def __init__(self, name: str, settings: GridSettings, words: TagWords = TagWords()) -> None:  # noqa: B008
        require_given_gpus()
        self._model = model = load_model(name, [SIGLIP, CLIP])
        self.config = config = CLIP.config_of(model.card)
        if settings.grid > min(config.grid):
            raise UserError(f"--grid is {settings.grid}, and {name} has {min(config.grid)} patches a side. Lower it.")
        self.settings = settings
        self._dtype = activation_dtype("auto")
        self._encoder = ClipEncoder(config, model.weights, self._dtype, int8=wants_int8())
        self.images_at_once = for_all_devices(self._encoder.pictures_at_once)
        self._boxes_R4 = np.vstack([[0, 0, 1, 1], cell_windows(config, settings.grid) / np.tile(config.grid[::-1], 2)])
        self._known: dict[bytes, np.ndarray] = {}  # The features of the pictures that `learn_words` has read.
        self._word_vectors = functools.cache(self._encode_words)
        path, checkpoint = split_checkpoint(name)
        if path.exists():  # A run's best checkpoint may change, so its step is recorded.
            name = f"{path.resolve()}@{model.step}" if checkpoint or model.step else str(path.resolve())
        identity = {"grid": settings.grid, "weights_sha256": image_tower_digest(model.weights)}
        self.features = FeatureInfo(name, config.embed_width, 0, identity)
        self._tag_with(words)

    def learn_words(self, captions: Iterable[str], samples: Sequence[File]) -> None:
        """Take the words of the training `captions`, and measure their scores on `samples` of the training pictures."""
        counts = commonest_words(captions)
        pictures = [self._pixels(image) for image in load_ahead(self.read, samples) if not isinstance(image, str)]
        if not counts or not pictures:
            return
        with console.counting("Sampling for the tags", len(pictures), "images") as tick:
            for pixels_HWC, features_RD in zip(pictures, self._features_of(pictures), strict=True):
                self._known[_key(pixels_HWC)] = features_RD
                tick(1)
        whole_ND = np.array([features_RD[0] for features_RD in self._known.values()])
        self._tag_with(TagWords.measure(counts, self._cosines(whole_ND, tuple(counts))))

    def read(self, file: File) -> Image.Image | str:
        image = super().read(file)
        return image if isinstance(image, str) else Image.fromarray(fit_picture(image, self.config))

    def stream(self, images: Iterable[tuple[int, Image.Image]]) -> Iterator[tuple[int, Regions]]:
        def pixels_or_regions(image: Image.Image) -> np.ndarray | Regions:
            pixels_HWC = self._pixels(image)
            features_RD = self._known.get(_key(pixels_HWC)) if self._known else None
            return pixels_HWC if features_RD is None else self._regions(features_RD)

        def regions_of(pictures: Iterable[np.ndarray]) -> Iterator[Regions]:
            # Threads choose the tags, which would otherwise keep the devices waiting.
            return load_ahead(self._regions, self._features_of(pictures), ahead=self.images_at_once)

        if self._words.words:
            self._word_vectors(self._words.words)  # They are computed here, before threads ask for them.
        inputs = ((number, pixels_or_regions(image)) for number, image in images)
        return map_arrays(regions_of, inputs)

    @property
    def weights(self) -> Weights:
        return self._model.weights

    def traced_regions(self, params: Params, pixels_HWC: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a picture's features and boxes as a function of `weights`, for an export."""
        features_RD = unit_length(self._encoder.cells(self.settings.grid, params, pixels_HWC[None])[0])
        return math.sqrt(self.config.embed_width) * features_RD, jnp.asarray(self._boxes_R4, jnp.float32)

    def _tag_with(self, words: TagWords) -> None:
        self._words = words
        classes = 1 + len(words.words) if words.words else 0
        settings = self.features.settings | words.recorded()
        self.features = dataclasses.replace(self.features, classes=classes, settings=settings)

    def _pixels(self, image: Image.Image) -> np.ndarray:
        """Return a picture as the model reads it. One from `read` is so already."""
        image = upright_rgb(image)
        return np.asarray(image) if image.size[::-1] == self.config.image_size else fit_picture(image, self.config)

    def _features_of(self, pictures: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for features_RD in self._encoder.stream_cells(pictures, self.settings.grid):
            yield (math.sqrt(self.config.embed_width) * unit_vectors(features_RD)).astype(np.float16)

    def _regions(self, features_RD: np.ndarray) -> Regions:
        regions = Regions(features_RD, self._boxes_R4.astype(np.float32))
        if not self._words.words:
            return regions
        cosine_RW = self._cosines(features_RD, self._words.words)
        probs_RC = self._words.class_probs(cosine_RW).astype(np.float16)
        return dataclasses.replace(regions, class_probs_RC=probs_RC, tags=self._words.tags(cosine_RW[0]))

    def _cosines(self, features_ND: np.ndarray, words: tuple[str, ...]) -> np.ndarray:
        # A matrix product would start BLAS's threads, which then spin while the network needs the cores.
        return np.einsum("nd,wd->nw", unit_vectors(features_ND.astype(np.float32)), self._word_vectors(words))

    def _encode_words(self, words: tuple[str, ...]) -> np.ndarray:
        """Return each word's unit vector. They are kept in the cache folder, since each costs as much as a caption."""
        tokenizer = self._model.card.clip_tokenizer
        if tokenizer is None:
            raise UserError(f"{self.features.kind} has no tokeniser, which tagging needs. Give a folder that has it.")
        ids_WL = token_rows(tokenizer, words, self.config)
        text_weights = self._model.weights | {WORDS: self._model.weights[WORDS][np.unique(ids_WL)]}
        inputs = (_digest(text_weights, "text/"), self.config.text, _key(ids_WL), self._dtype.name)
        table = CachedRows("tag-words", inputs, len(words), (self.config.embed_width,), np.float32)
        size = self._encoder.texts_at_once

        def vectors_from(first: int) -> Iterator[np.ndarray]:
            return map(unit_vectors, self._encoder.stream_texts(ids_WL[first:], size))

        table.fill_by_row(vectors_from, size, "Encoding the tags", "words")
        return table.read(np.arange(len(words)), len(words))


def image_tower_digest(weights: Weights) -> str:
    """Return the checksum by which the regions of a CLIP or SigLIP are known again."""
    return _digest(weights, "image/")


def _digest(weights: Weights, prefix: str) -> str:
    return weights_digest({path: np.asarray(weights[path], np.float32) for path in weights if path.startswith(prefix)})


def _key(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()
