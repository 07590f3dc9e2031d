"""Our data set format: sharded ArrayRecord files and a manifest. docs/data.md describes the layout."""

import dataclasses
import functools
import hashlib
import os
import resource
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from vlp_jax import drafts, files
from vlp_jax.data import frames
from vlp_jax.data.frames import Frames
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.errors import UserError, closest, first_line

FORMAT_VERSION = 4  # A data set has the lowest version that can hold it: 1 captions, 2 posts, 3 clips, 4 idioms.
MANIFEST = "dataset.json"
IDIOMS = "idioms"  # the kind of features of a data set that has idioms in place of images
_WITHOUT_IMAGES = {frames.KIND: (3, "video clips", "clip4mc"), IDIOMS: (4, "idioms", "affection")}
_IMAGES, _CAPTIONS, _SUMMARY = "images.array_record", "captions.array_record", "shard.json"
_JOB = "job.json"
_BARE = "posts_without_regions"  # Only a shard or split of posts has this key.
# Per process. Opening a shard costs as much as ten reads, but a process may often open only 1,024 files.
_OPEN_SHARDS = min(2048, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)


@dataclasses.dataclass(frozen=True)
class CaptionedImage:
    name: str
    regions: Regions | Frames | None  # Only posts and idioms may do without.
    captions: Mapping[str, str]  # id -> text
    posts: Sequence[Mapping[str, Any]] = ()  # in a data set of posts, the words and labels of each caption
    idiom: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Listing:
    """All that is known of an image without reading its features."""

    name: str
    region_count: int
    captions: dict[str, str]
    posts: Sequence[Mapping[str, Any]] = ()
    seconds: float = 0.0  # of a clip
    entity_size: float | None = None
    idiom: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class DatasetWriter:
    """Builds a data set in `partial_folder(out)`, a shard at a time, and moves it to `out` when it is finished.

    `job` identifies the inputs and settings. Shards left by an interrupted run of the same job are kept.
    """

    def __init__(self, out: Path, features: FeatureInfo, job: str) -> None:
        files.require_vacant(out)
        self._out, self._features, self._job = out.resolve(), features, job
        self.folder = partial_folder(out)
        self._job_file = self.folder / _JOB
        if not self._job_file.exists():
            files.require_vacant(self.folder)
            with files.staged(self.folder) as draft:
                files.write_json(draft / self._job_file.name, {"job": job})
        elif files.read_json_object(self._job_file).get("job") != job:
            raise _other_work(self.folder)

    def start_afresh(self) -> None:
        for split in filter(Path.is_dir, list(self.folder.iterdir())):
            shutil.rmtree(split)

    def has_shard(self, split: str, number: int) -> bool:
        return _shard_folder(self.folder, split, number).exists()

    def shard_inputs(self, split: str, number: int) -> tuple[Mapping[str, str] | None, float]:
        """Returns what `write_shard` was told of a shard's inputs, and when that was."""
        path = _shard_folder(self.folder, split, number) / _SUMMARY
        return files.read_json_object(path).get("inputs"), path.stat().st_mtime

    def discard_shard(self, split: str, number: int) -> None:
        folder = _shard_folder(self.folder, split, number)
        with drafts.new_draft(folder.with_name("discarded")) as draft:  # Half a shard must never be left in place.
            folder.rename(draft)

    def write_shard(
        self,
        split: str,
        number: int,
        images: Sequence[CaptionedImage],
        skipped: Mapping[str, str] | None = None,
        inputs: Mapping[str, str] | None = None,
    ) -> None:
        """Writes one shard. `skipped` says why other images could not be used, and `inputs` identifies the files."""
        contents = {
            _IMAGES: [_encode_regions(image.regions) for image in images],
            _CAPTIONS: [_encode_listing(image) for image in images],
        }
        digest = hashlib.sha256()
        with files.staged(_shard_folder(self.folder, split, number)) as draft:
            draft.mkdir()
            for name, records in contents.items():
                write_records(draft / name, records, group_size=1)
                for record in records:
                    digest.update(record)
            summary = {
                "images": len(images),
                "captions": sum(len(image.captions) for image in images),
                "sha256": digest.hexdigest(),
                "skipped": dict(skipped or {}),
            }
            if inputs:
                summary["inputs"] = dict(inputs)
            if any(image.posts for image in images):
                summary[_BARE] = sum(len(image.posts) for image in images if image.regions is None)
            files.write_json(draft / _SUMMARY, summary)

    def skipped(self, shard_counts: Mapping[str, int]) -> dict[str, str]:
        """Every image that was left out, with the reason, earlier runs included."""
        summaries = [summary for split, count in shard_counts.items() for summary in self._summaries(split, count)]
        return {name: reason for summary in summaries for name, reason in summary["skipped"].items()}

    def finish(self, shard_counts: Mapping[str, int], images: str | None = None) -> None:
        """`images` says where the pictures came from, for whoever wants to show them."""
        splits = {}
        for split, count in shard_counts.items():
            summaries = self._summaries(split, count)
            if any(summary["images"] for summary in summaries):
                splits[split] = {
                    "images_per_shard": [summary["images"] for summary in summaries],
                    "captions": sum(summary["captions"] for summary in summaries),
                    "fingerprint": hashlib.sha256("".join(s["sha256"] for s in summaries).encode()).hexdigest(),
                }
                if _BARE in summaries[0]:
                    splits[split][_BARE] = sum(summary[_BARE] for summary in summaries)
        other = _WITHOUT_IMAGES.get(self._features.kind)
        version = other[0] if other else 1 + any(_BARE in entry for entry in splits.values())
        manifest = {
            "features": dataclasses.asdict(self._features),
            "images": images,
            "splits": splits,
            "job": self._job,
        }
        files.write_json(self.folder / MANIFEST, files.format_stamp("dataset", version) | manifest)
        for abandoned in [*self.folder.glob(".*"), *self.folder.glob("*/.*")]:  # No writer is left by now.
            if abandoned.is_dir():
                shutil.rmtree(abandoned)
            abandoned.unlink(missing_ok=True)
        drafts.publish(self.folder, self._out)
        (self._out / self._job_file.name).unlink()

    def _summaries(self, split: str, count: int) -> list[dict[str, Any]]:
        return [files.read_json_object(_shard_folder(self.folder, split, n) / _SUMMARY) for n in range(count)]


class Split:
    """Random access to the images of one split. It holds no open file, so it can be sent to a worker."""

    def __init__(self, root: Path, name: str, entry: Mapping[str, Any]) -> None:
        self.root, self.name = root, name
        self.fingerprint: str = entry["fingerprint"]
        self.caption_count: int = entry["captions"]
        self.holds_posts = _BARE in entry
        self.posts_without_regions: int = entry.get(_BARE, 0)
        self._starts = np.cumsum([0, *entry["images_per_shard"]])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def regions(self, image: int) -> Regions:
        return _decode_regions(self._record(image))

    def pixels(self, clip: int) -> np.ndarray:
        fields = msgpack.unpackb(self._record(clip))
        return np.frombuffer(fields["pixels"], np.uint8).reshape(fields["shape"])

    def listings(self) -> Iterator[Listing]:
        """The images in order. It reads a shard at a time."""
        for shard, size in enumerate(np.diff(self._starts)):
            if size:
                yield from (Listing(*msgpack.unpackb(one)) for one in self._read(shard, _CAPTIONS, list(range(size))))

    def captions(self) -> Iterator[tuple[str, str]]:
        """Each caption's id and text, in order."""
        return (caption for listing in self.listings() for caption in listing.captions.items())

    def check_files(self) -> None:
        for shard in range(len(self._starts) - 1):
            for name in (_IMAGES, _CAPTIONS):
                if not (path := _shard_folder(self.root, self.name, shard) / name).is_file():
                    raise UserError(f"{path} is missing. Copy the data set again, or prepare it again.")

    def _record(self, image: int) -> bytes:
        shard = int(self._starts.searchsorted(image, side="right")) - 1
        return self._read(shard, _IMAGES, [image - int(self._starts[shard])])[0]

    def _read(self, shard: int, name: str, numbers: list[int]) -> list[bytes]:
        try:
            return _reader(self.root, self.name, shard, name, self.fingerprint).read(numbers)
        except (RuntimeError, IndexError, ValueError) as error:
            path = _shard_folder(self.root, self.name, shard) / name
            raise UserError(f"{path} is damaged ({error}). Copy the data set again, or prepare it again.") from error


class Dataset:
    def __init__(self, root: Path) -> None:
        if not (root / MANIFEST).is_file():
            unfinished = partial_folder(root).exists()
            remedy = "Its preparation is unfinished: run the same" if unfinished else "Make one with the"
            raise UserError(f"{root} is not a data set: it has no {MANIFEST}. {remedy} `vlp-jax prepare` command.")
        manifest = files.read_json_object(root / MANIFEST)
        if "format" not in manifest:
            raise UserError(f"{root} is not a prepared data set. Make one from it with `vlp-jax prepare`.")
        files.check_format(manifest, "dataset", FORMAT_VERSION, root)
        self.root = root
        try:
            self.features = FeatureInfo(**manifest["features"])
            self.splits = {name: Split(root.resolve(), name, entry) for name, entry in manifest["splits"].items()}
            self.pictures = _existing_folder(manifest.get("images"))
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{root / MANIFEST} is damaged ({error!r}). Copy the data set again.") from error

    @property
    def holds_clips(self) -> bool:
        return self.features.kind == frames.KIND

    def require_images(self) -> None:
        if other := _WITHOUT_IMAGES.get(self.features.kind):
            raise UserError(
                f"{self.root} holds {other[1]}. Use it with the {other[2]} config, or with a model of that."
            )

    def split(self, name: str) -> Split:
        require_known_split(self.root, name, self.splits)
        self.splits[name].check_files()
        return self.splits[name]


def is_prepared(folder: Path) -> bool:
    """Karpathy's annotations are called dataset.json too, and often lie among the photos."""
    return (folder / MANIFEST).is_file() and any(folder.glob(f"*/00000/{_SUMMARY}"))


def partial_folder(out: Path) -> Path:
    """Returns where the unfinished data set lies: `<out>.partial`, or inside `out` if that folder exists."""
    return drafts.work_folder(out, ".partial")


def reopen(out: Path, job: str) -> None:
    """Makes the finished data set of `job` unfinished again, so that a writer can check its shards."""
    if _job_in(out / MANIFEST) != job:
        raise UserError(f"{out} holds unfinished work on other files or for another model. Delete it.")
    files.write_json(out / _JOB, {"job": job})
    out.rename(f"{out.resolve()}.partial")


def require_free_or_own(out: Path, job: str) -> None:
    """Refuses `out` unless nothing is there but this job's work, finished or not. Others may be writing it."""
    if _job_in(partial_folder(out) / _JOB) not in (None, job):
        raise _other_work(partial_folder(out))
    try:
        files.require_vacant(out)
    except UserError:
        if _job_in(out / MANIFEST) != job:
            raise


def _job_in(path: Path) -> object:
    try:
        return files.read_json_object(path).get("job")
    except UserError:
        return None


def _other_work(folder: Path) -> UserError:
    return UserError(
        f"{folder} holds unfinished work on other inputs or settings. "
        "Repeat the earlier command to finish it, or delete that folder."
    )


def _existing_folder(name: str | None) -> Path | None:
    return Path(name) if name and Path(name).is_absolute() and os.path.isdir(name) else None  # noqa: PTH112 - never raises


def _shard_folder(root: Path, split: str, number: int) -> Path:
    return root / split / f"{number:05d}"


@functools.lru_cache(_OPEN_SHARDS)
def _reader(root: Path, split: str, shard: int, name: str, fingerprint: str) -> ArrayRecordReader:
    del fingerprint  # Only part of the cache key: another data set may later stand at the same path.
    path = bytes(_shard_folder(root, split, shard) / name)  # As text, it would have to be UTF-8.
    return ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")


def _encode_listing(image: CaptionedImage) -> bytes:
    listing = [image.name, len(image.regions or ()), dict(image.captions)]
    if isinstance(image.regions, Frames):
        return msgpack.packb([*listing, (), image.regions.seconds, image.regions.entity_size])
    if image.idiom:
        return msgpack.packb([*listing, (), 0.0, None, image.idiom])
    return msgpack.packb([*listing, image.posts] if image.posts else listing)


def _encode_regions(regions: Regions | Frames | None) -> bytes:
    if regions is None:
        return msgpack.packb(None)
    if isinstance(regions, Frames):
        return msgpack.packb({"shape": regions.pixels_THWC.shape, "pixels": regions.pixels_THWC.tobytes()})
    probs_RC = regions.class_probs_RC
    return msgpack.packb(
        {
            "count": len(regions),
            "features": regions.features_RD.astype("<f2").tobytes(),
            "boxes": regions.boxes_R4.astype("<f4").tobytes(),
            "class_probs": None if probs_RC is None else probs_RC.astype("<f2").tobytes(),
            "tags": list(regions.tags),
        }
        | ({} if regions.sizes_R2 is None else {"sizes": regions.sizes_R2.astype("<f4").tobytes()})
    )


def _decode_regions(record: bytes) -> Regions:
    fields = msgpack.unpackb(record)

    def table(name: str, dtype: str) -> np.ndarray:
        return np.frombuffer(fields[name], dtype).reshape(fields["count"], -1)

    probs_RC = None if fields["class_probs"] is None else table("class_probs", "<f2")
    sizes_R2 = table("sizes", "<f4") if "sizes" in fields else None
    return Regions(table("features", "<f2"), table("boxes", "<f4"), probs_RC, tuple(fields["tags"]), sizes_R2)


def require_known_split(root: object, name: str, splits: Collection[str]) -> None:
    if name not in splits:
        raise UserError(f"The data set {root} has no split {name!r}. {closest(name, splits)}")


def write_records(path: Path, records: Iterable[bytes], group_size: int) -> None:
    """Writes `records` uncompressed. A failure, such as a full disk, is an OSError like that of any other file."""
    writer = ArrayRecordWriter(bytes(path), f"group_size:{group_size},uncompressed")  # As text, it must be UTF-8.
    try:
        for record in records:
            writer.write(record)
        writer.close()
    except (RuntimeError, UnicodeDecodeError) as error:  # The library's message quotes the path, whatever its bytes.
        reason = first_line(error).partition(";")[0]
        raise OSError(0, reason, str(path)) from error
