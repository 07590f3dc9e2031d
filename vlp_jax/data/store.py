"""Our data set format: sharded ArrayRecord files and a manifest.

The store knows no data kind. It holds named examples with texts, an opaque payload, details and perhaps a picture.
Each kind's folder says what those are. On disk every example is called an image, and every text a caption.

A data set holds `dataset.json`, `skipped.csv` if anything was left out, and shards such as `train/00000/`. A shard has
up to 4,096 images, or 128 in a split of up to 12,800. Its ArrayRecord files have a record for each image, in the same
order. The first two below hold msgpack.

- `dataset.json`: `format` (`vlp_jax.dataset`), `version`, `features` (`kind`, `width`, `classes`, `settings`), `images`
  (their folder), `job` (a digest of inputs and settings), and `splits`, each with `images_per_shard`, `captions` and
  `fingerprint`.
- `images.array_record` holds a map: `count`; `features` (float16), `boxes` (float32) and `class_probs` (float16 or nil)
  as little-endian rows; `tags`; `sizes` (float32) if the source states the boxes' widths and heights.
- `captions.array_record` holds a list: the image's name, its number of regions, and a map of caption ids to text.
- `shard.json`: The numbers of `images` and `captions`, the records' `sha256`, the `skipped` images, and `inputs`, which
  digests the source files' dates and contents.

A data set of any kind may also keep its pictures. That needs no new version: it changes none of the above, and a
release that knows no pictures reads the rest correctly. Such a data set has these in addition:

- `pictures.array_record` in each shard holds an upright JPEG, PNG or WebP file, or no bytes if there is no picture.
- `pictures.json` beside it lists as `sha256` the digest of each file, or "". It is written last.
- `kept_pictures` in `dataset.json` gives each split's `count` of pictures, and a `fingerprint` of those digests.

A caption's id is the one in the source's JSON, or else `name#0`, `name#1` and so on. Captions are stored as text, so a
data set serves any tokeniser. Captions have `version` 1, and the other data kinds differ as follows:

- Version 2, posts: the image record is nil for a post without an image. A fourth item of the caption record maps each
  post's words and labels. Shards and splits count `posts_without_regions`.
- Version 3, clips: the image record has `shape`, and `pixels` as uint8 RGB. The caption record lists the name, number
  of frames, captions, `[]`, seconds, entity size or nil. `kind` is `video frames`; `settings` has `frames`, `height`
  and `width`.
- Version 4, idioms: the image record is nil. The caption record lists the idiom, 0, passages by key, `[]`, 0, nil, and
  a map of `number` (its id), `labels` by head and `spans` (character offsets in each passage). `kind` is `idioms`;
  `settings` has `project`.
- Version 5, captions without regions: as version 1 with pictures, but the image record is nil, and `kind` is
  `no regions`.
- Version 6, questions: a fourth item of the caption record lists three things for each text: a map of its answers to
  their scores or nil, its answer type, and the name of its second picture or nil. That picture is in the same split,
  and need not have a text of its own.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
import resource
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgpack
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from vlp_jax import files, outputs
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.errors import UserError, closest, first_line

FIRST_VERSION = 1  # Its examples have no details.
NEWEST_VERSION = 6  # Each data kind has versions of its own, so that an older release refuses a newer kind.
MANIFEST = "dataset.json"
_PAYLOADS, _LISTINGS, _SUMMARY = "images.array_record", "captions.array_record", "shard.json"
_PICTURES, _PICTURE_DIGESTS = "pictures.array_record", "pictures.json"
_JOB = "job.json"
# The store's keys in a shard's summary and in a split's entry of the manifest. Any other key is a kind's count.
_SHARD_KEYS = ("images", "captions", "sha256", "skipped", "inputs")
_SPLIT_KEYS = ("images_per_shard", "captions", "fingerprint")
# Per process. Opening a shard costs as much as ten reads, but a process may often open only 1,024 files.
_OPEN_SHARDS = min(2048, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)


class Payload(Protocol):
    """The bulk of an example, such as its regions or frames. Its length is the number of those."""

    def __len__(self) -> int: ...

    def encode(self) -> bytes: ...


@dataclasses.dataclass(frozen=True)
class StoredExample:
    """One example, as it is given to a `DatasetWriter`."""

    name: str
    payload: Payload | None
    captions: Mapping[str, str]  # id -> text
    details: Sequence[object] = ()  # Any further values that msgpack can hold.
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Each is added up over a split.
    picture: bytes = b""  # The contents of a picture file, for a writer that keeps pictures.


@dataclasses.dataclass(frozen=True)
class Listing:
    """All that is known of a stored example without reading its payload."""

    name: str
    payload_length: int  # 0 if it has no payload.
    captions: dict[str, str]
    details: list[Any]


class Dataset:
    """A finished data set in the folder `root`."""

    features: FeatureInfo  # How its payloads were made.
    splits: dict[str, "Split"]
    origin: str | None  # Where its source pictures or videos were.
    pictures: Path | None  # That folder, if it still exists.
    keeps_pictures: bool  # Whether its splits hold pictures of their own.
    version: int

    def __init__(self, root: Path) -> None:
        manifest = _read_manifest(root)
        self.root = root
        try:
            self.version = manifest["version"]
            self.features = FeatureInfo(**manifest["features"])
            kept = manifest.get("kept_pictures", {})
            self.keeps_pictures = bool(kept)
            self.splits = {
                name: Split(root.resolve(), name, entry, kept.get(name)) for name, entry in manifest["splits"].items()
            }
            self.origin = manifest.get("images")
            self.pictures = _existing_folder(self.origin)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{root / MANIFEST} is damaged ({error!r}). Copy the data set again.") from error

    def split(self, name: str) -> "Split":
        """Return a split, after checking that all its files are there."""
        require_known_split(self.root, name, self.splits)
        self.splits[name].check_files()
        return self.splits[name]


class Split:
    """Random access to the examples of one split. It holds no open file, so it can be sent to a worker."""

    def __init__(self, root: Path, name: str, entry: Mapping[str, Any], pictures: Mapping[str, Any] | None) -> None:
        self.root = root
        self.name = name
        self.fingerprint: str = entry["fingerprint"]
        self.caption_count: int = entry["captions"]
        self.counts: dict[str, int] = {key: entry[key] for key in entry if key not in _SPLIT_KEYS}
        self.picture_count: int = pictures["count"] if pictures else 0
        self.pictures_fingerprint: str = pictures["fingerprint"] if pictures else ""
        self._starts = np.cumsum([0, *entry["images_per_shard"]])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def payload(self, number: int) -> bytes:
        """Return the encoded payload of an example."""
        return self._record(_PAYLOADS, number)

    def picture(self, number: int) -> bytes:
        """Return the picture file of an example, in a data set that keeps them. It is empty if there is none."""
        return self._record(_PICTURES, number)

    def picture_digests(self) -> Iterator[str]:
        """Yield the SHA-256 of each example's picture, or "" if it has none, without reading the pictures."""
        for shard, size in enumerate(np.diff(self._starts)):
            yield from _picture_digests(_shard_folder(self.root, self.name, shard), size)

    def listings(self) -> Iterator[Listing]:
        """Yield the examples' listings in order, reading a shard at a time."""
        for shard, size in enumerate(np.diff(self._starts)):
            if not size:
                continue
            for record in self._read(shard, _LISTINGS, list(range(size))):
                name, payload_length, captions, *details = msgpack.unpackb(record)
                yield Listing(name, payload_length, captions, details)

    def captions(self) -> Iterator[tuple[str, str]]:
        """Yield each caption's id and text, in order."""
        return (caption for listing in self.listings() for caption in listing.captions.items())

    def check_files(self) -> None:
        """Refuse a split of which a file is missing. Only those who read its pictures need them."""
        self._require(_PAYLOADS, _LISTINGS)

    def check_pictures(self) -> None:
        """Refuse a split of which a file of pictures is missing."""
        self._require(_PICTURES, _PICTURE_DIGESTS)

    def _require(self, *names: str) -> None:
        for shard in range(len(self._starts) - 1):
            for name in names:
                path = _shard_folder(self.root, self.name, shard) / name
                if not path.is_file():
                    raise UserError(f"{path} is missing. Copy the data set again, or prepare it again.")

    def _record(self, name: str, number: int) -> bytes:
        shard = int(self._starts.searchsorted(number, side="right")) - 1
        return self._read(shard, name, [number - int(self._starts[shard])])[0]

    def _read(self, shard: int, name: str, numbers: list[int]) -> list[bytes]:
        try:
            return _reader(self.root, self.name, shard, name, self.fingerprint + self.pictures_fingerprint).read(
                numbers
            )
        except (RuntimeError, IndexError, ValueError) as error:
            path = _shard_folder(self.root, self.name, shard) / name
            raise UserError(f"{path} is damaged ({error}). Copy the data set again, or prepare it again.") from error


class DatasetWriter:
    """A data set in the making. It is built in `partial_folder(out)`, a shard at a time, and then moved to `out`.

    `job` identifies the inputs and settings. Shards left by an interrupted run of the same job are kept.
    """

    def __init__(
        self, out: Path, features: FeatureInfo, job: str, version: int = FIRST_VERSION, *, keep_pictures: bool = False
    ) -> None:
        outputs.require_vacant(out)
        self.folder = partial_folder(out)
        self._out = out.resolve()
        self._features = features
        self._job = job
        self._version = version
        self._keep_pictures = keep_pictures
        if not (self.folder / _JOB).exists():
            outputs.require_vacant(self.folder)
            with outputs.staged(self.folder) as draft:
                files.write_json(draft / _JOB, {"job": job})
        elif files.read_json_object(self.folder / _JOB).get("job") != job:
            raise _other_work(self.folder)

    def write_shard(
        self,
        split: str,
        number: int,
        examples: Iterable[StoredExample],
        skipped: Mapping[str, str] | None = None,
        inputs: Mapping[str, str] | None = None,
    ) -> None:
        """Write one shard. `skipped` says why other examples could not be used, and `inputs` identifies the files.

        Each picture is written as its example arrives. `skipped` is read after the last one, and may grow until then.
        """
        checksum = hashlib.sha256()
        with outputs.staged(_shard_folder(self.folder, split, number)) as draft:
            draft.mkdir()
            examples = _move_pictures(examples, draft) if self._keep_pictures else list(examples)
            contents = {
                _PAYLOADS: [_encode_payload(example) for example in examples],
                _LISTINGS: [_encode_listing(example) for example in examples],
            }
            for name, records in contents.items():
                write_records(draft / name, records, group_size=1)
                for record in records:
                    checksum.update(record)
            summary = {
                "images": len(examples),
                "captions": sum(len(example.captions) for example in examples),
                "sha256": checksum.hexdigest(),
                "skipped": dict(skipped or {}),
            }
            if inputs:
                summary["inputs"] = dict(inputs)
            files.write_json(draft / _SUMMARY, summary | _total_counts(example.counts for example in examples))

    def add_pictures(self, split: str, number: int, pictures: Callable[[list[str]], Iterable[bytes]]) -> None:
        """Complete a shard that was written without pictures. `pictures` gives those of its examples' names."""
        folder = _shard_folder(self.folder, split, number)
        with contextlib.closing(ArrayRecordReader(bytes(folder / _LISTINGS))) as listings:
            names = [msgpack.unpackb(record)[0] for record in listings.read_all()]
        _write_pictures(folder, pictures(names))

    def finish(self, shard_counts: Mapping[str, int], pictures: str | None = None) -> None:
        """Write the manifest and move the data set into place. `pictures` says where the source files can be seen."""
        splits, kept = {}, {}
        for split, count in shard_counts.items():
            summaries = self._summaries(split, count)
            if any(summary["images"] for summary in summaries):
                splits[split] = _split_entry(summaries)
                if self._keep_pictures:
                    kept[split] = self._pictures_entry(split, splits[split]["images_per_shard"])
        manifest = {
            "features": dataclasses.asdict(self._features),
            "images": pictures,
            "splits": splits,
            "job": self._job,
        }
        if kept:
            manifest["kept_pictures"] = kept
        files.write_json(self.folder / MANIFEST, files.format_stamp("dataset", self._version) | manifest)
        # No writer is left by now, so every draft is abandoned.
        for abandoned in [*self.folder.glob(".*"), *self.folder.glob("*/.*"), *self.folder.glob("*/*/.*")]:
            if abandoned.is_dir():
                shutil.rmtree(abandoned)
            abandoned.unlink(missing_ok=True)
        outputs.publish(self.folder, self._out)
        (self._out / _JOB).unlink()

    def has_shard(self, split: str, number: int) -> bool:
        return _shard_folder(self.folder, split, number).exists()

    def is_complete(self, split: str, number: int) -> bool:
        """Return whether a shard is written, with its pictures if the data set keeps them."""
        last_file = _PICTURE_DIGESTS if self._keep_pictures else _SUMMARY
        return (_shard_folder(self.folder, split, number) / last_file).exists()

    def shard_inputs(self, split: str, number: int) -> tuple[Mapping[str, str] | None, float]:
        """Return what `write_shard` was told of a shard's inputs, and when that was."""
        path = _shard_folder(self.folder, split, number) / _SUMMARY
        return files.read_json_object(path).get("inputs"), path.stat().st_mtime

    def skipped(self, shard_counts: Mapping[str, int]) -> dict[str, str]:
        """Return every example that was left out, with the reason, earlier runs included."""
        summaries = [summary for split, count in shard_counts.items() for summary in self._summaries(split, count)]
        return {name: reason for summary in summaries for name, reason in summary["skipped"].items()}

    def discard_shard(self, split: str, number: int) -> None:
        folder = _shard_folder(self.folder, split, number)
        with outputs.new_draft(folder.with_name("discarded")) as draft:  # Half a shard must never be left in place.
            folder.rename(draft)

    def discard_all_shards(self) -> None:
        for path in list(self.folder.iterdir()):
            if path.is_dir():
                shutil.rmtree(path)

    def _summaries(self, split: str, count: int) -> list[dict[str, Any]]:
        return [files.read_json_object(_shard_folder(self.folder, split, n) / _SUMMARY) for n in range(count)]

    def _pictures_entry(self, split: str, shard_sizes: Sequence[int]) -> dict[str, Any]:
        """Return what the manifest says of a split's pictures."""
        count, checksum = 0, hashlib.sha256()
        for number, size in enumerate(shard_sizes):
            for digest in _picture_digests(_shard_folder(self.folder, split, number), size):
                count += bool(digest)
                checksum.update(f"{digest}\n".encode())
        return {"count": count, "fingerprint": checksum.hexdigest()}


def is_prepared(folder: Path) -> bool:
    """Return whether a folder is a finished data set.

    The manifest alone does not tell: Karpathy's annotations are called dataset.json too, and often lie among photos.
    """
    return (folder / MANIFEST).is_file() and any(folder.glob(f"*/00000/{_SUMMARY}"))


def partial_folder(out: Path) -> Path:
    """Return where the unfinished data set lies: `<out>.partial`, or inside `out` if that folder exists."""
    return outputs.work_folder(out, ".partial")


def require_no_other_job(out: Path, job: str) -> None:
    """Refuse `out` unless nothing is there but this job's work, finished or not. Others may be writing it."""
    if _job_in(partial_folder(out) / _JOB) not in (None, job):
        raise _other_work(partial_folder(out))
    try:
        outputs.require_vacant(out)
    except UserError:
        if _job_in(out / MANIFEST) != job:
            raise


def require_known_split(root: object, name: str, splits: Collection[str]) -> None:
    """Refuse a name that is not among the `splits` of the data set at `root`."""
    if name not in splits:
        raise UserError(f"The data set {root} has no split {name!r}. {closest(name, splits)}")


def write_records(path: Path, records: Iterable[bytes], group_size: int) -> None:
    """Write `records` uncompressed. A failure, such as a full disk, is an OSError like that of any other file."""
    writer = ArrayRecordWriter(bytes(path), f"group_size:{group_size},uncompressed")  # As text, it must be UTF-8.
    try:
        for record in records:
            writer.write(record)
        writer.close()
    except (RuntimeError, UnicodeDecodeError) as error:  # The library's message quotes the path, whatever its bytes.
        reason = first_line(error).partition(";")[0]
        raise OSError(0, reason, str(path)) from error


def _read_manifest(root: Path) -> dict[str, Any]:
    if not (root / MANIFEST).is_file():
        unfinished = partial_folder(root).exists()
        remedy = "Its preparation is unfinished: run the same" if unfinished else "Make one with the"
        raise UserError(f"{root} is not a data set: it has no {MANIFEST}. {remedy} `vlp-jax prepare` command.")
    manifest = files.read_json_object(root / MANIFEST)
    if "format" not in manifest:
        raise UserError(f"{root} is not a prepared data set. Make one from it with `vlp-jax prepare`.")
    files.check_format(manifest, "dataset", NEWEST_VERSION, root)
    return manifest


def _encode_payload(example: StoredExample) -> bytes:
    return msgpack.packb(None) if example.payload is None else example.payload.encode()


def _encode_listing(example: StoredExample) -> bytes:
    payload_length = 0 if example.payload is None else len(example.payload)
    return msgpack.packb([example.name, payload_length, dict(example.captions), *example.details])


def _move_pictures(examples: Iterable[StoredExample], shard: Path) -> list[StoredExample]:
    """Write the examples' pictures to a shard's folder, and return the examples without them."""
    remains = []

    def pictures() -> Iterator[bytes]:
        for example in examples:
            remains.append(dataclasses.replace(example, picture=b""))
            yield example.picture

    _write_pictures(shard, pictures())
    return remains


def _write_pictures(shard: Path, pictures: Iterable[bytes]) -> None:
    """Write pictures to a shard's folder one by one, and then their digests."""
    digests = []

    def records() -> Iterator[bytes]:
        for picture in pictures:
            digests.append(hashlib.sha256(picture).hexdigest() if picture else "")
            yield picture

    with outputs.staged(shard / _PICTURES) as draft:
        write_records(draft, records(), group_size=1)
    files.write_json(shard / _PICTURE_DIGESTS, {"sha256": digests})


def _picture_digests(shard: Path, size: int) -> list[str]:
    """Return the digests of the pictures in a shard of `size` examples."""
    digests = files.read_json_object(shard / _PICTURE_DIGESTS).get("sha256")
    if not isinstance(digests, list) or [type(digest) for digest in digests] != [str] * size:
        raise UserError(f"{shard / _PICTURE_DIGESTS} is damaged. Copy the data set again, or prepare it again.")
    return digests


def _split_entry(summaries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return what the manifest says of a split, from the summaries of its shards."""
    checksums = "".join(summary["sha256"] for summary in summaries)
    entry = {
        "images_per_shard": [summary["images"] for summary in summaries],
        "captions": sum(summary["captions"] for summary in summaries),
        "fingerprint": hashlib.sha256(checksums.encode()).hexdigest(),
    }
    counts = ({key: summary[key] for key in summary if key not in _SHARD_KEYS} for summary in summaries)
    return entry | _total_counts(counts)


def _total_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for addend in counts:
        totals.update(addend)
    return dict(totals)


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
    if name and Path(name).is_absolute() and os.path.isdir(name):  # noqa: PTH112 - never raises
        return Path(name)
    return None


def _shard_folder(root: Path, split: str, number: int) -> Path:
    return root / split / f"{number:05d}"


@functools.lru_cache(_OPEN_SHARDS)
def _reader(root: Path, split: str, shard: int, name: str, fingerprint: str) -> ArrayRecordReader:
    del fingerprint  # Only part of the cache key: another data set may later stand at the same path.
    path = bytes(_shard_folder(root, split, shard) / name)  # As text, it would have to be UTF-8.
    return ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
