"""Any dual encoder as a teacher. It reads each caption and image of the training data once, into the cache folder."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

import vlp_jax  # A teacher may be of any system, and `vlp_jax.opening` knows them all.
from vlp_jax.data.cached_rows import CachedRows, require_room
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.nn.shortcut import ShortcutConfig
from vlp_jax.precision import activation_dtype, auto_means
from vlp_jax.prepare.grid import image_tower_digest
from vlp_jax.regiontext.cross import is_uniter
from vlp_jax.regiontext.settings import OWN_TEACHER
from vlp_jax.regiontext.taught import TeacherVectors

_ROWS_AT_ONCE = 64  # An interruption loses so many.


def dual_teacher_name(setting: str, features: FeatureInfo, shortcut: ShortcutConfig | None = None) -> str:
    """Return the dual encoder that config.teacher.model names, or "" if it names none.

    "auto" is the model that made the `features`, unless the student's `shortcut` was fitted without a teacher.
    """
    if setting != OWN_TEACHER:
        return setting if setting and not is_uniter(setting) else ""
    if features.grid is None or (shortcut and not shortcut.teacher):
        return ""
    return features.kind


class DualTeacher:
    """A frozen dual encoder in the run's precision, and its vectors for the training splits that it has been shown."""

    def __init__(self, name: str, precision: str) -> None:
        self.name = name
        with auto_means(precision):
            self._encoder = vlp_jax.opening.load_dual_encoder(name)
        self._maker = (self._encoder.identity, activation_dtype(precision).name)
        self.width = self._encoder.width
        self._unfilled: list[tuple[CachedRows, str, Callable[[int], Iterable[np.ndarray]]]] = []

    def vectors(self, path: str, corpus: Corpus, pairs: Pairs) -> TeacherVectors:
        """Return the tables for the training `pairs` of the `corpus` at `path`. `fill` computes what they lack."""
        encoder = self._encoder
        rows: dict[str, int] = {}
        text_row_N = np.array([rows.setdefault(text, len(rows)) for _, text in pairs.captions()], np.int32)
        texts = list(rows)
        inputs = (self._maker, hashlib.sha256(repr(texts).encode()).hexdigest())
        text_table = CachedRows("teacher", inputs, len(texts), (encoder.width,), np.float32)
        inputs = (self._maker, pairs.fingerprint)
        image_table = CachedRows("teacher", inputs, len(pairs.region_counts), (encoder.width,), np.float32)

        images_from: Callable[[int], Iterable[np.ndarray]]
        if self._made(corpus.features):
            images_from = functools.partial(_first_regions, pairs)
        else:
            images_from = encoder.training_images(path, pairs.image_names())
        self._unfilled.append((image_table, "images", images_from))
        self._unfilled.append((text_table, "captions", lambda first: encoder.stream_texts(texts[first:])))
        return TeacherVectors(encoder.identity, text_table, text_row_N, image_table, encoder.scale)

    def fill(self) -> None:
        """Compute the vectors that the cache lacks. After an interruption, this goes on where it stopped."""
        if not self._unfilled:
            return
        require_room([table for table, _, _ in self._unfilled], "Or train without a teacher: --config.teacher.model=")
        for table, nouns, vectors_from in self._unfilled:
            table.fill_by_row(vectors_from, _ROWS_AT_ONCE, f"The teacher reads the {nouns}", nouns)

    def _made(self, features: FeatureInfo) -> bool:
        """Return whether this teacher made the regions, so that each image's first one is its vector."""
        return features.grid is not None and features.settings["weights_sha256"] == self._image_tower

    @functools.cached_property
    def _image_tower(self) -> str:
        return image_tower_digest(self._encoder.model.weights)


def _first_regions(pairs: Pairs, first: int) -> Iterator[np.ndarray]:
    for image in range(first, len(pairs.region_counts)):
        vector_P = pairs.regions(image, class_probs=False).features_RD[0].astype(np.float32)
        yield vector_P / np.linalg.norm(vector_P)
