"""The plan of a data set: what goes into which split, and what is left out. Making one needs no model."""

import dataclasses
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from vlp_jax.data.annotations.entries import Annotations, Entry
from vlp_jax.data.frames import Span
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import Dataset
from vlp_jax.prepare.build import Source, write_part
from vlp_jax.prepare.settings import WHOLE, Part, SplitSettings
from vlp_jax.prepare.splits import Splits, divide, has_splits

NOT_FOUND = "file not found"
_TINY_SET = 50
_NO_IMAGES = Source(FeatureInfo("no images", 0, 0), lambda names: (), origin="", pictures=None, activity="Writing")

Writer = Callable[["Plan", Path, Part], Dataset | None]


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is known of a data set before any picture goes through a model."""

    kind: str  # captions, posts, clips or idioms
    splits: Mapping[str, Sequence[Entry]]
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
                    if self.kind == "clips" and (span := Span.of(entry.name)).start is not None:
                        row |= {"name": span.video, "start": span.start, "end": span.end}
                    if entry.posts and entry.posts[number]["aspects"] is not None:
                        row["aspects"] = _aspects(entry.posts[number])
                    yield row

    def write(self, out: Path, part: Part = WHOLE) -> Dataset | None:
        """Writes the data set, or one part of it. The part that ends last returns the data set, and the others None."""
        return self.writer(self, out, part)


def writer_from(source: Callable[[], Source]) -> Writer:
    """Returns a writer that takes its regions or frames from `source`, which may load a model."""
    return lambda plan, out, part: write_part(plan.splits, plan.skipped, source(), out, part)


def plan_bare_posts(annotations: Annotations, splitting: SplitSettings) -> Plan:
    """Plans a data set of the posts' words and labels alone."""
    splits = divide_images([], annotations.entries, splitting, [])
    return Plan("posts", splits, {}, writer_from(lambda: _NO_IMAGES))


def kind_of(entries: Sequence[Entry]) -> str:
    return "posts" if any(entry.posts for entry in entries) else "captions"


def sift(
    entries: Sequence[Entry], exists: Callable[[str], bool], load: Callable[[str], object]
) -> tuple[list[Entry], dict[str, str]]:
    """Returns the usable entries, and why the others are not. `load` returns the reason if a file is of no use."""
    present: list[Entry] = []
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
    present: Sequence[Entry],
    entries: Sequence[Entry],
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

    def contents(entry: Entry) -> list[Hashable]:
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
