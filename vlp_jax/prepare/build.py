"""From named images to a finished data set, a shard at a time, wherever their regions come from."""

import collections
import dataclasses
import glob
import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from vlp_jax import console, drafts, files
from vlp_jax.console import log
from vlp_jax.data.formats.entries import ImageEntry
from vlp_jax.data.frames import Frames
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import MANIFEST, CaptionedImage, Dataset, DatasetWriter, reopen, require_free_or_own
from vlp_jax.errors import UserError, some
from vlp_jax.prepare.input_files import File, changed_since, file_digest, file_stamp, summary
from vlp_jax.prepare.options import WHOLE, Part

SKIPPED = "skipped.csv"
_MIN_SHARD_IMAGES = 128  # An interruption costs one shard at most...
_MAX_SHARDS = 100  # ...but training should be able to keep all of a split's shards open.
_MAX_SHARD_IMAGES = 4096  # A shard's regions wait in memory until it is written.
_THREADS, _IMAGES_AHEAD = 4, 32

T = TypeVar("T")
Shards = dict[tuple[str, int], Sequence[ImageEntry]]


@dataclasses.dataclass(frozen=True)
class FeatureSource:
    """Where regions come from."""

    features: FeatureInfo
    # For each of the names, in any order: its position, and its regions or the reason why there are none.
    regions: Callable[[Sequence[str]], Iterable[tuple[int, Regions | Frames | str]]]
    origin: str  # whatever else decides the regions, so that unfinished work on other inputs is noticed
    pictures: str | None
    activity: str  # the progress bar's label
    noun: str = "image"
    shard_limit: int = _MAX_SHARD_IMAGES
    file: Callable[[str], File] | None = None  # what an image is read from, so that a change is noticed


def refuse_early(out: Path, part: Part) -> None:
    """Before the inputs are read. A later part cannot yet know whether it has anything to write."""
    if part.number == 0:
        files.require_vacant(out)


def write_dataset(
    splits: Mapping[str, Sequence[ImageEntry]], skipped: Mapping[str, str], source: FeatureSource, out: Path
) -> Dataset:
    """Writes a data set that is a step of some larger work. If that was begun before, only what changed is redone."""
    if (out / MANIFEST).exists():
        reopen(out, _job(source, _cut(splits, source.shard_limit)))
    write_part(splits, skipped, source, out, WHOLE)
    return Dataset(out)


def write_part(
    splits: Mapping[str, Sequence[ImageEntry]], skipped: Mapping[str, str], source: FeatureSource, out: Path, part: Part
) -> Dataset | None:
    """The part that ends last finishes the data set. Those before it get None."""
    shards = _cut(splits, source.shard_limit)
    job = _job(source, shards)
    if part.number >= max(1, len(shards)):  # The others may have finished already.
        require_free_or_own(out, job)
        log.info(f"There are only {len(shards)} shards, so this part has nothing to write.")
        return None
    stem = drafts.work_stem(out)  # Before the check: `out` may appear at any moment.
    files.require_vacant(out)
    refusal = f"Another run is writing {out}. Wait for it to end, or choose another --out."
    inputs = _Inputs(source)
    with files.locked(_lock(stem, f"{part.number}-of-{part.count}"), refusal):
        with files.locked(_lock(stem, "turn")):
            writer = DatasetWriter(out, source.features, job)
        _write_shards(dict(list(shards.items())[part.number :: part.count]), source, inputs, writer)
        with files.locked(_lock(stem, "turn")):
            if writer.folder.exists():
                if waiting := [place for place, key in enumerate(shards) if not writer.has_shard(*key)]:
                    log.info(f"This part is done. {out} appears once these are too: {_parts(waiting, part)}.")
                    return None
                _require_unchanged(shards, inputs, writer, part)
                _finish(writer, shards, skipped, source, out)
    # Safe once the data set exists: whoever takes a lock after that is refused the folder.
    for lock in stem.parent.glob(f".{glob.escape(stem.name)}@*.lock"):
        lock.unlink(missing_ok=True)
    return Dataset(out)


class _Inputs:
    """Tells whether the files behind a shard are still those that it was made from.

    Their stamps usually settle that. If those differ, as after a copy or on another machine, their contents do.
    """

    def __init__(self, source: FeatureSource) -> None:
        self._file = source.file
        self._digests: dict[tuple[Path, object], str | None] = {}  # One video may be behind many shards.

    def record(self, entries: Sequence[ImageEntry]) -> dict[str, str]:
        return {"stamps": self._stamps(entries), "contents": self._contents(entries)}

    def changed(self, entries: Sequence[ImageEntry], record: Mapping[str, str] | None, written: float) -> bool:
        if record is None:  # Such a shard has only its date to go by.
            return any(changed_since(file, written) for file in self._files(entries))
        return record["stamps"] != self._stamps(entries) and record["contents"] != self._contents(entries)

    def _files(self, entries: Sequence[ImageEntry]) -> Iterator[File]:
        return (self._file(entry.name) for entry in entries if entry.has_image) if self._file else iter(())

    def _stamps(self, entries: Sequence[ImageEntry]) -> str:
        return summary(map(file_stamp, self._files(entries)))

    def _contents(self, entries: Sequence[ImageEntry]) -> str:
        return summary(map(self._digest, self._files(entries)))

    def _digest(self, file: File) -> str | None:
        if isinstance(file, bytes):
            return file_digest(file)
        key = file, file_stamp(file)
        if key not in self._digests:
            self._digests[key] = file_digest(file)
        return self._digests[key]


def _write_shards(shards: Shards, source: FeatureSource, inputs: _Inputs, writer: DatasetWriter) -> None:
    written = [key for key in shards if writer.has_shard(*key)]
    stale = [key for key in written if inputs.changed(shards[key], *writer.shard_inputs(*key))]
    if stale:
        log.info(f"Input files have changed, so {len(stale)} of the {len(written)} finished shards are made again.")
    for key in stale:
        writer.discard_shard(*key)
    todo = {key: entries for key, entries in shards.items() if not writer.has_shard(*key)}
    total = _image_count(shards)
    if done := total - _image_count(todo):
        log.info("Resuming: %d of %d %ss are done.", done, total, source.noun)
    with console.progress(source.activity, total, done) as update:
        tick = _ticker(update, total, done, source.noun)
        for key, entries in todo.items():
            record = inputs.record(entries)  # First, so that a change during the work shows afterwards.
            writer.write_shard(*key, *_fill_shard(entries, source, tick), record)


def _require_unchanged(shards: Shards, inputs: _Inputs, writer: DatasetWriter, part: Part) -> None:
    """Refuses to finish a data set of which some shards, perhaps another machine's, were made from older files."""
    stale = {
        place: entries
        for place, (key, entries) in enumerate(shards.items())
        if inputs.changed(entries, *writer.shard_inputs(*key))
    }
    if stale:
        first = next(iter(stale.values()))
        again = "the same command" if part == WHOLE else f"--part {_parts(stale, part)}"
        raise UserError(
            f"Input files have changed since they were read, in {len(stale)} of the {len(shards)} shards; the first "
            f"holds {some([entry.name for entry in first], 2)}. Run {again} again, which redoes only those shards."
        )


def _parts(places: Iterable[int], part: Part) -> str:
    """Names the parts that write the shards at these places."""
    return some([f"{number}/{part.count}" for number in sorted({place % part.count for place in places})])


def _finish(
    writer: DatasetWriter, shards: Shards, skipped: Mapping[str, str], source: FeatureSource, out: Path
) -> None:
    shard_counts, noun = collections.Counter(split for split, _ in shards), source.noun
    skipped = {**skipped, **writer.skipped(shard_counts)}
    write_skipped(writer.folder, skipped, noun)
    writer.finish(shard_counts, source.pictures)
    report_skipped(out, skipped)


def write_skipped(folder: Path, skipped: Mapping[str, str], noun: str) -> None:
    if skipped:
        files.write_text(folder / SKIPPED, files.csv_text([(noun, "reason"), *sorted(skipped.items())]))
    else:
        (folder / SKIPPED).unlink(missing_ok=True)  # The files that an earlier attempt listed have been repaired.


def report_skipped(out: Path, skipped: Mapping[str, str]) -> None:
    if skipped:
        examples = some([f"{name} ({reason})" for name, reason in skipped.items()], most=3)
        log.warning(f"Left out: {len(skipped)}, all listed in {out / SKIPPED}: {examples}.")


def load_ahead(load: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
    """Threads load a bounded number of files while the caller works."""
    with ThreadPoolExecutor(_THREADS) as pool:
        queue: collections.deque[Future[T]] = collections.deque()
        for name in names:
            queue.append(pool.submit(load, name))
            if len(queue) > _IMAGES_AHEAD:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)


def _lock(stem: Path, purpose: str) -> Path:
    stem.parent.mkdir(parents=True, exist_ok=True)
    return stem.with_name(f".{stem.name}@{purpose}.lock")


def _cut(splits: Mapping[str, Sequence[ImageEntry]], limit: int) -> Shards:
    shards: Shards = {}
    for split, entries in splits.items():
        size = min(max(_MIN_SHARD_IMAGES, -(-len(entries) // _MAX_SHARDS)), limit)
        shards |= {(split, start // size): entries[start : start + size] for start in range(0, len(entries), size)}
    return shards


def _image_count(shards: Shards) -> int:
    return sum(entry.has_image for entries in shards.values() for entry in entries)


def _job(source: FeatureSource, shards: Shards) -> str:
    """A digest of all that decides the shards' contents, short of the images' bytes."""
    features = dataclasses.asdict(source.features)
    features["settings"].pop("means", None)  # They follow from those bytes.
    digest = hashlib.sha256(json.dumps([source.origin, features]).encode())
    for key, entries in shards.items():
        digest.update(json.dumps([key, [vars(entry) for entry in entries]]).encode())
    return digest.hexdigest()


def _ticker(update: Callable[[int, str], None], total: int, done: int, noun: str) -> Callable[[], None]:
    """A function that counts one image: on the bar, or without a terminal in a line every half minute."""
    first, started = done, time.monotonic()
    logged = started

    def tick() -> None:
        nonlocal done, logged
        done, now = done + 1, time.monotonic()
        rate = (done - first) / max(now - started, 1e-6)
        update(done, f"{rate:.1f} {noun}s/s")
        if not console.on_terminal() and (now - logged >= 30 or done == total):
            logged = now
            log.info(f"{done}/{total} {noun}s, {rate:.1f} a second, {(total - done) / rate / 60:.0f} min left")

    return tick


def _fill_shard(
    entries: Sequence[ImageEntry], source: FeatureSource, tick: Callable[[], None]
) -> tuple[list[CaptionedImage], dict[str, str]]:
    found, wanted = {}, [number for number, entry in enumerate(entries) if entry.has_image]
    for at, answer in source.regions([entries[number].name for number in wanted]):
        found[wanted[at]] = answer
        tick()
    images, skipped = [], {}
    for number, entry in enumerate(entries):
        if isinstance(regions := found.get(number), str):
            skipped[entry.name], regions = regions, None
        if regions is not None or entry.posts:
            images.append(CaptionedImage(entry.name, regions, entry.captions, entry.posts))
    return images, skipped
