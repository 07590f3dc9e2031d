"""An idiom, its labels and its passages, what every data set of idioms offers, and how a prepared one stores them."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from vlp_jax.data.cached import CachedArrays, byte_strings, digest
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import Dataset, DatasetWriter, StoredExample
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError

Project = Literal["calo", "slide"]
EMOTION, SENTIMENT = "fine_emotion", "sentiment"  # The heads.
BLANK = "#idiom#"
UNLABELLED = "unlabelled"  # in place of a split: such an idiom's passages can still train the latent idiom
MAX_IDIOM_CHARACTERS, MAX_IDIOM_PIECES = 200, 48
VERSION = 4  # Of the format of a prepared data set.
_STORED_NAME = "idioms"  # Such a data set's job, and its kind of features.
_SHARD_IDIOMS = 4096
_TOKENISED_AT_ONCE = 4096

_EMOTIONS = """
PA 快乐 joy       PE 安心 calm      PD 尊敬 respect    PH 赞扬 praise          PG 相信 trust   PB 喜爱 love
PK 祝愿 goodwill  NA 愤怒 anger     NB 悲伤 sorrow     NJ 失望 disappointment  NH 疚 guilt     PF 思 longing
NI 慌 panic       NC 恐惧 fear      NG 羞 shame        NE 烦闷 annoyance       ND 憎恶 hatred  NN 贬责 blame
NK 妒忌 envy      NL 怀疑 doubt     PC 惊奇 surprise
"""
_SENTIMENTS = "0 中性 neutral  1 褒义 positive  2 贬义 negative  3 褒贬兼有 both"


class Label(NamedTuple):
    """One class of a head, with its names."""

    code: str  # in CALO
    chinese: str
    english: str


def _labels(table: str) -> tuple[Label, ...]:
    words = table.split()
    return tuple(Label(*words[at : at + 3]) for at in range(0, len(words), 3))


# The classes by project and head, in the order of the original's outputs.
CLASSES: dict[str, dict[str, tuple[Label, ...]]] = {
    "calo": {EMOTION: _labels(_EMOTIONS), SENTIMENT: _labels(_SENTIMENTS)},
    "slide": {SENTIMENT: _labels(_SENTIMENTS)[:3]},
}


@dataclasses.dataclass(frozen=True)
class Idiom:
    """An idiom with its labels."""

    text: str
    number: int  # the original's id, which its stores and checkpoints go by
    labels: Mapping[str, int]  # by head; any may be missing
    split: str | None = None


class Context(NamedTuple):
    """A passage that uses an idiom, as text.

    A `BLANK` on either side stands for another idiom. With no key, it is the idiom alone.
    """

    key: str
    left: str
    span: str
    right: str


IdiomInContexts = tuple[Idiom, Sequence[Context]]


class Use(NamedTuple):
    """A `Context` as word pieces."""

    key: str
    idiom: int  # its place among the split's members
    left: Sequence[int]
    span: Sequence[int]
    right: Sequence[int]


# "pieces" has all uses end to end. "start", "left", "width", "right", "idiom" and "key" have an entry for each.
Uses = CachedArrays | Mapping[str, np.ndarray]


class IdiomSet(abc.ABC):
    """A data set of idioms, however it is stored. No labelled idiom is in two splits."""

    root: Path
    project: Project
    splits: list[str]

    @abc.abstractmethod
    def members(self, split: str) -> Sequence[Idiom]:
        """Return the idioms of a split. The unlabelled ones are among those of train."""

    @abc.abstractmethod
    def uses(self, split: str, tokenizer: TextTokenizer) -> Uses:
        """Return the split's passages as word pieces."""

    @abc.abstractmethod
    def texts(self, split: str) -> Iterator[str]:
        """Yield the split's passages, for learning a vocabulary."""


def tokenised(contexts: Iterable[tuple[int, Context]], tokenizer: TextTokenizer) -> Iterator[Use]:
    """Yield the word pieces of contexts, each of which comes with its idiom's place.

    The left side, the idiom and the right side are tokenised apart, as in the original.
    """
    encode = tokenizer.encoder()
    unknown = tokenizer.unk_id
    waiting = iter(contexts)
    while batch := list(itertools.islice(waiting, _TOKENISED_AT_ONCE)):
        # RoBERTa's pieces hold the space before a word, so the left side hands its last one to the idiom.
        spaces = [" " if context.left[-1:].isspace() else "" for _, context in batch]
        span_texts = [space + context.span for space, (_, context) in zip(spaces, batch, strict=True)]
        lefts = _pieces([context.left for _, context in batch], encode, unknown)
        spans = _pieces(span_texts, encode, unknown)
        rights = _pieces([context.right for _, context in batch], encode, unknown)
        for (idiom, context), left, span, right in zip(batch, lefts, spans, rights, strict=True):
            if left and not context.left[-1].isspace():
                span = _joined_on(span, tokenizer)
            if not context.right[:1].isspace():
                right = _joined_on(right, tokenizer)
            yield Use(context.key, idiom, left, checked_span(context.span, span or [unknown]), right)


def _joined_on(pieces: list[int], tokenizer: TextTokenizer) -> list[int]:
    """Return the pieces of a text that follows another without a space. XLM-R begins every text with one."""
    return pieces[1:] if pieces and not tokenizer.piece_text(pieces[0]) else pieces


def checked_span(text: str, pieces: Sequence[int]) -> Sequence[int]:
    """Return the word pieces of the idiom `text`, unless there are too many."""
    if len(pieces) > MAX_IDIOM_PIECES:
        raise UserError(
            f"The idiom {text[:60]!r} has {len(pieces)} word pieces, and the limit is {MAX_IDIOM_PIECES}. "
            "Shorten it, or leave it out."
        )
    return pieces


def use_arrays(uses: Iterable[Use]) -> dict[str, np.ndarray]:
    """Return uses in the form of `Uses`, with a "digest" of them all."""
    pieces = [np.zeros(0, np.int32)]
    sizes, keys = [], []
    for use in uses:
        pieces.append(np.concatenate([np.asarray(part, np.int32) for part in (use.left, use.span, use.right)]))
        sizes.append((len(use.left), len(use.span), len(use.right), use.idiom))
        keys.append(use.key)
    left, width, right, idiom = np.array(sizes, np.int32).reshape(-1, 4).T
    length = (left + width + right).astype(np.int64)
    arrays: dict[str, np.ndarray] = {"pieces": np.concatenate(pieces), "start": length.cumsum() - length}
    arrays["key"] = byte_strings(keys)
    arrays |= {"left": left, "width": width, "right": right, "idiom": idiom}
    return arrays | {"digest": digest(arrays.values())}


def _pieces(texts: Sequence[str], encode: Callable[[Sequence[str]], list[list[int]]], unknown: int) -> list[list[int]]:
    """Return the word pieces of each text, with the piece `unknown` for each `BLANK`."""
    split_texts = [text.split(BLANK) for text in texts]
    encoded = iter(encode([part.rstrip() for parts in split_texts for part in parts]))
    results = []
    for parts in split_texts:
        pieces = list(next(encoded))
        for _ in parts[1:]:
            pieces += [unknown, *next(encoded)]
        results.append(pieces)
    return results


def write_idioms(project: str, splits: Mapping[str, Sequence[IdiomInContexts]], out: Path) -> Dataset:
    """Write a data set of idioms."""
    writer = DatasetWriter(out, FeatureInfo(_STORED_NAME, 0, 0, {"project": project}), _STORED_NAME, VERSION)
    writer.discard_all_shards()  # Writing takes moments, so nothing is kept of an interrupted attempt.
    shard_counts = {}
    for split, members in splits.items():
        starts = range(0, len(members), _SHARD_IDIOMS)
        shard_counts[split] = len(starts)
        for number, start in enumerate(starts):
            shard = [_stored_idiom(idiom, contexts) for idiom, contexts in members[start : start + _SHARD_IDIOMS]]
            writer.write_shard(split, number, shard)
    writer.finish(shard_counts)
    return Dataset(out)


def passages_by_key(contexts: Iterable[Context]) -> dict[str, str]:
    """Return the whole text of each context."""
    return {context.key: context.left + context.span + context.right for context in contexts}


def _stored_idiom(idiom: Idiom, contexts: Sequence[Context]) -> StoredExample:
    """Return what a data set keeps of an idiom. Its first three details are the format's places for posts and clips."""
    spans = [(len(context.left), len(context.left) + len(context.span)) for context in contexts]
    fields = {"number": idiom.number, "labels": dict(idiom.labels), "spans": spans}
    return StoredExample(idiom.text, None, passages_by_key(contexts), details=[(), 0.0, None, fields])


class PreparedIdioms(IdiomSet):
    """A data set that `write_idioms` wrote."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.root = dataset.root
        self.splits = list(dataset.splits)
        self.project = dataset.features.settings["project"]
        self._members = functools.cache(self._read_members)

    def members(self, split: str) -> Sequence[Idiom]:
        return self._members(split)

    def uses(self, split: str, tokenizer: TextTokenizer) -> Uses:
        inputs = self._dataset.split(split).fingerprint, tokenizer.fingerprint
        return CachedArrays("idioms", inputs, lambda: use_arrays(tokenised(self._contexts(split), tokenizer)))

    def texts(self, split: str) -> Iterator[str]:
        return (f"{context.left} {context.span} {context.right}" for _, context in self._contexts(split))

    def _read_members(self, split: str) -> list[Idiom]:
        members = []
        for listing in self._dataset.split(split).listings():
            fields = listing.details[-1]
            labels = fields["labels"]
            members.append(Idiom(listing.name, fields["number"], labels, split if labels else UNLABELLED))
        return members

    def _contexts(self, split: str) -> Iterator[tuple[int, Context]]:
        """Yield each context with its idiom's place. An idiom without passages stands alone, once."""
        for place, listing in enumerate(self._dataset.split(split).listings()):
            if not listing.captions:
                yield place, Context("", "", listing.name, "")
            for (key, text), (start, end) in zip(listing.captions.items(), listing.details[-1]["spans"], strict=True):
                yield place, Context(key, text[:start], text[start:end], text[end:])
