"""Idioms in our data set format, where an idiom's passages are its captions."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vlp_jax.data.idioms.idiom import UNLABELLED, Context, Idiom, IdiomSet, Uses, tokenised, use_arrays
from vlp_jax.data.index import Index
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import IDIOMS, CaptionedImage, Dataset, DatasetWriter, Listing
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.errors import UserError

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
        return Index("idioms", inputs, lambda: use_arrays(tokenised(self._contexts(split), tokenizer)))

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
