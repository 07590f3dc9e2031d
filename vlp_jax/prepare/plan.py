"""Divides entries into splits: keeps the source's own, draws those that it lacks, and reports overlap."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from vlp_jax.console import log
from vlp_jax.data.formats.entries import SPLITS, Annotations, ImageEntry
from vlp_jax.data.frames import ClipSpan
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.splits import copy_groups, draw, validation_split
from vlp_jax.data.store import Dataset
from vlp_jax.errors import some
from vlp_jax.prepare.build import FeatureSource, write_part
from vlp_jax.prepare.options import WHOLE, Part, SplitSettings

Splits = dict[str, list[ImageEntry]]
ContentsOf = Callable[[ImageEntry], Collection[Hashable]]  # Entries that share one of these keys are copies.
Draw = Callable[[Sequence[ImageEntry], SplitSettings], Splits]


def has_splits(entries: Sequence[ImageEntry]) -> bool:
    """Tells whether the source holds anything out. One that calls everything "train" does not."""
    return any(entry.split not in (None, "train") for entry in entries)


def keep_splits(entries: Sequence[ImageEntry]) -> Splits:
    """Groups entries by the split that they name."""
    splits: Splits = {name: [] for name in SPLITS}
    for entry in entries:
        splits.setdefault(entry.split or "train", []).append(entry)
    return {name: members for name, members in splits.items() if members}


def draw_splits(entries: Sequence[ImageEntry], settings: SplitSettings, contents: ContentsOf | None = None) -> Splits:
    """Draws train, val and test by the rule of `data.splits.draw`."""
    fractions = {"val": settings.val_fraction, "test": settings.test_fraction}
    keys = [contents(entry) for entry in entries] if contents else None
    drawn = draw([entry.name for entry in entries], fractions, settings.seed, keys)
    return {split: [entries[position] for position in positions] for split, positions in drawn.items()}


def divide(
    entries: Sequence[ImageEntry],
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


def overlaps(splits: Mapping[str, Sequence[ImageEntry]], contents: ContentsOf, noun: str) -> list[str]:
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
    free, bound = list[ImageEntry](), list[ImageEntry]()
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


NOT_FOUND = "file not found"
_TINY_SET = 50
_NO_IMAGES = FeatureSource(
    FeatureInfo("no images", 0, 0), lambda names: (), origin="", pictures=None, activity="Writing"
)

Writer = Callable[["DatasetPlan", Path, Part], Dataset | None]


@dataclasses.dataclass(frozen=True)
class DatasetPlan:
    """All that is known of a data set before any picture goes through a model."""

    kind: str  # captions, posts, clips or idioms
    splits: Mapping[str, Sequence[ImageEntry]]
    skipped: Mapping[str, str]  # why each image, clip or row of the source is left out, by its name or place
    writer: Writer

    def leaving_out(self, rows: Iterable[tuple[str, str]]) -> Self:
        """Returns this plan with the rows that a reader left out, each a place and a reason, among the skipped."""
        return dataclasses.replace(self, skipped={**dict(rows), **self.skipped})

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields each caption, post, clip text or passage that is kept. An idiom without passages is its own text."""
        for split, entries in self.splits.items():
            for entry in entries:
                for number, text in enumerate(list(entry.captions.values()) or [entry.name]):
                    row: dict[str, Any] = {"name": entry.name, "text": text, "split": split}
                    if self.kind == "clips" and (span := ClipSpan.of(entry.name)).start is not None:
                        row |= {"name": span.video, "start": span.start, "end": span.end}
                    if entry.posts and entry.posts[number]["aspects"] is not None:
                        row["aspects"] = _aspects(entry.posts[number])
                    yield row

    def write(self, out: Path, part: Part = WHOLE) -> Dataset | None:
        """Writes the data set, or one part of it. The part that ends last returns the data set, and the others None."""
        return self.writer(self, out, part)


def writer_from(source: Callable[[], FeatureSource]) -> Writer:
    """Returns a writer that takes its regions or frames from `source`, which may load a model."""
    return lambda plan, out, part: write_part(plan.splits, plan.skipped, source(), out, part)


def plan_bare_posts(annotations: Annotations, splitting: SplitSettings) -> DatasetPlan:
    """Plans a data set of the posts' words and labels alone."""
    splits = divide_images([], annotations.entries, splitting, [])
    return DatasetPlan("posts", splits, {}, writer_from(lambda: _NO_IMAGES))


def kind_of(entries: Sequence[ImageEntry]) -> str:
    return "posts" if any(entry.posts for entry in entries) else "captions"


def sift(
    entries: Sequence[ImageEntry], exists: Callable[[str], bool], load: Callable[[str], object]
) -> tuple[list[ImageEntry], dict[str, str]]:
    """Returns the usable entries, and why the others are not. `load` returns the reason if a file is of no use."""
    present: list[ImageEntry] = []
    skipped = {}
    # Opening the files of a tiny set now keeps a damaged one from being all that a split is given.
    tiny = len(entries) <= _TINY_SET
    for entry in (entry for entry in entries if entry.has_image):
        if not entry.captions:
            skipped[entry.name] = "no caption"
        elif not exists(entry.name):
            skipped[entry.name] = NOT_FOUND
        elif (tiny or not present) and isinstance(reason := load(entry.name), str):
            skipped[entry.name] = reason
        else:
            present.append(entry)
    return present, skipped


def divide_images(
    present: Sequence[ImageEntry],
    entries: Sequence[ImageEntry],
    splitting: SplitSettings,
    copies: Sequence[Mapping[str, Hashable]],
) -> Splits:
    """Returns the splits of the `present` ones among the source's `entries`. Other posts stay, without an image.

    Each table of `copies` gives images the same key if their files are equal. Posts with one text are copies too.
    """
    found = {entry.name for entry in present}
    kept = [
        entry if entry.name in found else dataclasses.replace(entry, has_image=False)
        for entry in entries
        if entry.name in found or entry.posts
    ]

    def contents(entry: ImageEntry) -> list[Hashable]:
        keys = [table[entry.name] for table in copies if entry.has_image and entry.name in table]
        return keys + [_wording(post["words"]) for post in entry.posts]

    noun = "post" if kind_of(entries) == "posts" else "image"
    return divide(kept, splitting, contents, given=has_splits(entries), noun=noun)


def _wording(words: Sequence[str]) -> str:
    return unicodedata.normalize("NFKC", " ".join(words)).casefold()


def _aspects(post: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {"term": " ".join(post["words"][start:end]), "from": start, "to": end, "polarity": polarity}
        for start, end, polarity in post["aspects"]
    ]
