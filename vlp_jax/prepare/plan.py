"""The plan of a data set, and its splits: the source's own are kept, missing ones drawn, and overlaps reported."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from vlp_jax.console import log
from vlp_jax.data.data_kind import DataKind
from vlp_jax.data.formats.entries import SPLITS, ImageEntry, ImageFiles
from vlp_jax.data.formats.shard_set import ShardSet
from vlp_jax.data.splits import copy_groups, random_splits, validation_split
from vlp_jax.data.store import Dataset
from vlp_jax.errors import some
from vlp_jax.prepare.build import PayloadSource, write_part
from vlp_jax.prepare.options import WHOLE, Part, SplitSettings

NOT_FOUND = "file not found"

Splits = dict[str, list[ImageEntry]]
CopyKeys = Callable[[ImageEntry], Collection[Hashable]]  # Entries that share one of these keys are copies.
Draw = Callable[[Sequence[ImageEntry], SplitSettings], Splits]
Writer = Callable[["DatasetPlan", Path, Part], Dataset | None]


@dataclasses.dataclass(frozen=True)
class DatasetPlan:
    """All that is known of a data set before any picture goes through a model."""

    kind: DataKind
    splits: Mapping[str, Sequence[ImageEntry]]
    skipped: Mapping[str, str]  # Why each image, clip or row of the source is left out, by its name or place.
    writer: Writer
    runs_network: bool = False  # Whether writing it does.

    def leaving_out(self, rows: Iterable[tuple[str, str]]) -> Self:
        """Return this plan with the rows that a reader left out, each a place and a reason, among the skipped."""
        return dataclasses.replace(self, skipped={**dict(rows), **self.skipped})

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each text that is kept. An entry without any, such as a bare idiom, is its own text."""
        for split, entries in self.splits.items():
            for entry in entries:
                for number, text in enumerate(list(entry.captions.values()) or [entry.name]):
                    yield {"name": entry.name, "text": text, "split": split} | self.kind.row_fields(entry, number)

    def write(self, out: Path, part: Part = WHOLE) -> Dataset | None:
        """Write the data set, or one part of it. The part that ends last returns the data set, and the others None."""
        return self.writer(self, out, part)


def writer_from(source: Callable[[], PayloadSource]) -> Writer:
    """Return a writer that takes its regions or frames from `source`, which may load a model."""
    return lambda plan, out, part: write_part(plan.kind, plan.splits, plan.skipped, source(), out, part)


def divide(
    kind: DataKind,
    entries: Sequence[ImageEntry],
    settings: SplitSettings,
    copy_keys: CopyKeys,
    *,
    source_has_splits: bool,
    drawing: Draw | None = None,
) -> Splits:
    """Return the splits of a data set.

    `drawing` replaces `draw_entries`, where something other than whole entries is held out.
    """
    drawing = drawing or functools.partial(draw_entries, copy_keys=copy_keys)
    if not source_has_splits:
        log.info(f"The source holds nothing out, so the splits are drawn, with seed {settings.seed}.")
        splits = drawing(entries, settings)
        if len(splits) == 1 and len(entries) > 1 and (settings.val_fraction or settings.test_fraction):
            log.warning(f"Nothing can be held out of these {len(entries):,} {kind.noun}s: a copy would stay in train.")
        return splits
    splits = keep_splits(entries)
    _warn_of_overlaps(kind, splits, copy_keys)
    if "train" in splits and settings.val_fraction and validation_split(splits) is None:
        return _with_validation(splits, settings, copy_keys, drawing)
    return splits


def in_reading_order(splits: Splits, images: ImageFiles) -> Splits:
    """Return the splits in the order of the shards that hold their pictures, if any do. A draw shuffles them."""
    if not isinstance(images, ShardSet):
        return splits
    return {split: sorted(members, key=lambda entry: images.position(entry.name)) for split, members in splits.items()}


def has_splits(entries: Sequence[ImageEntry]) -> bool:
    """Return whether the source holds anything out. One that calls everything "train" does not."""
    return any(entry.split not in (None, "train") for entry in entries)


def keep_splits(entries: Sequence[ImageEntry]) -> Splits:
    """Group entries by the split that they name."""
    splits: Splits = {name: [] for name in SPLITS}
    for entry in entries:
        splits.setdefault(entry.split or "train", []).append(entry)
    return {name: members for name, members in splits.items() if members}


def draw_entries(entries: Sequence[ImageEntry], settings: SplitSettings, copy_keys: CopyKeys | None = None) -> Splits:
    """Draw train, val and test by the rule of `data/splits.py`."""
    fractions = {"val": settings.val_fraction, "test": settings.test_fraction}
    keys = [copy_keys(entry) for entry in entries] if copy_keys else None
    drawn = random_splits([entry.name for entry in entries], fractions, settings.seed, keys)
    return {split: [entries[position] for position in positions] for split, positions in drawn.items()}


def _warn_of_overlaps(kind: DataKind, splits: Splits, copy_keys: CopyKeys) -> None:
    """Warn, with counts and examples, of each two splits that share contents."""
    first_holders = {
        split: {key: entry.name for entry in reversed(members) for key in copy_keys(entry)}
        for split, members in splits.items()
    }
    for earlier, later in itertools.combinations(splits, 2):
        holders = first_holders[earlier]
        shared, examples = [], []
        for entry in splits[later]:
            copies = [holders[key] for key in copy_keys(entry) if key in holders]
            if copies:
                shared.append(entry)
                examples.append(entry.name if copies[0] == entry.name else f"{entry.name} (as {copies[0]})")
        if shared:
            log.warning(
                f"The source's splits overlap: {kind.count(shared):,} of the {kind.count(splits[later]):,} "
                f"{kind.noun}s in {later} share {kind.shared_by_copies} with {earlier}, "
                f"so scores there will be too high: {some(examples, 3)}."
            )


def _with_validation(splits: Splits, settings: SplitSettings, copy_keys: CopyKeys, drawing: Draw) -> Splits:
    """Move a share of train to a new split "val". The other splits stay as they are, and no copy of them moves."""
    others = {split: members for split, members in splits.items() if split != "train"}
    held_out = {key for members in others.values() for entry in members for key in copy_keys(entry)}
    movable: list[ImageEntry] = []
    staying: list[ImageEntry] = []
    for group in copy_groups([copy_keys(entry) for entry in splits["train"]]):
        members = [splits["train"][position] for position in group]
        if any(key in held_out for entry in members for key in copy_keys(entry)):
            staying += members
        else:
            movable += members
    if not movable:  # Every choice overlaps, as has been reported.
        movable, staying = staying, movable
    drawn = drawing(movable, dataclasses.replace(settings, test_fraction=0))
    if "val" not in drawn:
        return splits
    log.info(f"The source has no validation split, so one is drawn from train, with seed {settings.seed}.")
    return {"train": drawn["train"] + staying, "val": drawn["val"]} | others
