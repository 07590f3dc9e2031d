"""The original's MVSA layout: a text file for each post, and a JSON file for each kind of label."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays, stamp
from vlp_jax.data.formats.decoding import read_text
from vlp_jax.data.formats.fields import FormatError
from vlp_jax.data.formats.folder import IMAGE_FILE
from vlp_jax.data.formats.named_paths import NamedPaths
from vlp_jax.data.posts import labels
from vlp_jax.data.posts.post import REGIONS, SENTIMENTS, Post, Span
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo, Regions
from vlp_jax.errors import UserError

_DROPPED = ("3151", "3910", "5995")  # by the original's dataset.py; its list of pairs has no entries for them
_SCORES = "bi-concepts"


def read_mvsa(info: NamedPaths, texts: Path) -> list[Post]:
    sentiment_file, pair_file = info.existing("senti_dir"), info.existing("ANP_dir")
    sentiments = files.read_json_object(sentiment_file) if sentiment_file else {}
    text_files = {file.stem: file for file in texts.glob("[!.]*.[tT][xX][tT]")}
    listed = sentiments if sentiment_file else text_files
    names = sorted(set(listed) - set(_DROPPED), key=lambda name: (labels.whole_number(name) or 0, name))
    pairs = _pairs(pair_file, len(names)) if pair_file else [None] * len(names)
    aspects, opinions = _SpanFile(info, "aspect", names), _SpanFile(info, "opinion", names)
    posts = []
    try:
        for name, pair in zip(names, pairs, strict=True):
            if words := _words(text_files.get(name) or texts / f"{name}.txt"):
                with labels.blamed(f"{sentiment_file}, post {name}"):
                    sentiment = labels.coded_sentiment(sentiments[name], SENTIMENTS) if sentiments else None
                spans = aspects.spans(name, len(words)), opinions.spans(name, len(words))
                posts.append(Post(name, words, name, *spans, sentiment, pair))
    except FormatError as error:
        raise UserError(str(error)) from error
    if not posts:
        raise UserError(f"{info.path} names no posts. Check text_dir, which holds <id>.txt files, and senti_dir.")
    if len(posts) < len(names):
        log.warning("%s: posts without words are left out: %d.", texts, len(names) - len(posts))
    return posts


def _words(path: Path) -> tuple[str, ...]:
    try:
        text = read_text(path, None)
    except OSError as error:
        raise FormatError(f"{path}: {error.strerror}. Restore it, or check text_dir in the info file.") from error
    except UserError:  # One file among thousands does not stop a run.
        log.warning(f"{path} is left out, because its encoding is not certain. Save it as UTF-8.")
        return ()
    with labels.blamed(str(path)):
        labels.check_size(len(text), len(text.split()))
    return tuple(text.split())


class _SpanFile:
    def __init__(self, info: NamedPaths, kind: str, names: list[str]) -> None:
        self._path, self._key = info.existing(f"{kind}_span_path"), f"{kind}_spans"
        self._entries = files.read_json_object(self._path) if self._path else {}
        if self._path and (absent := [name for name in names if name not in self._entries]):
            log.warning(
                "%s lacks %d posts, the first %s. They count as unlabelled.", self._path, len(absent), absent[0]
            )

    def spans(self, name: str, length: int) -> tuple[Span, ...] | None:
        if name not in self._entries:
            return None
        place, entry = f"{self._path}, post {name}", self._entries[name]
        if not isinstance(entry, Mapping) or not isinstance(entry.get(self._key), list):
            raise FormatError(f'{place}: found no spans. Write them as {{"{self._key}": [[first, last]]}}.')
        return tuple(_span(ends, length, place) for ends in entry[self._key])


def _span(ends: Any, length: int, place: str) -> Span:
    first, last = map(labels.whole_number, ends) if isinstance(ends, list) and len(ends) == 2 else (None, None)
    if first is None or last is None or not 0 <= first <= last < length:
        raise FormatError(
            f"{place}: the span {str(ends)[:40]} is malformed, reversed or outside the post's {length} words. "
            "Give its first and last word, counted from 0."
        )
    return Span(first, last + 1)


def _pairs(path: Path, count: int) -> list[str | None]:
    """Cached, because the real file has thousands of scores and features for each image."""
    names = CachedArrays("pairs", stamp(path), lambda: {"names": np.array(_first_pairs(path), str)})["names"]
    if len(names) != count:
        raise UserError(
            f"{path} has {len(names)} images for {count} posts, and they are matched by position. Give an entry for "
            f"each post, in the order of the ids and without {', '.join(_DROPPED)}; or take ANP_dir out."
        )
    return [labels.pair_words(name) for name in names.tolist()]


def _first_pairs(path: Path) -> list[str]:
    def first_only(pairs: list[tuple[str, Any]]) -> Any:
        fields = dict(pairs)
        # The original takes the first in the file, not the best; DeepSentiBank sorts them.
        return {_SCORES: next(iter(fields[_SCORES]), "")} if _SCORES in fields else fields

    try:
        return [image[_SCORES] for image in files.read_json(path, first_only)["images"]]
    except (KeyError, TypeError) as error:
        raise UserError(
            f'{path} is not a list of pairs ({error}). Write {{"images": [{{"{_SCORES}": {{"cute_dog": 0.4}}}}]}}.'
        ) from error


FEATURES, _CLASSES, _KEY = "_att", "_cls_again", "feat"


class RegionFolder:
    """Making one touches no file."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def file(self, image: str, part: str = FEATURES) -> Path:
        return self.root / part / f"{IMAGE_FILE.sub('', image)}.npz"

    def has(self, image: str) -> bool:
        return os.path.isfile(self.file(image))  # noqa: PTH113 - unlike Path's, it is False for an impossible name

    def describe(self, image: str) -> FeatureInfo:
        classes = _shape(self.file(image, _CLASSES))[1] if (self.root / _CLASSES).is_dir() else 0
        return FeatureInfo(ORIGINAL_DETECTOR, _shape(self.file(image))[1], classes)

    def counts(self, images: Sequence[str | None], features: FeatureInfo) -> np.ndarray:
        """0 for an image without a file."""
        paths = [self.file(image) if image and self.has(image) else None for image in images]

        def count(path: Path) -> int:
            rows, width = _shape(path)
            if width != features.width:
                raise UserError(f"{path} is {width} wide, and others are {features.width}. Make all with one detector.")
            return min(rows, REGIONS)

        def build() -> dict[str, np.ndarray]:
            return {"counts": np.array([count(path) if path else 0 for path in paths], np.int32)}

        return CachedArrays("post-regions", (features.width, [path and stamp(path) for path in paths]), build)["counts"]

    def regions(self, image: str, classes: int) -> Regions:
        """With no class probabilities if `classes` is 0. The original never uses its boxes, so they are zeros."""
        features_RD = _rows(self.file(image))
        count = len(features_RD)
        probs_RC = _rows(self.file(image, _CLASSES))[:count] if classes else None
        if probs_RC is not None and probs_RC.shape != (count, classes):
            raise UserError(
                f"{self.file(image, _CLASSES)} has the shape {list(probs_RC.shape)}, but there are {count} regions "
                f"and {classes} classes. Make it again with the features."
            )
        return Regions(features_RD, np.zeros((count, 4), np.float32), probs_RC)


def bare_regions(path: Path) -> Regions | None:
    """Of a file that holds features and nothing else, as those of `_att` do."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        if archive.namelist() != [f"{_KEY}.npy"]:
            return None
    return Regions(_rows(path), np.zeros((min(REGIONS, _shape(path)[0]), 4), np.float32))


def _shape(path: Path) -> tuple[int, int]:
    """From the array's header alone, which spares inflating gigabytes."""
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open(f"{_KEY}.npy") as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        shape, _, _ = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)
        if len(shape) != 2:
            raise ValueError(f"its shape is {list(shape)}")
        return shape[0], shape[1]


def _rows(path: Path) -> np.ndarray:
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        rows = archive[_KEY][:REGIONS].astype(np.float32, copy=False)
        if not np.isfinite(rows).all():
            raise ValueError("it has values that are NaN or infinite")
        return rows


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy and zipfile raise errors of many classes for a damaged file.
        raise UserError(
            f"{path} cannot be used ({getattr(error, 'strerror', None) or error}). "
            f'Copy it again, or save it with a row for each region under "{_KEY}".'
        ) from error
