"""Opens the files of public question data sets as they are published, and finds their pictures.

VQA has a file of questions and a file of annotations for each split. Others have one file for each, with a name such
as trainset.json or snli_ve_dev.jsonl. `formats/layouts.py` has the records of GQA and NLVR2. Pictures to classify
often come with no such file, but in a folder for each class.
"""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.formats.entries import SPLITS, id_key, split_name
from vlp_jax.data.formats.fields import Columns, FormatError, Record, UnusableRowError, name_key
from vlp_jax.data.formats.hub_folders import METADATA_FILE
from vlp_jax.data.formats.opening import SPLIT_SUFFIXES, open_source, read_split_files
from vlp_jax.data.formats.paths import IMAGE_FILE, MediaFolder, files_below
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.errors import UserError

_HEAD_BYTES = 2**16  # So much of a file is read to tell what it holds.
# A key of JSON, or a word in a table's first line, that tells questions, SNLI-VE or NLVR2.
_QUESTION_FIELD = re.compile(r'"(question|flickr30k_id|left_url)"\s*:|\A[^\n{]*\bquestion\b', re.IGNORECASE)
_SPLIT_IN_NAME = re.compile(
    r"(?<![a-z])(?P<split>test[-_]?dev|(?:train|test)(?:ing)?|val(?:id|idation)?|dev)(?:set|data)?"
    r"(?P<part>\d(?!\d)|[-_](?:un)?seen)?(?![a-z])"
)
_VQA_FILE_WORDS = re.compile("questions?|annotations?|openended")  # The two files of a split differ in these alone.
_COCO_PART = re.compile(r"(train|val|test)(?:-dev)?(\d{4})")
# Names that no other picture has. The group is the part that a copy's name keeps: COCO 2017 has the number alone.
_UNIQUE_NAME = re.compile(r"(?:\w+_)?(\d{12}|(?:train|dev|test\d)-\d+-\d+-img[01])\.(?:jpg|png)")


def is_published(path: Path) -> bool:
    """Return whether `path` is one of VQA's files, or a folder with those, with other questions or with classes."""
    if not path.is_dir():
        return path.is_file() and bool(_vqa_list(path))
    if _vqa_files(path) or any(_QUESTION_FIELD.search(_head(file)) for file in _split_files(path)[:3]):
        return True
    return _has_classes_in_splits(path)


def open_questions(path: Path, columns: Columns, encoding: str | None, images: Path | None) -> RecordSource:
    """Return the records of a file or folder of questions."""
    if pairs := _vqa_pairs(path):
        records = [record for questions, annotations in pairs for record in _vqa_records(questions, annotations)]
        return RecordSource(str(path), path, "JSON, VQA", records, columns)
    if path.is_dir() and (split_files := _split_files(path)):
        return read_split_files(path, _by_split(split_files), columns, encoding)
    if path.is_dir() and (records := _class_records(path)):
        return RecordSource(str(path), path, "a folder for each class", records, columns)
    return open_source(path, columns, encoding, images)


def _head(file: Path) -> str:
    """Return the start of a file as text, or "" if it cannot be read."""
    try:
        with file.open("rb") as stream:
            data = stream.read(_HEAD_BYTES)
    except OSError:
        return ""
    return data.decode(json.detect_encoding(data), errors="ignore")


# A file for each split.


def split_in_name(file: Path) -> str:
    """Return the split that a file's name mentions, such as "train", "test-dev" or "test1", or else ""."""
    match = _SPLIT_IN_NAME.search(file.stem.lower())
    if not match:
        return ""
    split = "test-dev" if match["split"].endswith("dev") and "test" in match["split"] else split_name(match["split"])
    return split + (match["part"] or "")


def _split_files(folder: Path) -> list[Path]:
    """Return a folder's files that are named after a split, those of the preferred formats first."""
    named = [file for file in sorted(folder.glob("[!.~]*")) if split_in_name(file)]
    return [file for suffix in SPLIT_SUFFIXES for file in named if file.suffix.lower() == suffix and file.is_file()]


def _by_split(split_files: list[Path]) -> dict[str, Path]:
    """Return each split's file. Of two that differ in their suffix alone, that is the first."""
    by_split: dict[str, Path] = {}
    for file in split_files:
        split = split_in_name(file)
        first = by_split.setdefault(split, file)
        if first.stem.lower() != file.stem.lower():
            raise UserError(f"{first} and {file.name} are both the {split} split. Join them, or move one away.")
        if first != file:
            log.warning("%s is not read, because %s is the %s split.", file, first.name, split)
    return by_split


# A folder for each class.


def _class_records(folder: Path) -> list[Record]:
    """Return a record for each picture such as cat/1.jpg or train/cat/1.jpg, or none if there are not two classes."""
    names = files_below(folder)
    if any(map(METADATA_FILE.search, names)):
        return []
    subfolders = {name: name.split("/")[:-1] for name in names if IMAGE_FILE.search(name)}
    nested = {name: parts for name, parts in subfolders.items() if parts}
    if all(parts[0] == "data" and parts[1:] for parts in nested.values()):  # The hub's usual folder is no class.
        subfolders |= {name: parts[1:] for name, parts in nested.items()}
    has_splits = all(split_name(parts[0]) in SPLITS for parts in subfolders.values() if parts)
    roles = ("split", "label") if has_splits else ("label",)
    records = [
        Record(str(folder / name), {"image": name} | dict(zip(roles, parts, strict=False)))
        if parts or not has_splits
        else Record(str(folder / name), {}, UnusableRowError("it is in no split's folder"))
        for name, parts in subfolders.items()
    ]
    classes = {record.values.get("label") for record in records} - {None}
    return records if len(classes) > 1 else []


def _has_classes_in_splits(folder: Path) -> bool:
    """Return whether a folder is like the hub's train/cat/1.jpg, with no file of texts that could say otherwise."""
    if not any(split_name(child.name) in SPLITS for child in (*folder.glob("*"), *folder.glob("data/*"))):
        return False
    if any(name.lower().endswith((".txt", *SPLIT_SUFFIXES)) for name in files_below(folder)):
        return False
    return any("split" in record.values for record in _class_records(folder))


# VQA's two files for each split.


def _vqa_list(file: Path) -> str:
    """Return "questions" or "annotations" for one of VQA's files, after the list that it holds, and else ""."""
    head = _head(file)
    keys = set(re.findall(r'"(\w+)"\s*:', head))
    if not head.lstrip().startswith("{") or not keys >= {"question_id", "image_id"}:
        return ""
    if "questions" in keys and keys.isdisjoint({"answer", "answers", "label"}):
        return "questions"
    return "annotations" if keys >= {"annotations", "answers"} and "question" not in keys else ""


def _vqa_files(folder: Path) -> dict[Path, str]:
    """Return VQA's files in a folder and in its Questions/ and Annotations/, each with the list that it holds."""
    found = [*folder.glob("[!.]*.json"), *folder.glob("[Qq]uestions/*.json"), *folder.glob("[Aa]nnotations/*.json")]
    named = [file for file in sorted(found) if _VQA_FILE_WORDS.search(file.stem.lower())]
    return {file: held for file in named if (held := _vqa_list(file))}


def _vqa_pairs(path: Path) -> list[tuple[Path, Path | None]]:
    """Return each file of questions with its annotations, if it has any: a folder's, or the pair that `path` is in."""
    if path.is_dir():
        found = _vqa_files(path)
    elif path.is_file() and (held := _vqa_list(path)):
        home = path.parent
        if home.absolute().name.lower() in ("questions", "annotations"):
            home = home.absolute().parent
        partners = {file: other for file, other in _vqa_files(home).items() if other != held}
        found = {path: held} | {file: other for file, other in partners.items() if _pair_key(file) == _pair_key(path)}
    else:
        return []

    questions = {_pair_key(file): file for file, held in found.items() if held == "questions"}
    annotations = {_pair_key(file): file for file, held in found.items() if held == "annotations"}
    for key, file in annotations.items():
        if key not in questions:
            raise UserError(
                f"{file} has VQA's answers, but no questions. Put their file beside it, "
                "under the same name with `questions` for `annotations`."
            )
    return [(file, annotations.get(key)) for key, file in questions.items()]


def _pair_key(file: Path) -> str:
    return _VQA_FILE_WORDS.sub("", name_key(file.stem))


def _vqa_records(questions_file: Path, annotations_file: Path | None) -> Iterator[Record]:
    """Yield each question with the answers of the same id, and with its picture's name."""
    document = files.read_json_object(questions_file, huge=True)
    subtype = str(document.get("data_subtype") or questions_file.stem)
    split = split_in_name(Path(subtype))
    if annotations_file is None and not split.startswith("test"):
        raise UserError(
            f"{questions_file} has VQA's questions, but no answers. Put their file beside it, "
            "under the same name with `annotations` for `questions`."
        )
    annotations = _annotations_by_id(annotations_file) if annotations_file else {}
    for number, question in enumerate(_objects(questions_file, document, "questions"), 1):
        place = f"{questions_file}, questions entry {number}"
        question_id = id_key(question.get("question_id"))
        if annotations_file and question_id not in annotations:
            fault = FormatError(f"{annotations_file.name} lacks the question {question_id}. Give files of one split.")
            yield Record(place, {}, fault)
            continue
        image = _picture_name(question.get("image_id"), subtype, document.get("data_type"))
        values = {"question_id": question.get("question_id"), "image_id": image, "question": question.get("question")}
        yield Record(place, values | annotations.get(question_id, {}) | {"split": split})


def _annotations_by_id(file: Path) -> dict[str, dict[str, Any]]:
    document = files.read_json(file, _vote_or_object)
    return {
        id_key(entry.get("question_id")): {"answers": entry.get("answers"), "answer_type": entry.get("answer_type")}
        for entry in _objects(file, document, "annotations")
    }


def _vote_or_object(pairs: list[tuple[str, Any]]) -> Any:
    """Make a JSON object, but keep only the text of a vote. The training split has over four million."""
    fields = dict(pairs)
    return fields["answer"] if "answer" in fields and "answer_id" in fields else fields


def _objects(file: Path, document: Any, key: str) -> list[dict[str, Any]]:
    """Return the list of objects under a key of a file's document."""
    entries = document.get(key) if isinstance(document, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f'{file}: "{key}" must be a list of objects. Repair it, or download the file again.')
    return entries


def _picture_name(image_id: Any, subtype: str, data_type: Any) -> Any:
    """Return the name of a picture of COCO or of VQA's abstract scenes. Any other is named by its id."""
    part = _COCO_PART.search(subtype)
    if not part or not id_key(image_id).isdecimal():
        return image_id
    stem = f"{part[1]}{part[2]}_{id_key(image_id).zfill(12)}"
    return f"{data_type}_{stem}.png" if str(data_type).startswith("abstract") else f"COCO_{stem}.jpg"


# Pictures.


class PublishedPictures:
    """A folder of pictures in which those of COCO and NLVR2 are found at any depth, as their archives unpack."""

    def __init__(self, folder: MediaFolder) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return str(self._folder)

    def has(self, name: str) -> bool:
        return self._folder.has(self._path(name))

    def file(self, name: str) -> Path:
        return self._folder.file(self._path(name))

    def _path(self, name: str) -> str:
        if not _UNIQUE_NAME.fullmatch(name) or self._folder.has(name):
            return name
        return self._paths.get(name) or self._paths.get(_UNIQUE_NAME.sub(r"\1", name), name)

    @functools.cached_property
    def _paths(self) -> dict[str, str]:
        """Each such picture's path in the folder, by its name. One that is named by its number alone has that."""
        paths = {}
        for path in files_below(Path(str(self._folder))):
            name = path.rpartition("/")[2]
            if match := _UNIQUE_NAME.fullmatch(name):
                paths[match[1] if match.start(1) == 0 else name] = path
        return paths
