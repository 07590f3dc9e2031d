"""An idiom, its uses as word pieces, and a data set of them."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlp_jax.data.idioms.labels import Project
from vlp_jax.data.index import Index, byte_strings, digest
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.errors import UserError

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
Uses = Index | Mapping[str, np.ndarray]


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
