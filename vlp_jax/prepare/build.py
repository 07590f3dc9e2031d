"""From annotated images to a finished data set, a shard at a time."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import filelock
from PIL import Image

from vlp_jax import console, files
from vlp_jax.console import log
from vlp_jax.data.annotations.entries import Annotations, Entry
from vlp_jax.data.store import CaptionedImage, Dataset, DatasetWriter
from vlp_jax.errors import UserError, some
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.images import UnreadableImageError, read_image
from vlp_jax.prepare.settings import RegionSettings, SplitSettings
from vlp_jax.prepare.splits import draw_splits, has_splits, keep_splits

SKIPPED = "skipped.csv"
_MIN_SHARD_IMAGES = 128  # An interruption costs one shard at most...
_MAX_SHARDS = 100  # ...but training should be able to keep all of a split's shards open.
_MAX_SHARD_IMAGES = 4096  # A shard's regions wait in memory until it is written.
_TINY_SET = 50
_THREADS, _IMAGES_AHEAD = 4, 32

Shards = dict[tuple[str, int], Sequence[Entry]]


def build_dataset(
    annotations: Annotations, out: Path, detector_name: str, settings: RegionSettings, splitting: SplitSettings
) -> Dataset:
    files.require_vacant(out)
    splits, skipped = _plan(annotations, splitting)
    shards = _cut(splits)
    log.info("Loading the detector %s", detector_name)
    detector = Detector(detector_name, settings)
    with _exclusive(out):
        writer = DatasetWriter(out, detector.features, _job(annotations, shards, detector))
        todo = {key: entries for key, entries in shards.items() if not writer.has_shard(*key)}
        total = sum(map(len, shards.values()))
        done = total - sum(map(len, todo.values()))
        if done:
            log.info("Resuming: %d of %d images are done.", done, total)
        with console.progress("Detecting", total, done) as update:
            tick = _ticker(update, total, done)
            for key, entries in todo.items():
                writer.write_shard(*key, *_detect_shard(entries, annotations, detector, tick))
        shard_counts = collections.Counter(split for split, _ in shards)
        skipped |= writer.skipped(shard_counts)
        if skipped:
            files.write_csv(writer.folder / SKIPPED, [("image", "reason"), *sorted(skipped.items())])
        writer.finish(shard_counts, str(annotations.images))
    if skipped:
        examples = some([f"{name} ({reason})" for name, reason in skipped.items()], most=3)
        log.warning("Images left out: %d, all listed in %s: %s.", len(skipped), out / SKIPPED, examples)
    return Dataset(out)


@contextlib.contextmanager
def _exclusive(out: Path) -> Iterator[None]:
    """The system releases the lock of a process that is killed, so no stale lock can block a new start."""
    path = out.resolve().with_name(f".{out.resolve().name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"Another run is writing {out}. Wait for it to end, or choose another --out.") from error
    with lock:
        yield
    # Safe once the data set exists: whoever takes the lock after that is refused the folder.
    path.unlink(missing_ok=True)


def _plan(annotations: Annotations, splitting: SplitSettings) -> tuple[dict[str, list[Entry]], dict[str, str]]:
    """The splits, and the images that are left out of them, with the reason."""
    present: list[Entry] = []
    skipped = {}
    # Opening the images of a tiny set now keeps a damaged one from being all that a split is given.
    tiny = len(annotations.entries) <= _TINY_SET
    for entry in annotations.entries:
        if not entry.captions:
            skipped[entry.name] = "no caption"
        elif not annotations.images.has(entry.name):
            skipped[entry.name] = "file not found"
        elif (tiny or not present) and isinstance(reason := _load(annotations, entry, size=32), str):
            skipped[entry.name] = reason
        else:
            present.append(entry)
    if not present:
        first = next(entry for entry in annotations.entries if entry.captions)
        raise UserError(
            f"None of the images can be read from {annotations.images}; the first is {first.name} "
            f"({skipped[first.name]}). Give the folder that the names start from with --images."
        )
    log.info("Found %d of the %d images in %s", len(present), len(annotations.entries), annotations.images)
    if has_splits(annotations.entries):
        return keep_splits(present), skipped
    log.info("The source holds no images out, so the splits are drawn by image, with seed %d.", splitting.seed)
    return draw_splits(present, splitting), skipped


def _cut(splits: Mapping[str, Sequence[Entry]]) -> Shards:
    shards: Shards = {}
    for split, entries in splits.items():
        size = min(max(_MIN_SHARD_IMAGES, -(-len(entries) // _MAX_SHARDS)), _MAX_SHARD_IMAGES)
        shards |= {(split, start // size): entries[start : start + size] for start in range(0, len(entries), size)}
    return shards


def _job(annotations: Annotations, shards: Shards, detector: Detector) -> str:
    """A digest of all that decides the shards' contents, short of the images' bytes."""
    digest = hashlib.sha256(json.dumps([str(annotations.images), dataclasses.asdict(detector.features)]).encode())
    for key, entries in shards.items():
        digest.update(json.dumps([key, [(entry.name, entry.captions) for entry in entries]]).encode())
    return digest.hexdigest()


def _ticker(update: Callable[[int, str], None], total: int, done: int) -> Callable[[], None]:
    """A function that counts one image: on the bar, or without a terminal in a line every half minute."""
    first, started = done, time.monotonic()
    logged = started

    def tick() -> None:
        nonlocal done, logged
        done, now = done + 1, time.monotonic()
        rate = (done - first) / max(now - started, 1e-6)
        update(done, f"{rate:.1f} images/s")
        if not sys.stdout.isatty() and (now - logged >= 30 or done == total):
            logged = now
            log.info("%d/%d images, %.1f a second, %.0f min left", done, total, rate, (total - done) / rate / 60)

    return tick


def _detect_shard(
    entries: Sequence[Entry], annotations: Annotations, detector: Detector, tick: Callable[[], None]
) -> tuple[list[CaptionedImage], dict[str, str]]:
    skipped = {}

    def readable() -> Iterator[tuple[int, Image.Image]]:
        for number, image in enumerate(_load_ahead(annotations, entries, detector.settings.size)):
            if isinstance(image, str):
                skipped[entries[number].name] = image
                tick()
            else:
                yield number, image

    images = {}
    for number, regions in detector.stream(readable()):
        images[number] = CaptionedImage(entries[number].name, regions, entries[number].captions)
        tick()
    return [images[number] for number in sorted(images)], skipped


def _load(annotations: Annotations, entry: Entry, size: int) -> Image.Image | str:
    """The picture, or the reason why it cannot be had."""
    try:
        return read_image(annotations.images.file(entry.name), size)
    except UnreadableImageError as error:
        return str(error)


def _load_ahead(annotations: Annotations, entries: Sequence[Entry], size: int) -> Iterator[Image.Image | str]:
    """Threads decode a bounded number of images while the model works."""
    with ThreadPoolExecutor(_THREADS) as pool:
        queue: collections.deque[Future[Image.Image | str]] = collections.deque()
        for entry in entries:
            queue.append(pool.submit(_load, annotations, entry, size))
            if len(queue) > _IMAGES_AHEAD:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)
