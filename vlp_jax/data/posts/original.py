"""VLP-MABSA's own data, read in place: its MVSA posts, and its folders of region features.

An info file says where the files are, and its keys may have any letter case. Paths start from the working
folder, or else from the file's, with a warning if both fit. A text of uncertain encoding is left out, with a warning.
Twitter has the splits `train`, `val` and `test`, and MVSA only `train`.

Twitter's info file has these keys:

- `data_dir`, required: The folder of `train.json`, `dev.json` and `test.json`.
- `img_region_dir`: A folder with the region folders `train`, `dev` and `test`.

MVSA's has these:

- `text_dir`, required: A folder of `<id>.txt`, each with a post's words between spaces.
- `senti_dir`: A file `{"<id>": 2}` that lists the posts. 0 is negative, 1 neutral and 2 positive: the reverse of
  `emotion_label`.
- `img_region_dir`: A region folder.
- `aspect_span_path`: A file `{"<id>": {"aspect_spans": [[first, last]]}}`, in words from 0, the last included.
- `opinion_span_path`: The same with `opinion_spans`.
- `ANP_dir`: A file `{"images": [{"bi-concepts": {"calm_sea": 0.4}}]}`. An entry's first key is the pair.

As in the original, the ids 3151, 3910 and 5995 are dropped. `ANP_dir` needs one entry for each other id, in numerical
order.

A region folder holds features in `_att/<id>.npz` and, for masked region modelling, class probabilities in
`_cls_again/<id>.npz`. Each has a row for each region under the key `feat`, of which up to 36 are read. A post without a
file has no image, and brings a warning. `_box` is never read, and a text-only run opens no region file.
"""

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
from vlp_jax.data.formats.fields import FormatError
from vlp_jax.data.formats.paths import IMAGE_FILE, NamedPaths
from vlp_jax.data.formats.reading import decode_file
from vlp_jax.data.posts import labels
from vlp_jax.data.posts.post import REGIONS, SENTIMENTS, Post, Span
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo, Regions
from vlp_jax.errors import UserError

# A folder of regions has these two in it. Each has an npz file for every picture, with one array.
FEATURES_FOLDER = "_att"
_CLASSES_FOLDER = "_cls_again"
_ARRAY_KEY = "feat"

_DROPPED_POSTS = ("3151", "3910", "5995")  # by the original's dataset.py; its list of pairs has no entries for them
_PAIR_SCORES = "bi-concepts"  # DeepSentiBank's key for a picture's adjective-noun pairs


def read_mvsa(info: NamedPaths, texts: Path) -> list[Post]:
    """Return the posts in the folder `texts` in the order of their ids, with the labels that an info file names."""
    sentiment_file = info.existing("senti_dir")
    pair_file = info.existing("ANP_dir")
    sentiments = files.read_json_object(sentiment_file) if sentiment_file else {}
    text_files = {file.stem: file for file in texts.glob("[!.]*.[tT][xX][tT]")}
    ids = set(sentiments if sentiment_file else text_files) - set(_DROPPED_POSTS)
    names = sorted(ids, key=lambda name: (labels.whole_number(name) or 0, name))
    pairs = _read_pairs(pair_file, len(names)) if pair_file else [None] * len(names)
    aspect_file = _SpanFile(info, "aspect", names)
    opinion_file = _SpanFile(info, "opinion", names)

    posts = []
    try:
        for name, pair in zip(names, pairs, strict=True):
            words = _read_words(text_files.get(name) or texts / f"{name}.txt")
            if not words:
                continue
            with labels.naming_faults(f"{sentiment_file}, post {name}"):
                sentiment = labels.coded_sentiment(sentiments[name], SENTIMENTS) if sentiments else None
            aspects = aspect_file.spans(name, len(words))
            opinions = opinion_file.spans(name, len(words))
            posts.append(
                Post(name, words, image=name, aspects=aspects, opinions=opinions, sentiment=sentiment, pair=pair)
            )
    except FormatError as error:
        raise UserError(str(error)) from error

    if not posts:
        raise UserError(f"{info.path} names no posts. Check text_dir, which holds <id>.txt files, and senti_dir.")
    if len(posts) < len(names):
        log.warning("%s: posts without words are left out: %d.", texts, len(names) - len(posts))
    return posts


def _read_words(path: Path) -> tuple[str, ...]:
    try:
        text = decode_file(path, None)
    except OSError as error:
        raise FormatError(f"{path}: {error.strerror}. Restore it, or check text_dir in the info file.") from error
    except UserError:  # One file among thousands does not stop a run.
        log.warning(f"{path} is left out, because its encoding is not certain. Save it as UTF-8.")
        return ()
    words = tuple(text.split())
    with labels.naming_faults(str(path)):
        labels.check_size(characters=len(text), words=len(words))
    return words


class _SpanFile:
    """The file of the posts' aspects or of their opinions. The info file need not name one."""

    def __init__(self, info: NamedPaths, label: str, names: list[str]) -> None:
        self._path = info.existing(f"{label}_span_path")
        self._key = f"{label}_spans"
        self._entries = files.read_json_object(self._path) if self._path else {}
        absent = [name for name in names if name not in self._entries]
        if self._path and absent:
            log.warning(f"{self._path} lacks {len(absent)} posts, the first {absent[0]}. They count as unlabelled.")

    def spans(self, name: str, word_count: int) -> tuple[Span, ...] | None:
        """Return the spans of a post, or None if it is not labelled."""
        if name not in self._entries:
            return None
        place = f"{self._path}, post {name}"
        entry = self._entries[name]
        if not isinstance(entry, Mapping) or not isinstance(entry.get(self._key), list):
            raise FormatError(f'{place}: found no spans. Write them as {{"{self._key}": [[first, last]]}}.')
        return tuple(_checked_span(ends, word_count, place) for ends in entry[self._key])


def _checked_span(ends: Any, word_count: int, place: str) -> Span:
    """Return the span that the file gives as its first and its last word."""
    if isinstance(ends, list) and len(ends) == 2:
        first, last = map(labels.whole_number, ends)
        if first is not None and last is not None and 0 <= first <= last < word_count:
            return Span(first, last + 1)
    raise FormatError(
        f"{place}: the span {str(ends)[:40]} is malformed, reversed or outside the post's {word_count} words. "
        "Give its first and last word, counted from 0."
    )


def _read_pairs(path: Path, post_count: int) -> list[str | None]:
    """Return each post's adjective-noun pair. They are cached, as the real file has thousands of numbers for each."""
    names = CachedArrays("pairs", stamp(path), lambda: {"names": np.array(_first_pairs(path), str)})["names"]
    if len(names) != post_count:
        raise UserError(
            f"{path} has {len(names)} images for {post_count} posts, and they are matched by position. Give an entry "
            f"for each post, in the order of the ids and without {', '.join(_DROPPED_POSTS)}; or take ANP_dir out."
        )
    return [labels.pair_words(name) for name in names.tolist()]


def _first_pairs(path: Path) -> list[str]:
    """Return each picture's first pair. The original takes that one and not the best; DeepSentiBank sorts them."""

    def keep_first_pair(items: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(items)
        if _PAIR_SCORES in fields:
            return {_PAIR_SCORES: next(iter(fields[_PAIR_SCORES]), "")}
        return fields

    try:
        return [image[_PAIR_SCORES] for image in files.read_json(path, keep_first_pair)["images"]]
    except (KeyError, TypeError) as error:
        example = f'{{"images": [{{"{_PAIR_SCORES}": {{"cute_dog": 0.4}}}}]}}'
        raise UserError(f"{path} is not a list of pairs ({error}). Write {example}.") from error


class RegionFolder:
    """A folder of region features as the original has it. No file is touched until a picture is asked for."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def file(self, image: str, subfolder: str = FEATURES_FOLDER) -> Path:
        """Return the path of a picture's features, or of its file in another subfolder."""
        return self.root / subfolder / f"{IMAGE_FILE.sub('', image)}.npz"

    def has(self, image: str) -> bool:
        """Return whether a picture has features."""
        return os.path.isfile(self.file(image))  # noqa: PTH113 - unlike Path's, it is False for an impossible name

    def describe(self, image: str) -> FeatureInfo:
        """Return the width and the number of classes of the folder's features, as one picture's files have them."""
        has_classes = (self.root / _CLASSES_FOLDER).is_dir()
        classes = _read_shape(self.file(image, _CLASSES_FOLDER))[1] if has_classes else 0
        _, width = _read_shape(self.file(image))
        return FeatureInfo(ORIGINAL_DETECTOR, width, classes)

    def counts(self, images: Sequence[str | None], features: FeatureInfo) -> np.ndarray:
        """Return the number of regions of each picture, which is 0 for None and for a picture without a file."""
        paths = [self.file(image) if image and self.has(image) else None for image in images]

        def count(path: Path) -> int:
            rows, width = _read_shape(path)
            if width != features.width:
                raise UserError(f"{path} is {width} wide, and others are {features.width}. Make all with one detector.")
            return min(rows, REGIONS)

        def build() -> dict[str, np.ndarray]:
            return {"counts": np.array([count(path) if path else 0 for path in paths], np.int32)}

        stamps = [stamp(path) if path else None for path in paths]
        return CachedArrays("post-regions", (features.width, stamps), build)["counts"]

    def regions(self, image: str, classes: int) -> Regions:
        """Return a picture's regions, with their class probabilities unless `classes` is 0."""
        features_RD = _read_array(self.file(image))
        if not classes:
            return _without_boxes(features_RD)
        count = len(features_RD)
        path = self.file(image, _CLASSES_FOLDER)
        probs_RC = _read_array(path)[:count]
        if probs_RC.shape != (count, classes):
            raise UserError(
                f"{path} has the shape {list(probs_RC.shape)}, but there are {count} regions "
                f"and {classes} classes. Make it again with the features."
            )
        return _without_boxes(features_RD, probs_RC)


def read_bare_regions(path: Path) -> Regions | None:
    """Return the regions of an npz file that holds features alone, as the original's do, or None for any other."""
    with _refusing_damage(path), zipfile.ZipFile(path) as archive:
        if archive.namelist() != [f"{_ARRAY_KEY}.npy"]:
            return None
    features_RD = _read_array(path)
    _read_shape(path)  # It refuses an array that is no matrix.
    return _without_boxes(features_RD)


def _without_boxes(features_RD: np.ndarray, probs_RC: np.ndarray | None = None) -> Regions:
    """Return regions whose boxes are zeros, since the original never uses its boxes."""
    return Regions(features_RD, np.zeros((len(features_RD), 4), np.float32), probs_RC)


def _read_shape(path: Path) -> tuple[int, int]:
    """Return the shape of a file's array from its header alone, which spares inflating gigabytes."""
    with _refusing_damage(path), zipfile.ZipFile(path) as archive, archive.open(f"{_ARRAY_KEY}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):
            shape, _, _ = np.lib.format.read_array_header_1_0(member)
        else:
            shape, _, _ = np.lib.format.read_array_header_2_0(member)
        if len(shape) != 2:
            raise ValueError(f"its shape is {list(shape)}")
        return shape[0], shape[1]


def _read_array(path: Path) -> np.ndarray:
    """Return the rows of a file's array that the model reads, as float32."""
    with _refusing_damage(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        rows = archive[_ARRAY_KEY][:REGIONS].astype(np.float32, copy=False)
        if not np.isfinite(rows).all():
            raise ValueError("it has values that are NaN or infinite")
        return rows


@contextlib.contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    """Turn any error that is raised while `path` is read into a message for the user."""
    try:
        yield
    except Exception as error:  # NumPy and zipfile raise errors of many classes for a damaged file.
        raise UserError(
            f"{path} cannot be used ({getattr(error, 'strerror', None) or error}). "
            f'Copy it again, or save it with a row for each region under "{_ARRAY_KEY}".'
        ) from error
