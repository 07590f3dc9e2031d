"""Data sets of questions. Unlike a caption, a question may be about two pictures, and a picture in several splits."""

import collections
import dataclasses
import os
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.data.data_kind import DataKind, RegionKind
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.questions.labels import answer_key
from vlp_jax.data.questions.question import Question, QuestionEntry, questions_of
from vlp_jax.data.regions import Regions
from vlp_jax.data.splits import copy_groups, random_splits
from vlp_jax.data.store import Dataset, Payload
from vlp_jax.errors import UserError
from vlp_jax.iterators import load_ahead
from vlp_jax.prepare.build import PayloadSource, write_part
from vlp_jax.prepare.options import Options, Part, SplitSettings
from vlp_jax.prepare.plan import DatasetPlan, Splits, divide, has_splits, in_reading_order
from vlp_jax.prepare.regions import Copies, ImageInputs, image_inputs

# If more of the held-out questions are about training pictures, that is the source's design and not a stray copy.
_SHARED_BY_DESIGN = 0.1
_ENOUGH_UNLINKED = 0.2  # If this share of the pairs can be held out with their pictures, that is done.


def plan_questions(kind: DataKind, source: RecordSource, options: Options) -> DatasetPlan:
    """Read a source of questions, and plan its data set.

    Until the splits are settled, each question is an entry of its own.
    """
    assert isinstance(kind, RegionKind)
    options.check_regions(kind.region_count)
    annotations = kind.read(source, options.images)
    kind = kind.as_read(source.used)
    # The files are looked for once for each picture. Its entry has some text about it, or it would be left out.
    texts = {name: entry.captions for entry in annotations.entries for name in _pictures(entry)}
    pictures = [ImageEntry(name, None, captions) for name, captions in texts.items()]
    inputs = image_inputs(kind, Annotations(pictures, annotations.images), options)
    names, skipped = inputs.find(pictures)
    usable = _without(annotations.entries, skipped)
    if not usable:
        name, reason = next(iter(skipped.items()))
        raise UserError(f"Each text of {source} lacks a picture, such as {name} ({reason}). Check --images.")
    keys = _Keys(inputs.copies(names))
    splits = _divide(kind, usable, options.split_settings(), keys, source_has_splits=has_splits(annotations.entries))

    def write(plan: DatasetPlan, out: Path, part: Part) -> Dataset | None:
        unreadable = _unreadable_second_pictures(usable, inputs)
        examples = {split: _by_picture(_without(entries, unreadable)) for split, entries in splits.items()}
        examples = in_reading_order(examples, annotations.images)
        payloads = inputs.source(examples.get("train", []))
        with tempfile.TemporaryFile() as spool:
            if inputs.runs_network:
                payloads = _extracting_once(payloads, examples, spool)
            return write_part(kind, examples, {**plan.skipped, **unreadable}, payloads, out, part)

    return DatasetPlan(kind, splits, skipped, write, runs_network=inputs.runs_network)


def _pictures(entry: ImageEntry) -> list[str]:
    """Return the names of the one or two pictures of an entry's only question."""
    (question,) = questions_of(entry)
    return [entry.name] if question.second_image is None else [entry.name, question.second_image]


def _without(entries: Sequence[ImageEntry], pictures: Collection[str]) -> list[ImageEntry]:
    """Return the questions that are about none of these pictures."""
    return [entry for entry in entries if not any(name in pictures for name in _pictures(entry))]


# The splits.


class _Keys:
    """The keys by which questions are known to be about one picture, or to be copies."""

    def __init__(self, copies: Sequence[Copies]) -> None:
        self._copies = copies

    def of_pictures(self, entry: ImageEntry) -> list[Hashable]:
        """Return keys that all questions about one of its pictures share."""
        return [table[name] for table in self._copies for name in _pictures(entry)]

    def of_question(self, entry: ImageEntry) -> list[Hashable]:
        """Return keys that the questions with its words and pictures share, in whichever order the pictures are."""
        (question,) = questions_of(entry)
        words = answer_key(question.text)
        return [(words, frozenset(table[name] for name in _pictures(entry))) for table in self._copies]

    def of_answered_question(self, entry: ImageEntry) -> list[Hashable]:
        """Return the same, but none if the answers are withheld. VQA's test has all questions of its test-dev."""
        (question,) = questions_of(entry)
        return [] if question.scores is None else self.of_question(entry)


def _divide(
    kind: DataKind, entries: Sequence[ImageEntry], settings: SplitSettings, keys: _Keys, *, source_has_splits: bool
) -> Splits:
    """Return the splits. Those that are drawn hold out what the source's own do: whole pictures, or questions."""
    trained_on = {key for entry in entries if entry.split == "train" for key in keys.of_pictures(entry)}
    held_out = [entry for entry in entries if entry.split not in (None, "train")]
    shared = sum(not trained_on.isdisjoint(keys.of_pictures(entry)) for entry in held_out)
    if shared:
        log.info(f"{shared:,} of the source's {len(held_out):,} held-out {kind.noun}s share pictures with train.")
    by_question = shared > _SHARED_BY_DESIGN * len(held_out)

    def drawing(entries: Sequence[ImageEntry], settings: SplitSettings) -> Splits:
        if by_question:
            return _draw(entries, settings, keys.of_question)
        if not _are_linked(entries, settings, keys):
            return _draw(entries, settings, keys.of_pictures)
        splits = _draw(entries, settings, keys.of_question)
        if len(splits) > 1:
            log.warning(
                "The pairs reuse their pictures so much that whole pictures cannot be held out. The held-out pairs "
                "share pictures with train, so their scores say little about new pictures. "
                "To test on new ones, pair those only with each other, and give each row a split."
            )
        return splits

    return divide(
        kind, entries, settings, keys.of_answered_question, source_has_splits=source_has_splits, drawing=drawing
    )


def _are_linked(entries: Sequence[ImageEntry], settings: SplitSettings, keys: _Keys) -> bool:
    """Return whether pairs join so many pictures into one group that the rest cannot fill the held-out splits."""
    if len(_pictures(entries[0])) == 1:
        return False
    largest = max(map(len, copy_groups([keys.of_pictures(entry) for entry in entries])))
    needed = min(settings.val_fraction + settings.test_fraction, _ENOUGH_UNLINKED)
    return len(entries) - largest < needed * len(entries)


def _draw(
    entries: Sequence[ImageEntry], settings: SplitSettings, copy_keys: Callable[[ImageEntry], list[Hashable]]
) -> Splits:
    """Draw train, val and test, and keep the questions that share a key together."""
    names = ["\n".join([*_pictures(entry), *entry.captions.values()]) for entry in entries]
    fractions = {"val": settings.val_fraction, "test": settings.test_fraction}
    drawn = random_splits(names, fractions, settings.seed, [copy_keys(entry) for entry in entries])
    return {split: [entries[position] for position in sorted(positions)] for split, positions in drawn.items()}


# Writing.


def _by_picture(entries: Sequence[ImageEntry]) -> list[ImageEntry]:
    """Return an entry for each picture of a split's questions, with those whose first picture it is."""
    questions: dict[str, list[Question]] = {}
    for entry in entries:
        for name in _pictures(entry):
            questions.setdefault(name, [])
        questions[entry.name] += questions_of(entry)
    return [QuestionEntry.of(name, None, members) for name, members in questions.items()]


def _unreadable_second_pictures(entries: Sequence[ImageEntry], inputs: ImageInputs) -> dict[str, str]:
    """Return why some second pictures cannot be read.

    A first picture that fails later takes its questions with it, but a second one may lie in another shard.
    """
    names = list(dict.fromkeys(name for entry in entries for name in _pictures(entry)[1:]))
    if not names:
        return {}
    reasons = {}
    with console.counting("Checking the second pictures", len(names), "images") as tick:
        for name, result in zip(names, load_ahead(inputs.glance, names), strict=True):
            tick(1)
            if isinstance(result, str):
                reasons[name] = result
    return reasons


def _extracting_once(
    source: PayloadSource, splits: Mapping[str, Sequence[ImageEntry]], spool: IO[bytes]
) -> PayloadSource:
    """Return a source that extracts a picture once, however many splits it is in. Its regions wait in `spool`."""
    uses = collections.Counter(entry.name for entries in splits.values() for entry in entries)
    places: dict[str, tuple[int, int]] = {}  # The start and the length of each picture's regions in the file.
    extract = source.extract
    assert extract is not None

    def extract_once(names: Sequence[str]) -> Iterator[tuple[int, Payload | str]]:
        new = []
        for position, name in enumerate(names):
            if name in places:
                start, length = places[name]
                spool.seek(start)
                yield position, Regions.decode(spool.read(length))
            else:
                new.append(position)
        for number, result in extract([names[position] for position in new]):
            name = names[new[number]]
            if uses[name] > 1 and not isinstance(result, str):
                places[name] = spool.seek(0, os.SEEK_END), spool.write(result.encode())
            yield new[number], result

    return dataclasses.replace(source, extract=extract_once)
