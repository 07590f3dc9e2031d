"""Extracts the payloads and pictures of planned entries and writes them, a shard at a time.

An interrupted run goes on where it stopped, and several machines may each write a part.
"""

import collections
import dataclasses
import functools
import glob
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from vlp_jax import console, files, outputs
from vlp_jax.console import log
from vlp_jax.data.data_kind import DataKind
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.formats.entries import ImageEntry
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import Dataset, DatasetWriter, Payload, StoredExample, require_no_other_job
from vlp_jax.errors import UserError, some
from vlp_jax.iterators import load_ahead
from vlp_jax.prepare.input_files import changed_since, file_digest, file_stamp, joint_digest
from vlp_jax.prepare.options import WHOLE, Part
from vlp_jax.prepare.stored_pictures import stored_picture

SKIPPED = "skipped.csv"
_MIN_SHARD_IMAGES = 128  # An interruption costs one round of shards at most...
_MAX_SHARDS = 100  # ...but training should be able to keep all of a split's shards open.
_MAX_SHARD_IMAGES = 4096  # A shard's payloads wait in memory until it is written.
_BATCHES_PER_ROUND = 8  # for each device. The devices are idle between rounds.

Entries = Mapping[str, Sequence[ImageEntry]]  # By split.
Shards = dict[tuple[str, int], Sequence[ImageEntry]]  # By split and number.


@dataclasses.dataclass(frozen=True)
class PayloadSource:
    """Where the regions or frames of a data set come from."""

    features: FeatureInfo
    # For each of the names, in any order: its position, and its payload or the reason why there is none.
    # It is None for a data set of pictures alone.
    extract: Callable[[Sequence[str]], Iterable[tuple[int, Payload | str]]] | None
    origin: str  # Whatever else decides the payloads, so that unfinished work on other inputs is noticed.
    pictures: str | None  # Where the pictures or videos can be seen.
    activity: str  # The label of the progress bar.
    noun: str = "image"
    shard_limit: int = _MAX_SHARD_IMAGES
    file: Callable[[str], File] | None = None  # What a name is read from, so that a change is noticed.
    picture_file: Callable[[str], File] | None = None  # A name's picture, if the data set is to keep a copy.
    at_once: int = 1  # So many names give every device a batch.


def write_part(
    kind: DataKind, splits: Entries, skipped: Mapping[str, str], source: PayloadSource, out: Path, part: Part
) -> Dataset | None:
    """Write one part's shards. The part that ends last finishes the data set and returns it, and the others None."""
    shards = _cut_into_shards(splits, source.shard_limit)
    job = _job_digest(source, shards)
    if part.number >= max(1, len(shards)):  # The others may have finished already.
        require_no_other_job(out, job)
        log.info(f"There are only {len(shards)} shards, so this part has nothing to write.")
        return None
    stem = outputs.work_stem(out)  # Before the check: `out` may appear at any moment.
    outputs.require_vacant(out)
    refusal = f"Another run is writing {out}. Wait for it to end, or choose another --out."
    inputs = _ShardInputs(source)
    with files.locked(_lock(stem, f"{part.number}-of-{part.count}"), refusal):
        with files.locked(_lock(stem, "turn")):
            version = kind.version_for(source.features)
            writer = DatasetWriter(out, source.features, job, version, keep_pictures=bool(source.picture_file))
        share = dict(list(shards.items())[part.number :: part.count])
        _write_shards(kind, share, source, inputs, writer)
        with files.locked(_lock(stem, "turn")):
            if writer.folder.exists():
                waiting = [place for place, key in enumerate(shards) if not writer.is_complete(*key)]
                if waiting:
                    log.info(f"This part is done. {out} appears once these are too: {_part_names(waiting, part)}.")
                    return None
                _require_unchanged(shards, inputs, writer, part)
                _finish(writer, shards, skipped, source, out)
    # Safe once the data set exists: whoever takes a lock after that is refused the folder.
    for lock in stem.parent.glob(f".{glob.escape(stem.name)}@*.lock"):
        lock.unlink(missing_ok=True)
    return Dataset(out)


def write_skipped(folder: Path, skipped: Mapping[str, str], noun: str) -> None:
    """List what was left out, with the reasons, in a data set's folder."""
    if skipped:
        files.write_text(folder / SKIPPED, files.csv_text([(noun, "reason"), *sorted(skipped.items())]))
    else:
        (folder / SKIPPED).unlink(missing_ok=True)  # The files that an earlier attempt listed have been repaired.


def report_skipped(out: Path, skipped: Mapping[str, str]) -> None:
    """Warn of what was left out, if anything was."""
    if skipped:
        examples = some([f"{name} ({reason})" for name, reason in skipped.items()], most=3)
        log.warning(f"Left out: {len(skipped)}, all listed in {out / SKIPPED}: {examples}.")


class _ShardInputs:
    """The files behind the shards, which tell whether a shard is still up to date.

    Their stamps usually settle that. If those differ, as after a copy or on another machine, their contents do.
    """

    def __init__(self, source: PayloadSource) -> None:
        # The pictures are further files only if the regions come from others.
        self._finders = [find for find in dict.fromkeys([source.file, source.picture_file]) if find]
        self._digests: dict[tuple[Path, object], str | None] = {}  # One video may be behind many shards.

    def record(self, entries: Sequence[ImageEntry]) -> dict[str, str]:
        """Return what a shard of these entries stores about their files."""
        return {"stamps": self._stamps(entries), "contents": self._contents(entries)}

    def changed(self, entries: Sequence[ImageEntry], record: Mapping[str, str] | None, written: float) -> bool:
        """Return whether the files have changed since a shard with this record was written."""
        if record is None:  # Such a shard has only its date to go by.
            return any(changed_since(file, written) for file in self._files(entries))
        return record["stamps"] != self._stamps(entries) and record["contents"] != self._contents(entries)

    def _files(self, entries: Sequence[ImageEntry]) -> Iterator[File]:
        for find in self._finders:
            yield from (find(entry.name) for entry in entries if entry.has_image)

    def _stamps(self, entries: Sequence[ImageEntry]) -> str:
        return joint_digest(map(file_stamp, self._files(entries)))

    def _contents(self, entries: Sequence[ImageEntry]) -> str:
        return joint_digest(map(self._digest, self._files(entries)))

    def _digest(self, file: File) -> str | None:
        if not isinstance(file, Path):
            return file_digest(file)
        key = file, file_stamp(file)
        if key not in self._digests:
            self._digests[key] = file_digest(file)
        return self._digests[key]


def _cut_into_shards(splits: Entries, limit: int) -> Shards:
    shards: Shards = {}
    for split, entries in splits.items():
        size = min(max(_MIN_SHARD_IMAGES, math.ceil(len(entries) / _MAX_SHARDS)), limit)
        shards |= {(split, start // size): entries[start : start + size] for start in range(0, len(entries), size)}
    return shards


def _job_digest(source: PayloadSource, shards: Shards) -> str:
    """Return a digest of all that decides the shards' contents, short of the images' bytes."""
    features = dataclasses.asdict(source.features)
    for measured in ("means", "word_means", "word_deviations"):  # They follow from those bytes.
        features["settings"].pop(measured, None)
    digest = hashlib.sha256(json.dumps([source.origin, features]).encode())
    for key, entries in shards.items():
        digest.update(json.dumps([key, [vars(entry) for entry in entries]]).encode())
    return digest.hexdigest()


def _lock(stem: Path, purpose: str) -> Path:
    stem.parent.mkdir(parents=True, exist_ok=True)
    return stem.with_name(f".{stem.name}@{purpose}.lock")


def _write_shards(
    kind: DataKind, shards: Shards, source: PayloadSource, inputs: _ShardInputs, writer: DatasetWriter
) -> None:
    """Write those of the shards that are missing or out of date, and add the pictures that others lack."""
    written = [key for key in shards if writer.has_shard(*key)]
    stale = [key for key in written if inputs.changed(shards[key], *writer.shard_inputs(*key))]
    if stale:
        log.info(f"Input files have changed, so {len(stale)} of the {len(written)} finished shards are made again.")
    for key in stale:
        writer.discard_shard(*key)
    todo = {key: entries for key, entries in shards.items() if not writer.has_shard(*key)}
    total = _image_count(shards)
    done = total - _image_count(todo)
    if done:
        log.info("Resuming: %d of %d %ss are done.", done, total, source.noun)
    _add_pictures([key for key in shards if key not in todo and not writer.is_complete(*key)], source, writer)
    with console.counting(source.activity, total, f"{source.noun}s", done) as tick:
        for together in _rounds(todo, source.at_once):
            # First, so that a change during the work shows afterwards.
            records = {key: inputs.record(entries) for key, entries in together.items()}
            payloads = _extract(together, source, tick)
            for key, entries in together.items():
                writer.write_shard(*key, *_shard_examples(kind, entries, payloads, source, tick), records[key])
            payloads.clear()  # Two rounds need not be in memory at once.


def _rounds(shards: Shards, at_once: int) -> Iterator[Shards]:
    """Yield the shards of a split that are extracted together, since one alone may be too small for all devices."""
    for _, keys in itertools.groupby(shards, lambda key: key[0]):
        together: Shards = {}
        for key in keys:
            together[key] = shards[key]
            if at_once == 1 or _image_count(together) >= _BATCHES_PER_ROUND * at_once:
                yield together
                together = {}
        if together:
            yield together


def _add_pictures(keys: Sequence[tuple[str, int]], source: PayloadSource, writer: DatasetWriter) -> None:
    """Complete the shards that a release without stored pictures began. Their regions may have taken hours."""
    if keys:
        log.info(f"Adding their pictures to {len(keys)} finished shards.")
    for key in keys:
        writer.add_pictures(*key, functools.partial(_pictures_of, source))


def _image_count(shards: Shards) -> int:
    return sum(entry.has_image for entries in shards.values() for entry in entries)


def _extract(shards: Shards, source: PayloadSource, tick: Callable[[int], None]) -> dict[str, Payload | str]:
    """Return the payload for each name in the shards that has an image, or the reason why there is none."""
    payloads = {}
    if source.extract:
        names = [entry.name for entries in shards.values() for entry in entries if entry.has_image]
        for position, payload in source.extract(names):
            payloads[names[position]] = payload
            tick(1)
    return payloads


def _shard_examples(
    kind: DataKind,
    entries: Sequence[ImageEntry],
    payloads: Mapping[str, Payload | str],
    source: PayloadSource,
    tick: Callable[[int], None],
) -> tuple[Iterable[StoredExample], dict[str, str]]:
    """Return the examples of a shard, and the reason for each entry whose payload could not be had.

    Pictures are read only as their examples are taken, so that they never wait in memory.
    """
    skipped: dict[str, str] = {}
    if source.extract is None:
        return _picture_examples(kind, entries, source, tick, skipped), skipped
    examples = []
    for entry in entries:
        payload = payloads.get(entry.name) if entry.has_image else None
        if isinstance(payload, str):
            skipped[entry.name] = payload
            payload = None
        if payload is not None or not kind.needs_payload:
            examples.append(kind.example(entry, payload))
    if source.picture_file is None:
        return examples, skipped
    pairs = zip(examples, _pictures_of(source, [example.name for example in examples]), strict=True)
    return (dataclasses.replace(example, picture=picture) for example, picture in pairs), skipped


def _picture_examples(
    kind: DataKind,
    entries: Sequence[ImageEntry],
    source: PayloadSource,
    tick: Callable[[int], None],
    skipped: dict[str, str],
) -> Iterator[StoredExample]:
    """Yield the examples of a shard of pictures alone, and note in `skipped` why the others cannot be read."""
    for entry, picture in zip(entries, _read_pictures(source, [entry.name for entry in entries]), strict=True):
        tick(1)
        if isinstance(picture, str):
            skipped[entry.name] = picture
        else:
            yield dataclasses.replace(kind.example(entry, None), picture=picture)


def _pictures_of(source: PayloadSource, names: Sequence[str]) -> Iterator[bytes]:
    """Yield the pictures of examples that have their regions, and so stay even if their picture cannot be read."""
    return (b"" if isinstance(picture, str) else picture for picture in _read_pictures(source, names))


def _read_pictures(source: PayloadSource, names: Sequence[str]) -> Iterator[bytes | str]:
    """Yield the copy to keep of each name's picture, or the reason why there is none."""
    file = source.picture_file
    assert file is not None
    return load_ahead(lambda name: stored_picture(file(name)), names)


def _require_unchanged(shards: Shards, inputs: _ShardInputs, writer: DatasetWriter, part: Part) -> None:
    """Refuse to finish a data set of which some shards, perhaps another machine's, were made from older files."""
    stale = {
        place: entries
        for place, (key, entries) in enumerate(shards.items())
        if inputs.changed(entries, *writer.shard_inputs(*key))
    }
    if stale:
        first = next(iter(stale.values()))
        again = "the same command" if part == WHOLE else f"--part {_part_names(stale, part)}"
        raise UserError(
            f"Input files have changed since they were read, in {len(stale)} of the {len(shards)} shards; the first "
            f"holds {some([entry.name for entry in first], 2)}. Run {again} again, which redoes only those shards."
        )


def _part_names(places: Iterable[int], part: Part) -> str:
    """Name the parts that write the shards at these places."""
    return some([f"{number}/{part.count}" for number in sorted({place % part.count for place in places})])


def _finish(
    writer: DatasetWriter, shards: Shards, skipped: Mapping[str, str], source: PayloadSource, out: Path
) -> None:
    shard_counts = collections.Counter(split for split, _ in shards)
    skipped = {**skipped, **writer.skipped(shard_counts)}
    write_skipped(writer.folder, skipped, source.noun)
    writer.finish(shard_counts, source.pictures)
    report_skipped(out, skipped)
