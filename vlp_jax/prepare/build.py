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

from vlp_jax import console, files
from vlp_jax.console import log
from vlp_jax.data.annotations.entries import Entry
from vlp_jax.data.frames import Frames
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import CaptionedImage, Dataset, DatasetWriter, require_free_or_own
from vlp_jax.errors import some
from vlp_jax.prepare.settings import WHOLE, Part, SplitSettings

SKIPPED = "skipped.csv"
_MIN_SHARD_IMAGES = 128  # An interruption costs one shard at most...
_MAX_SHARDS = 100  # ...but training should be able to keep all of a split's shards open.
_MAX_SHARD_IMAGES = 4096  # A shard's regions wait in memory until it is written.
_THREADS, _IMAGES_AHEAD = 4, 32

T = TypeVar("T")
Shards = dict[tuple[str, int], Sequence[Entry]]


@dataclasses.dataclass(frozen=True)
class Source:
    """Where regions come from."""

    features: FeatureInfo
    # For each of the names, in any order: its position, and its regions or the reason why there are none.
    regions: Callable[[Sequence[str]], Iterable[tuple[int, Regions | Frames | str]]]
    origin: str  # whatever else decides the regions, so that unfinished work on other inputs is noticed
    pictures: str | None
    activity: str  # the progress bar's label
    noun: str = "image"
    shard_limit: int = _MAX_SHARD_IMAGES


def refuse_early(out: Path, part: Part) -> None:
    """Before the inputs are read. A later part cannot yet know whether it has anything to write."""
    if part.number == 0:
        files.require_vacant(out)


def write_dataset(
    splits: Mapping[str, Sequence[Entry]], skipped: Mapping[str, str], source: Source, out: Path
) -> Dataset:
    """`skipped` names the images that are already known to be left out, with the reason."""
    write_part(splits, skipped, source, out, WHOLE)
    return Dataset(out)


def write_part(
    splits: Mapping[str, Sequence[Entry]], skipped: Mapping[str, str], source: Source, out: Path, part: Part
) -> Dataset | None:
    """The part that ends last finishes the data set. Those before it get None."""
    shards = _cut(splits, source.shard_limit)
    job = _job(source, shards)
    if part.number >= max(1, len(shards)):  # The others may have finished already.
        require_free_or_own(out, job)
        log.info(f"There are only {len(shards)} shards, so this part has nothing to write.")
        return None
    files.require_vacant(out)
    refusal = f"Another run is writing {out}. Wait for it to end, or choose another --out."
    with files.locked(_lock(out, f"{part.number}-of-{part.count}"), refusal):
        with files.locked(_lock(out, "turn")):
            writer = DatasetWriter(out, source.features, job)
        _write_shards(dict(list(shards.items())[part.number :: part.count]), source, writer)
        with files.locked(_lock(out, "turn")):
            if writer.folder.exists():
                if waiting := [place for place, key in enumerate(shards) if not writer.has_shard(*key)]:
                    others = some([f"{n}/{part.count}" for n in sorted({place % part.count for place in waiting})])
                    log.info(f"This part is done. {out} appears once these are too: {others}.")
                    return None
                _finish(writer, shards, skipped, source, out)
    # Safe once the data set exists: whoever takes a lock after that is refused the folder.
    for lock in out.resolve().parent.glob(f".{glob.escape(out.resolve().name)}@*.lock"):
        lock.unlink(missing_ok=True)
    return Dataset(out)


def _write_shards(shards: Shards, source: Source, writer: DatasetWriter) -> None:
    todo = {key: entries for key, entries in shards.items() if not writer.has_shard(*key)}
    total = _image_count(shards)
    if done := total - _image_count(todo):
        log.info("Resuming: %d of %d %ss are done.", done, total, source.noun)
    with console.progress(source.activity, total, done) as update:
        tick = _ticker(update, total, done, source.noun)
        for key, entries in todo.items():
            writer.write_shard(*key, *_fill_shard(entries, source, tick))


def _finish(writer: DatasetWriter, shards: Shards, skipped: Mapping[str, str], source: Source, out: Path) -> None:
    shard_counts, noun = collections.Counter(split for split, _ in shards), source.noun
    skipped = {**skipped, **writer.skipped(shard_counts)}
    write_skipped(writer.folder, skipped, noun)
    writer.finish(shard_counts, source.pictures)
    report_skipped(out, skipped)


def write_skipped(folder: Path, skipped: Mapping[str, str], noun: str) -> None:
    if skipped:
        files.write_text(folder / SKIPPED, files.csv_text([(noun, "reason"), *sorted(skipped.items())]))


def report_skipped(out: Path, skipped: Mapping[str, str]) -> None:
    if skipped:
        examples = some([f"{name} ({reason})" for name, reason in skipped.items()], most=3)
        log.warning(f"Left out: {len(skipped)}, all listed in {out / SKIPPED}: {examples}.")


def divide(present: Sequence[Entry], entries: Sequence[Entry], splitting: SplitSettings) -> dict[str, list[Entry]]:
    from vlp_jax.prepare.plan import divide_images

    return divide_images(present, entries, splitting, [])


def load_ahead(load: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
    """Threads load a bounded number of files while the caller works."""
    with ThreadPoolExecutor(_THREADS) as pool:
        queue: collections.deque[Future[T]] = collections.deque()
        for name in names:
            queue.append(pool.submit(load, name))
            if len(queue) > _IMAGES_AHEAD:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)


def _lock(out: Path, purpose: str) -> Path:
    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    return out.resolve().with_name(f".{out.resolve().name}@{purpose}.lock")


def _cut(splits: Mapping[str, Sequence[Entry]], limit: int) -> Shards:
    shards: Shards = {}
    for split, entries in splits.items():
        size = min(max(_MIN_SHARD_IMAGES, -(-len(entries) // _MAX_SHARDS)), limit)
        shards |= {(split, start // size): entries[start : start + size] for start in range(0, len(entries), size)}
    return shards


def _image_count(shards: Shards) -> int:
    return sum(entry.has_image for entries in shards.values() for entry in entries)


def _job(source: Source, shards: Shards) -> str:
    """A digest of all that decides the shards' contents, short of the images' bytes."""
    digest = hashlib.sha256(json.dumps([source.origin, dataclasses.asdict(source.features)]).encode())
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
    entries: Sequence[Entry], source: Source, tick: Callable[[], None]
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
