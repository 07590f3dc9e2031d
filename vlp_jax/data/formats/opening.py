"""Opens a file or a folder as a source, and tells which kind of data it holds."""

import dataclasses
import re
import unicodedata
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.formats import fields
from vlp_jax.data.formats.decoding import read_text
from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.formats.fields import Columns, FormatError, LeftOut, Record, find_keys, named
from vlp_jax.data.formats.folder import IMAGE_FILE, VIDEO_FILE, files_below
from vlp_jax.data.formats.reading import USUAL, read_file
from vlp_jax.data.formats.source import SPLIT_WORD, RecordSource
from vlp_jax.errors import UserError

_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx")  # in order of preference
_BESIDE_VIDEOS = (".vtt", ".srt", ".json", ".csv", ".tsv", ".xlsx", ".txt")
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){SPLIT_WORD}([ab]|set|data)?(?![a-z])", re.IGNORECASE)
_TIMED_LINE = re.compile(r"\W*(\d+:\d\d|\d[\d.]*s?(\s*(-+>?|[\t,])\s*\d[\d.]*s?[\t,\]:]|\s+\d+\.\d+\s))")
_POST_NAMES = "words tweet aspects? opinions? sentiment polarity sentimentlabel emotionlabel anp"


def open_source(
    path: Path, columns: Columns = USUAL, encoding: str | None = None, videos: Path | None = None
) -> RecordSource:
    """Returns the records of a file, or of a folder with a file for each split, picture or video."""
    if path.is_file() and VIDEO_FILE.search(path.name):
        raise UserError(f"{path} is a video. Give its transcript, a file of captions, or a folder that holds both.")
    if not path.is_dir():
        return read_file(path, columns, encoding)
    if found := split_files(path):
        return _joined_splits(path, found, columns, encoding)
    names = files_below(path)
    media = files_below(videos) if videos else names
    films = [name for name in media if VIDEO_FILE.search(name)]
    pictures = [name for name in media if IMAGE_FILE.search(name)]
    of_films, of_pictures = _files_beside(films, names, _BESIDE_VIDEOS), _files_beside(pictures, names, (".txt",))
    if not of_films and not of_pictures:
        raise UserError(
            f"{path} has no train.json or the like, and no texts that are named as a picture or video is, such as "
            "a.txt for a.jpg or cows.en.srt for cows.mp4. Give a file of captions."
        )
    media, beside = (films, of_films) if len(of_films) > len(of_pictures) else (pictures, of_pictures)
    records = [Record(name, {}, LeftOut("no file of texts has its name")) for name in media if name not in beside]
    for name, file in sorted(beside.items()):
        records += _texts_beside(name, path / file, columns, encoding)
    return RecordSource(str(path), path, "texts beside their files", records, dataclasses.replace(columns, image=None))


def split_files(folder: Path) -> dict[str, Path]:
    """Returns train.json, dev.json and their like, by split. Of several for one split, JSON is preferred."""
    found: dict[str, Path] = {}
    for suffix in _TABLES:
        for file in sorted(file for file in folder.iterdir() if file.suffix.lower() == suffix and file.is_file()):
            if (name := split_name(file.stem)) in SPLITS and (first := found.setdefault(name, file)) != file:
                if first.stem.lower() != file.stem.lower():
                    raise UserError(f"{first} and {file.name} are both the {name} split. Join them, or move one away.")
                log.warning("%s is not read, because %s is the %s split.", file, first.name, name)
    return {name: found[name] for name in SPLITS if name in found}


def video_beside(path: Path, videos: Path | None = None) -> str | None:
    """Returns the name of the video whose transcript `path` may be."""
    names = sorted(file.name for file in (videos or path.parent).glob("*") if VIDEO_FILE.search(file.name))
    return next(iter(_files_beside(names, [path.name], (path.suffix.lower(),))), None)


def kind_of(source: RecordSource) -> str:
    """Tells idioms, clips, posts and captions apart, by the names of the fields and by the files that they name."""
    names, sample = source.names(), [record.values for record in source.records if not record.fault][:100]
    idiom, clip, post = (find_keys(names, kind, source.columns) for kind in ("idioms", "clips", "posts"))
    pictured = not source.columns.image and named(names, "(image|img|photo|picture)(path|file|filename|name|id)?")
    labelled = named(names, "expression phrase word") and idiom.keys() & {"sentiment", "emotion"}
    if "image" not in post and (labelled or named(names, fields.CERTAIN_IDIOM)):
        return "idioms"
    files = [str(values.get(clip["image"][0])) for values in sample] if "image" in clip else []
    photos = sum(bool(IMAGE_FILE.search(name)) for name in files)
    videos = sum(bool(VIDEO_FILE.search(name)) and "://" not in name for name in files)
    bounded = "start" in clip and clip.keys() & {"end", "duration"}
    paired = any(isinstance(values.get(name), list) for name in clip.get("span", ()) for values in sample)
    timed = bounded or paired or named(names, "timestamps segment")
    if not pictured and (videos > photos or (timed and not photos and not post.keys() & {"aspects", "sentiment"})):
        return "clips"
    labels = [str(values.get(name)).lower() for name in named(names, "labels?") for values in sample]
    telling = named(names, _POST_NAMES) or any(label.startswith(("pos", "neg", "neu", "[{")) for label in labels)
    could_be_posts = post.keys() & {"text", "words"} and not named(names, "captions? sentences raw")
    if could_be_posts and (telling or (labels and "image" not in post)):
        return "posts"
    return "clips" if not pictured and named(names, fields.VIDEO) else "captions"


def _joined_splits(folder: Path, found: dict[str, Path], columns: Columns, encoding: str | None) -> RecordSource:
    """A record takes its file's split. Only in a folder's one file may it name another."""
    for file in sorted(file for file in folder.glob("[!.~]*") if file.suffix.lower() in _TABLES):
        if _SPLIT_IN_NAME.search(file.stem) and split_name(file.stem) not in SPLITS:
            raise UserError(f"{file} looks like a split. Call it train, val or test, or move it away.")
    parts, records = {split: read_file(file, columns, encoding) for split, file in found.items()}, []
    for split, part in parts.items():
        for place, values, fault in part.records:
            key = find_keys(tuple(values), "texts", columns).get("split", [""])[0]
            own = split_name(str(values.get(key) or ""))
            if len(parts) > 1 and own in SPLITS and own != split:
                raise UserError(f"{place}: its {key} is {own}, unlike its file's name. Move it, or delete that field.")
            chosen = own if own and len(parts) == 1 else split
            records.append(Record(place, {**values, columns.split or "split": chosen}, fault))
    formats = ", ".join(dict.fromkeys(part.format for part in parts.values()))
    return RecordSource(str(folder), folder, f"a file for each split: {formats}", records, columns)


def _files_beside(media: list[str], names: list[str], suffixes: tuple[str, ...]) -> dict[str, str]:
    """Returns the file of texts of each picture or video that has one, such as cows.en.vtt for cows.mp4."""

    def stem(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold().rpartition(".")[0]

    by_stem, found = {stem(name): name for name in reversed(media)}, dict[str, str]()
    for suffix in suffixes:
        for name in sorted((name for name in names if name.lower().endswith(suffix)), key=len):
            stems = [stem(name), re.sub(r"\.[a-z]{2,4}\d?(?:[-_]\w+)*$", "", stem(name))]
            if owner := next((by_stem[one] for one in stems if one in by_stem), None):
                found.setdefault(owner, name)
    return found


def _texts_beside(owner: str, file: Path, columns: Columns, encoding: str | None) -> list[Record]:
    """A text file has a caption on each line. Of other files only the timed texts count: the rest is metadata."""
    shared = {"video" if VIDEO_FILE.search(owner) and not IMAGE_FILE.search(owner) else "filename": owner}
    try:
        if file.suffix.lower() == ".txt":
            lines = read_text(file, encoding).strip().split("\n")
            if "video" in shared and sum(bool(_TIMED_LINE.match(line)) for line in lines) > len(lines) / 8:
                raise UserError(f"{file} has times. Save it as .srt, or as .csv with the header start,end,text.")
            return [Record(str(file), shared | {"caption": lines})]
        records = read_file(file, columns, encoding).records
    except UserError as error:
        return [Record(owner, {}, FormatError(str(error)))]
    timed = [r for r in records if r.fault or find_keys(tuple(r.values), "clips", columns).keys() & {"start", "span"}]
    found = [record._replace(values={**shared, **record.values}) for record in timed]
    return found or [Record(str(file), {}, LeftOut("no timed texts"))]
