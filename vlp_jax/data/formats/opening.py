"""Opens a file or a folder as a source, and tells which kind of data it holds.

A folder has a file for each split, shards, img2dataset's files, sidecars or metadata, and the first of those counts.
A sidecar is a file of texts that is named after the picture or video that they are about, as dog.txt is after dog.jpg.
A folder with none of them may have Karpathy's dataset.json.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.formats.entries import SPLITS, is_blank, split_name
from vlp_jax.data.formats.fields import (
    DEFAULT_COLUMNS,
    FILE_NAMES,
    IDIOM_NAMES,
    VIDEO_NAMES,
    Columns,
    FormatError,
    Record,
    UnusableRowError,
    find_roles,
    matching_names,
    name_key,
)
from vlp_jax.data.formats.hub_folders import read_img2dataset, read_metadata, read_parquet_tables
from vlp_jax.data.formats.paths import IMAGE_FILE, SHARD_FILE, VIDEO_FILE, FileList, files_below, is_pattern, list_files
from vlp_jax.data.formats.reading import decode_file, read_file
from vlp_jax.data.formats.shard_set import find_shards
from vlp_jax.data.formats.source import CODED_LABEL, SPLIT_WORD, RecordSource
from vlp_jax.data.store import is_prepared
from vlp_jax.errors import UserError

SIDECAR_FORMAT = "texts beside their files"  # the `format` of a source of sidecars
_KARPATHY_FILE = "dataset.json"

# The suffixes of a split's file and of a video's sidecar, in order of preference.
SPLIT_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx")
_TRANSCRIPT_SUFFIXES = (".vtt", ".srt", ".json", ".csv", ".tsv", ".xlsx", ".txt")
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){SPLIT_WORD}([ab]|set|data)?(?![a-z])", re.IGNORECASE)
_LANGUAGE_SUFFIX = re.compile(r"\.[a-z]{2,4}\d?(?:[-_]\w+)*$")  # the .en of cows.en.srt, or the .mp4 of cows.mp4.srt
_TIMED_LINE = re.compile(r"\W*(\d+:\d\d|\d[\d.]*s?(\s*(-+>?|[\t,])\s*\d[\d.]*s?[\t,\]:]|\s+\d+\.\d+\s))")

# The names of fields that tell a kind of data.
_PICTURE_NAMES = "(image|img|photo|picture)(path|file|filename|name|id)?"
_POST_NAMES = "words tweet aspects? opinions? sentiment polarity sentimentlabel emotionlabel anp"
_CAPTIONS = "captions? sentences raw"
_POST_LABELS = ("pos", "neg", "neu", "[{")  # How their values begin.
_SAMPLED_RECORDS = 100


def open_source(
    path: Path, columns: Columns = DEFAULT_COLUMNS, encoding: str | None = None, videos: Path | None = None
) -> RecordSource:
    """Return the records of a file, a folder or a glob. `videos` is where its videos or pictures are, if apart."""
    if path.is_file() and VIDEO_FILE.search(path.name):
        raise UserError(f"{path} is a video. Give its transcript, a file of captions, or a folder that holds both.")
    if not path.is_dir() and not is_pattern(path) and not (path.is_file() and SHARD_FILE.search(path.name)):
        return read_file(path, columns, encoding)
    if path.is_dir() and (files_by_split := split_files(path)):
        _refuse_further_splits(path)
        return read_split_files(path, files_by_split, columns, encoding)
    listed = list_files(path)
    if not videos and (shards := find_shards(listed, columns, encoding)):
        return shards.as_source(str(path), columns)
    if downloads := read_img2dataset(listed, columns, encoding):
        return downloads
    if described := _read_sidecars_or_metadata(listed, videos, columns, encoding):
        return described
    if is_prepared(path):
        raise UserError(f"{path} is a prepared data set already. Give the captions that it was made from.")
    if (path / _KARPATHY_FILE).is_file():
        return read_file(path / _KARPATHY_FILE, columns, encoding)
    if not videos and (shards := find_shards(listed, columns, encoding, despite_photos=True)):
        return shards.as_source(str(path), columns)
    if tables := read_parquet_tables(listed, columns):
        return tables
    if archives := [name for name in listed.names if SHARD_FILE.search(name)]:
        fault = "is read only without --images. Omit that" if videos else "is no shard of pictures. Give one that is"
        raise UserError(f"{listed.root / archives[0]} {fault}, or give a file of captions.")
    raise UserError(
        f"{path} has no train.json, metadata.csv or shards, and no texts that are named as a picture or video is, "
        "such as a.txt for a.jpg or cows.en.srt for cows.mp4. Give a file of captions, and unpack any zip files. "
        "If it has two or more subfolders of pictures, one for each class, give --kind questions."
    )


# A folder with a file for each split.


def split_files(folder: Path) -> dict[str, Path]:
    """Return a folder's train.json, dev.json and their like, by split. JSON is preferred to the same in CSV."""
    files_by_split: dict[str, Path] = {}
    for suffix in SPLIT_SUFFIXES:
        for file in sorted(file for file in folder.iterdir() if file.suffix.lower() == suffix and file.is_file()):
            split = split_name(file.stem)
            if split not in SPLITS:
                continue
            first = files_by_split.setdefault(split, file)
            if first.stem.lower() != file.stem.lower():
                raise UserError(f"{first} and {file.name} are both the {split} split. Join them, or move one away.")
            if first != file:
                log.warning("%s is not read, because %s is the %s split.", file, first.name, split)
    return {split: files_by_split[split] for split in SPLITS if split in files_by_split}


def _refuse_further_splits(folder: Path) -> None:
    for file in sorted(file for file in folder.glob("[!.~]*") if file.suffix.lower() in SPLIT_SUFFIXES):
        if _SPLIT_IN_NAME.search(file.stem) and split_name(file.stem) not in SPLITS:
            raise UserError(f"{file} looks like a split. Call it train, val or test, or move it away.")


def read_split_files(
    folder: Path, files_by_split: dict[str, Path], columns: Columns, encoding: str | None
) -> RecordSource:
    """Join the files' records, each with its file's split. Only in a folder's one file may a record name another."""
    sources = {split: read_file(file, columns, encoding) for split, file in files_by_split.items()}
    records = []
    for file_split, source in sources.items():
        for place, values, fault in source.records:
            field = find_roles(tuple(values), "texts", columns).get("split", [""])[0]
            stated = split_name(str(values.get(field) or ""))
            if len(sources) > 1 and stated in SPLITS and not file_split.startswith(stated):
                raise UserError(
                    f"{place}: its {field} is {stated}, unlike its file's name. Move it, or delete that field."
                )
            split = stated if stated and len(sources) == 1 else file_split
            records.append(Record(place, {**values, columns.split or "split": split}, fault))
    formats = ", ".join(dict.fromkeys(source.format for source in sources.values()))
    return RecordSource(str(folder), folder, f"a file for each split: {formats}", records, columns)


# A folder of sidecars.


def _read_sidecars_or_metadata(
    listed: FileList, media_folder: Path | None, columns: Columns, encoding: str | None
) -> RecordSource | None:
    """Return the sidecars' records, unless most files lack a sidecar and there is metadata."""
    sidecars = _read_sidecars(listed, media_folder, columns, encoding)
    if sidecars and 2 * sum(not record.fault for record in sidecars.records) > len(sidecars.records):
        return sidecars
    return read_metadata(listed, columns, encoding) or sidecars


def _read_sidecars(
    listed: FileList, media_folder: Path | None, columns: Columns, encoding: str | None
) -> RecordSource | None:
    """Return the records of the videos' sidecars or of the pictures', whichever are more, or None if there are none."""
    folder, names = listed
    media_names = files_below(media_folder) if media_folder else names
    videos = [name for name in media_names if VIDEO_FILE.search(name)]
    pictures = [name for name in media_names if IMAGE_FILE.search(name)]
    video_sidecars = _match_sidecars(videos, names, _TRANSCRIPT_SUFFIXES)
    picture_sidecars = _match_sidecars(pictures, names, (".txt",))
    if len(video_sidecars) > len(picture_sidecars):
        media, sidecars = videos, video_sidecars
    else:
        media, sidecars = pictures, picture_sidecars
    if not sidecars:
        return None

    without_sidecar = [name for name in media if name not in sidecars]
    records = [Record(name, {}, UnusableRowError("no file of texts has its name")) for name in without_sidecar]
    for name, sidecar in sorted(sidecars.items()):
        try:
            records += _sidecar_records(name, folder / sidecar, columns, encoding)
        except UserError as error:  # Among many files, a bad one counts as a bad row.
            records.append(Record(name, {}, FormatError(str(error))))
    return RecordSource(str(folder), folder, SIDECAR_FORMAT, records, dataclasses.replace(columns, image=None))


def _sidecar_records(media_name: str, sidecar: Path, columns: Columns, encoding: str | None) -> list[Record]:
    """Return a sidecar's records, each with the name of its picture or video.

    A .txt file has a caption on each line. Of any other file only the timed texts count, as the rest is metadata.
    """
    is_video = VIDEO_FILE.search(media_name) and not IMAGE_FILE.search(media_name)  # A GIF may be either.
    media_field = {"video" if is_video else "filename": media_name}
    if sidecar.suffix.lower() == ".txt":
        lines = decode_file(sidecar, encoding).strip().split("\n")
        if is_video and sum(1 for line in lines if _TIMED_LINE.match(line)) > len(lines) / 8:
            raise UserError(f"{sidecar} has times. Save it as .srt, or as .csv with the header start,end,text.")
        return [Record(str(sidecar), media_field | {"caption": lines})]

    records = []
    for record in read_file(sidecar, columns, encoding).records:
        is_timed = find_roles(tuple(record.values), "clips", columns).keys() & {"start", "span"}
        if is_timed or record.fault:
            records.append(record._replace(values={**media_field, **record.values}))
    return records or [Record(str(sidecar), {}, UnusableRowError("no timed texts"))]


def video_beside(path: Path, videos: Path | None = None) -> str | None:
    """Return the name of the video whose sidecar `path` may be. It is looked for in `videos`, or else beside `path`."""
    folder = videos or path.parent
    names = sorted(file.name for file in folder.glob("*") if VIDEO_FILE.search(file.name))
    return next(iter(_match_sidecars(names, [path.name], (path.suffix.lower(),))), None)


def _match_sidecars(media: list[str], names: list[str], suffixes: tuple[str, ...]) -> dict[str, str]:
    """Return the sidecar among `names` of each picture or video that has one.

    Of several, the one with the earliest of `suffixes` is taken, and then the one with the shortest name.
    """
    media_by_stem = {_stem(name): name for name in reversed(media)}  # Of two with one stem, the first stays.
    sidecars: dict[str, str] = {}
    for suffix in suffixes:
        for name in sorted((name for name in names if name.lower().endswith(suffix)), key=len):
            stem = _stem(name)
            if media_name := media_by_stem.get(stem) or media_by_stem.get(_LANGUAGE_SUFFIX.sub("", stem)):
                sidecars.setdefault(media_name, name)
    return sidecars


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().rpartition(".")[0]


# The kind of data.


def detect_kind(source: RecordSource) -> str:
    """Tell the kinds of data apart, by the names of the fields and by the first records' values."""
    names = source.names()
    sample = [record.values for record in source.records if not record.fault][:_SAMPLED_RECORDS]
    has_picture_field = source.pictures or (not source.columns.image and matching_names(names, _PICTURE_NAMES))
    if _looks_like_idioms(names, source.columns):
        return "idioms"
    if not has_picture_field and _looks_like_clips(names, sample, source.columns):
        return "clips"
    if _looks_like_questions(source, names, sample):
        return "questions"
    if _looks_like_posts(names, sample, source.columns):
        return "posts"
    if not has_picture_field and matching_names(names, VIDEO_NAMES):
        return "clips"
    return "captions"


def _looks_like_idioms(names: tuple[str, ...], columns: Columns) -> bool:
    """Return whether the records name no picture, and have idioms or labelled phrases."""
    if "image" in find_roles(names, "posts", columns):
        return False
    has_labels = find_roles(names, "idioms", columns).keys() & {"sentiment", "emotion"}
    has_labelled_phrases = has_labels and matching_names(names, "expression phrase word")
    return bool(has_labelled_phrases or matching_names(names, IDIOM_NAMES))


def _looks_like_clips(names: tuple[str, ...], sample: Sequence[Mapping[str, Any]], columns: Columns) -> bool:
    """Return whether the records name more videos than pictures, or have times and neither pictures nor labels."""
    roles = find_roles(names, "clips", columns)
    files = [str(values.get(roles["image"][0])) for values in sample] if "image" in roles else []
    pictures = [name for name in files if IMAGE_FILE.search(name)]
    videos = [name for name in files if VIDEO_FILE.search(name) and "://" not in name]
    if len(videos) > len(pictures):
        return True
    if pictures or find_roles(names, "posts", columns).keys() & {"aspects", "sentiment"}:
        return False
    has_bounds = "start" in roles and ("end" in roles or "duration" in roles)
    has_pairs = any(isinstance(values.get(name), list) for name in roles.get("span", ()) for values in sample)
    return has_bounds or has_pairs or bool(matching_names(names, "timestamps segment"))


def _looks_like_questions(source: RecordSource, names: tuple[str, ...], sample: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the records have pictures with questions or labels, and would not do as captions or posts."""
    columns = source.columns
    roles = find_roles(names, "questions", columns)
    has_pictures = columns.image or "second image" in roles or matching_names(names, f"{FILE_NAMES} flickr30kid")
    if not has_pictures and not ("image" in roles and "answer" in roles):
        return False
    if matching_names(names, f"{_CAPTIONS} {_POST_NAMES}"):
        return "second image" in roles and "label" in roles
    caption_roles = find_roles(names, "captions", columns)
    may_be_captions = "image" in caption_roles and "text" in caption_roles
    if "answer" in roles or matching_names(roles.get("text", ()), "question"):
        has_both = "answer" in roles and matching_names(names, "question") and not columns.caption
        return bool(has_both) or not may_be_captions
    if "label" not in roles:
        return False
    if "second image" in roles:
        return True
    field = roles["label"][0]
    cells = (record.values.get(field) for record in source.records)  # All of them, since a file may be sorted by it.
    labels = [str(cell).strip().lower() for cell in cells if cell is not None and not is_blank(str(cell))]
    if _looks_like_posts(names, sample, columns):  # "neutral" may as well stand beside "entailment".
        return sum(not label.startswith(_POST_LABELS) for label in labels) > len(labels) / 10
    if not may_be_captions:
        return True
    codes = [label for label in labels if re.fullmatch(CODED_LABEL, label)]  # Captions may not have such a field.
    return name_key(field) == "label" and len(set(codes)) > 1 and len(codes) > 0.9 * len(labels)


def _looks_like_posts(names: tuple[str, ...], sample: Sequence[Mapping[str, Any]], columns: Columns) -> bool:
    """Return whether the records have texts that are not called captions, and the fields or labels of posts."""
    roles = find_roles(names, "posts", columns)
    if not roles.keys() & {"text", "words"} or matching_names(names, _CAPTIONS):
        return False
    if matching_names(names, _POST_NAMES):
        return True
    labels = [str(values.get(name)).lower() for name in matching_names(names, "labels?") for values in sample]
    has_polarities_or_spans = any(label.startswith(_POST_LABELS) for label in labels)
    return has_polarities_or_spans or (bool(labels) and "image" not in roles)
