"""Divides entries into splits: keeps the source's own, draws those that it lacks, and reports overlap."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from vlp_jax.console import log
from vlp_jax.data.annotations.entries import SPLITS, Entry
from vlp_jax.data.splits import copy_groups, draw, validation_split
from vlp_jax.errors import some
from vlp_jax.prepare.settings import SplitSettings

Splits = dict[str, list[Entry]]
ContentsOf = Callable[[Entry], Collection[Hashable]]  # Entries that share one of these keys are copies.
Draw = Callable[[Sequence[Entry], SplitSettings], Splits]


def has_splits(entries: Sequence[Entry]) -> bool:
    """Tells whether the source holds anything out. One that calls everything "train" does not."""
    return any(entry.split not in (None, "train") for entry in entries)


def keep_splits(entries: Sequence[Entry]) -> Splits:
    """Groups entries by the split that they name."""
    splits: Splits = {name: [] for name in SPLITS}
    for entry in entries:
        splits.setdefault(entry.split or "train", []).append(entry)
    return {name: members for name, members in splits.items() if members}


def draw_splits(entries: Sequence[Entry], settings: SplitSettings, contents: ContentsOf | None = None) -> Splits:
    """Draws train, val and test by the rule of `data.splits.draw`."""
    fractions = {"val": settings.val_fraction, "test": settings.test_fraction}
    keys = [contents(entry) for entry in entries] if contents else None
    drawn = draw([entry.name for entry in entries], fractions, settings.seed, keys)
    return {split: [entries[position] for position in positions] for split, positions in drawn.items()}


def divide(
    entries: Sequence[Entry],
    settings: SplitSettings,
    contents: ContentsOf,
    *,
    given: bool,
    noun: str,
    drawing: Draw | None = None,
) -> Splits:
    """Returns the splits of a data set. `given` says that the source has its own, and `noun` names an entry.

    `drawing` replaces `draw_splits`, where something other than whole entries is held out.
    """
    drawing = drawing or (lambda members, shares: draw_splits(members, shares, contents))
    if not given:
        log.info(f"The source holds nothing out, so the splits are drawn, with seed {settings.seed}.")
        splits = drawing(entries, settings)
        if len(splits) == 1 and len(entries) > 1 and (settings.val_fraction or settings.test_fraction):
            log.warning(f"Nothing can be held out of these {len(entries):,} {noun}s: a copy would stay in train.")
        return splits
    splits = keep_splits(entries)
    for line in overlaps(splits, contents, noun):
        log.warning(line)
    if "train" in splits and settings.val_fraction and validation_split(splits) is None:
        return _with_validation(splits, settings, contents, drawing)
    return splits


def overlaps(splits: Mapping[str, Sequence[Entry]], contents: ContentsOf, noun: str) -> list[str]:
    """Returns a sentence, with counts and examples, for each two splits that share contents."""
    holders = {
        split: {key: entry.name for entry in reversed(members) for key in contents(entry)}
        for split, members in splits.items()
    }
    lines = []
    for earlier, later in itertools.combinations(splits, 2):
        examples, shared = [], 0
        for entry in splits[later]:
            if copies := [holders[earlier][key] for key in contents(entry) if key in holders[earlier]]:
                examples.append(entry.name if copies[0] == entry.name else f"{entry.name} (as {copies[0]})")
                shared += len(entry.posts) or 1
        if examples:
            total = sum(len(entry.posts) or 1 for entry in splits[later])
            lines.append(
                f"The source's splits overlap: {shared:,} of the {total:,} {noun}s in {later} "
                f"share their contents with {earlier}, so scores there will be too high: {some(examples, 3)}."
            )
    return lines


def _with_validation(splits: Splits, settings: SplitSettings, contents: ContentsOf, drawing: Draw) -> Splits:
    """Moves a share of train to a new split "val". The other splits stay as they are, and no copy of them moves."""
    others = {split: members for split, members in splits.items() if split != "train"}
    held_out = {key for members in others.values() for entry in members for key in contents(entry)}
    groups = copy_groups([contents(entry) for entry in splits["train"]])
    free, bound = list[Entry](), list[Entry]()
    for group in groups:
        members = [splits["train"][position] for position in group]
        shared = any(key in held_out for entry in members for key in contents(entry))
        (bound if shared else free).extend(members)
    if not free:  # Every choice overlaps, as has been reported.
        free, bound = bound, []
    drawn = drawing(free, dataclasses.replace(settings, test_fraction=0))
    if "val" not in drawn:
        return splits
    log.info(f"The source has no validation split, so one is drawn from train, with seed {settings.seed}.")
    return {"train": drawn["train"] + bound, "val": drawn["val"]} | others
