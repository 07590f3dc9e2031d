"""The classes of the two projects, in the order of the original's outputs."""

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
from vlp_jax.data.store import IDIOMS, CaptionedImage, Dataset, DatasetWriter, Listing
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError

Project = Literal["calo", "slide"]
EMOTION, SENTIMENT = "fine_emotion", "sentiment"


class Label(NamedTuple):
    code: str  # in CALO
    chinese: str
    english: str


_EMOTIONS = """
PA 快乐 joy       PE 安心 calm      PD 尊敬 respect    PH 赞扬 praise          PG 相信 trust   PB 喜爱 love
PK 祝愿 goodwill  NA 愤怒 anger     NB 悲伤 sorrow     NJ 失望 disappointment  NH 疚 guilt     PF 思 longing
NI 慌 panic       NC 恐惧 fear      NG 羞 shame        NE 烦闷 annoyance       ND 憎恶 hatred  NN 贬责 blame
NK 妒忌 envy      NL 怀疑 doubt     PC 惊奇 surprise
"""
_SENTIMENTS = "0 中性 neutral  1 褒义 positive  2 贬义 negative  3 褒贬兼有 both"


def _labels(table: str) -> tuple[Label, ...]:
    words = table.split()
    return tuple(Label(*words[at : at + 3]) for at in range(0, len(words), 3))


CLASSES: dict[str, dict[str, tuple[Label, ...]]] = {  # by project and head
    "calo": {EMOTION: _labels(_EMOTIONS), SENTIMENT: _labels(_SENTIMENTS)},
    "slide": {SENTIMENT: _labels(_SENTIMENTS)[:3]},
}


BLANK = "#idiom#"
UNLABELLED = "unlabelled"  # in place of a split: such an idiom's passages can still train the latent idiom
MAX_IDIOM_CHARACTERS, MAX_IDIOM_PIECES = 200, 48
_TOKENISED_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Idiom:
    text: str
    number: int  # the original's id, which its stores and checkpoints go by
    labels: Mapping[str, int]  # by head; any may be missing
    split: str | None = None


class Context(NamedTuple):
    """One use of an idiom. A `BLANK` on either side stands for another idiom. With no key, it is the idiom alone."""

    key: str
    left: str
    span: str
    right: str


class Use(NamedTuple):
    key: str
    idiom: int  # its place among the split's members
    left: Sequence[int]
    span: Sequence[int]
    right: Sequence[int]


# "pieces" has all uses end to end. "start", "left", "width", "right", "idiom" and "key" have an entry for each.
Uses = CachedArrays | Mapping[str, np.ndarray]


class IdiomSet(abc.ABC):
    """What `data.path` names. No labelled idiom is in two splits."""

    root: Path
    project: Project
    splits: list[str]

    @abc.abstractmethod
    def members(self, split: str) -> Sequence[Idiom]:
        """The unlabelled idioms are among those of train."""

    @abc.abstractmethod
    def uses(self, split: str, tokenizer: WordPiece) -> Uses: ...

    @abc.abstractmethod
    def texts(self, split: str) -> Iterator[str]:
        """For learning a vocabulary."""


def tokenised(contexts: Iterable[tuple[int, Context]], tokenizer: WordPiece) -> Iterator[Use]:
    """Of contexts with their idioms' places. The three parts are cut into pieces apart, as in the original."""
    encode, unknown, waiting = tokenizer.encoder(), tokenizer.ids["[UNK]"], iter(contexts)
    while batch := list(itertools.islice(waiting, _TOKENISED_AT_ONCE)):
        lefts, spans, rights = (_pieces([one[part] for _, one in batch], encode, unknown) for part in (1, 2, 3))
        for (idiom, context), left, span, right in zip(batch, lefts, spans, rights, strict=True):
            yield Use(context.key, idiom, left, checked_span(context.span, span or [unknown]), right)


def checked_span(text: str, pieces: Sequence[int]) -> Sequence[int]:
    if len(pieces) > MAX_IDIOM_PIECES:
        raise UserError(
            f"The idiom {text[:60]!r} has {len(pieces)} word pieces, and the limit is {MAX_IDIOM_PIECES}. "
            "Shorten it, or leave it out."
        )
    return pieces


def use_arrays(uses: Iterable[Use]) -> dict[str, np.ndarray]:
    pieces, sizes, keys = [np.zeros(0, np.int32)], [], []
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
    parts = [text.split(BLANK) for text in texts]
    encoded = iter(encode([part for own in parts for part in own]))
    return [[piece for _ in own for piece in (unknown, *next(encoded))][1:] for own in parts]


_SHARD = 4096  # idioms

Used = tuple[Idiom, Sequence[Context]]


def write_idioms(project: str, splits: Mapping[str, Sequence[Used]], out: Path) -> Dataset:
    writer = DatasetWriter(out, FeatureInfo(IDIOMS, 0, 0, {"project": project}), IDIOMS)
    writer.start_afresh()  # Writing takes moments, so nothing is kept of an interrupted attempt.
    shards = {split: range(0, len(members), _SHARD) for split, members in splits.items()}
    for split, starts in shards.items():
        for number, start in enumerate(starts):
            writer.write_shard(split, number, [_stored(*one) for one in splits[split][start : start + _SHARD]])
    writer.finish({split: len(starts) for split, starts in shards.items()})
    return Dataset(out)


def _stored(idiom: Idiom, contexts: Sequence[Context]) -> CaptionedImage:
    spans = [(len(one.left), len(one.left) + len(one.span)) for one in contexts]
    captions = {one.key: one.left + one.span + one.right for one in contexts}
    fields = {"number": idiom.number, "labels": dict(idiom.labels), "spans": spans}
    return CaptionedImage(idiom.text, None, captions, idiom=fields)


class PreparedIdioms(IdiomSet):
    def __init__(self, dataset: Dataset) -> None:
        if dataset.features.kind != IDIOMS:
            raise UserError(f"{dataset.root} is not a data set of idioms. Make one with `vlp-jax prepare LEXICON`.")
        self._dataset, self.root, self.splits = dataset, dataset.root, list(dataset.splits)
        self.project = dataset.features.settings["project"]
        self._members = functools.cache(self._read_members)

    def members(self, split: str) -> Sequence[Idiom]:
        return self._members(split)

    def uses(self, split: str, tokenizer: WordPiece) -> Uses:
        inputs = self._dataset.split(split).fingerprint, tokenizer.fingerprint
        return CachedArrays("idioms", inputs, lambda: use_arrays(tokenised(self._contexts(split), tokenizer)))

    def texts(self, split: str) -> Iterator[str]:
        return (" ".join(context[1:]) for _, context in self._contexts(split))

    def _listings(self, split: str) -> Iterator[Listing]:
        return self._dataset.split(split).listings()

    def _read_members(self, split: str) -> list[Idiom]:
        return [
            Idiom(one.name, one.idiom["number"], one.idiom["labels"], split if one.idiom["labels"] else UNLABELLED)
            for one in self._listings(split)
        ]

    def _contexts(self, split: str) -> Iterator[tuple[int, Context]]:
        """An idiom without passages stands alone, once."""
        for place, listing in enumerate(self._listings(split)):
            if not listing.captions:
                yield place, Context("", "", listing.name, "")
            for (key, text), (start, end) in zip(listing.captions.items(), listing.idiom["spans"], strict=True):
                yield place, Context(key, text[:start], text[start:end], text[end:])
