"""The original's MVSA layout: a text file for each post, and a JSON file for each kind of label."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.annotations.decoding import read_text
from vlp_jax.data.annotations.fields import FormatError
from vlp_jax.data.index import Index, stamp
from vlp_jax.data.named_paths import NamedPaths
from vlp_jax.data.posts import labels
from vlp_jax.data.posts.post import SENTIMENTS, Post, Span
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
    names = Index("pairs", stamp(path), lambda: {"names": np.array(_first_pairs(path), str)})["names"]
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
