"""Finds out which idioms there are, with their ids, labels and splits.

A lexicon is a table of idioms and their labels, such as CALO (Chinese) or SLIDE (English). By itself it gives the whole
inventory. In the original's `annotations` folder, lists beside it give the ids and the splits.
"""

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.formats.fields import (
    BLANKS,
    DEFAULT_COLUMNS,
    Columns,
    Fields,
    FormatError,
    UnusableRowError,
    find_roles,
    name_key,
    parse_literal,
)
from vlp_jax.data.formats.opening import detect_kind, open_source, split_files
from vlp_jax.data.formats.reading import decode_file, read_file
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.idioms.idiom import CLASSES, EMOTION, SENTIMENT, UNLABELLED, Idiom, Project
from vlp_jax.data.idioms.reading import checked_idiom, clean_text, idiom_key, mostly_chinese
from vlp_jax.errors import UserError, some

# The files in the original's folders.
SLIDE_LEXICON = "idiomLexicon.tsv"
_CHID_IDIOMS = "idiomList.txt"
_SPLIT_LISTS = {"train": "train.json", "val": "dev.json", "test": "test.json", UNLABELLED: "unlabelled.json"}
_PASSAGE_FILES = {"calo": ("data.jsonl", "extra.jsonl"), "slide": ("data.json",)}

_LEXICON_SUFFIXES = (".xlsx", ".tsv", ".csv")
_ROLE_OF_HEAD = {EMOTION: "emotion", SENTIMENT: "sentiment"}
_DROPPED_LABEL = "inappropriate"  # SLIDE's label for what its annotators would not judge
# The traditional characters in the names of CALO's classes, and their simplified forms.
_TO_SIMPLIFIED = str.maketrans("義貶樂讚揚愛願憤傷懼煩悶惡責懷驚", "义贬乐赞扬爱愿愤伤惧烦闷恶责怀惊")


@dataclasses.dataclass(frozen=True)
class Inventory:
    """The idioms of a project, each once."""

    project: Project
    idioms: list[Idiom]
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)  # further spellings, each with its idiom
    passages: Sequence[Path] = ()  # the files of passages in the original's folder
    listed: bool = False  # whether lists say which idioms to use, so that passages add none


class _Lexicon(NamedTuple):
    """A lexicon's rows in order. An idiom may have several."""

    project: Project
    rows: list[Idiom]


def read_inventory(path: Path, encoding: str | None = None) -> Inventory:
    """Return the idioms of a path that `open_lexicon` takes."""
    source = open_lexicon(path, encoding=encoding)
    inventory = build_inventory(source, encoding)
    source.warn_of_skipped()
    return inventory


def build_inventory(source: RecordSource, encoding: str | None) -> Inventory:
    """Return the idioms of a source that `open_lexicon` has opened."""
    lexicon = _read_lexicon(source)
    if (source.path / SLIDE_LEXICON).is_file():
        return _inventory_of_folder(lexicon, source.path, source.path, encoding)
    if root := _chid_root(source.path):
        return _inventory_of_folder(lexicon, root, root / "affection", encoding)
    return _inventory_of_lexicon(lexicon, str(source))


# Finding the lexicon.


def holds_idioms(folder: Path, encoding: str | None) -> bool:
    """Return whether a folder is the original's, or has a lexicon."""
    if (folder / SLIDE_LEXICON).is_file() or _chid_root(folder):
        return True
    return not split_files(folder) and bool(_find_lexicons(folder, "*", encoding))


def open_lexicon(path: Path, columns: Columns = DEFAULT_COLUMNS, encoding: str | None = None) -> RecordSource:
    """Open a lexicon, a folder with one or with a file for each split, or the original's `annotations` folder."""
    if (path / SLIDE_LEXICON).is_file():
        file = path / SLIDE_LEXICON
    elif root := _chid_root(path):
        file = _only_lexicon(_find_lexicons(root, "*", encoding) or _find_lexicons(root, "*/*", encoding), root)
    elif not path.is_dir():
        file = path
    elif split_files(path):
        return open_source(path, columns, encoding)
    else:
        file = _only_lexicon(_find_lexicons(path, "*", encoding), path)
    return dataclasses.replace(read_file(file, columns, encoding), path=path)


def _chid_root(path: Path) -> Path | None:
    """Return the folder with ChID's list of idioms, if `path` is that folder or the folder `affection` in it."""
    folders = [path, path.resolve().parent] if path.name == "affection" else [path]
    return next((folder for folder in folders if (folder / _CHID_IDIOMS).is_file()), None)


def _find_lexicons(folder: Path, pattern: str, encoding: str | None) -> list[Path]:
    """Return the tables of idioms among the files that match a glob, other than SLIDE's."""
    lexicons = []
    for path in sorted(folder.glob(pattern)):
        is_hidden = path.name.startswith(("~$", "."))  # Excel keeps a lock file beside an open workbook.
        if is_hidden or path.suffix.lower() not in _LEXICON_SUFFIXES or path.name == SLIDE_LEXICON:
            continue
        with contextlib.suppress(UserError):  # A table that cannot be read is not the one that is looked for.
            if detect_kind(read_file(path, encoding=encoding)) == "idioms":
                lexicons.append(path)
    return lexicons


def _only_lexicon(lexicons: Sequence[Path], folder: Path) -> Path:
    if not lexicons:
        raise UserError(f"{folder} holds no lexicon. Put CALO there as xlsx or TSV, or give the file itself.")
    if len(lexicons) > 1:
        names = some([path.name for path in lexicons])
        raise UserError(f"{folder} holds several lexicons: {names}. Keep one of them there.")
    return lexicons[0]


# Reading its rows.


class _LexiconRow(NamedTuple):
    """A row whose labels are still text, since only all rows together tell which project's classes they are."""

    idiom: str
    labels: dict[str, str]  # by head
    split: str | None
    fields: Fields


def _read_lexicon(source: RecordSource) -> _Lexicon:
    """Return a source's rows as idioms. An unknown label counts as a fault of its row, but the idiom stays."""
    roles = find_roles(source.names(), "idioms", source.columns)
    if "idiom" not in roles or not roles.keys() & _ROLE_OF_HEAD.values():
        raise UserError(
            f"{source} has no rows under a header that names idioms and their labels (it has {some(source.names())}). "
            "Call the columns idiom,sentiment or 词语,极性."
        )
    rows = source.read("idioms", lambda fields: [_lexicon_row(fields)])
    is_calo = mostly_chinese([row.idiom for row in rows]) or any(row.labels[EMOTION] for row in rows)
    project: Project = "calo" if is_calo else "slide"

    idioms = []
    faults = {}
    for number, row in enumerate(rows):
        labels = {}
        for head in CLASSES[project]:
            try:
                if (label := _class_index(row, project, head)) is not None:
                    labels[head] = label
            except FormatError as error:
                faults[row.fields.place] = f"{row.idiom} has {error}. Correct that label, or leave it blank."
        idioms.append(Idiom(row.idiom, number, labels, row.split))
    source.reject(faults)
    if not any(idiom.labels for idiom in idioms):
        raise UserError(f"{source} has no idiom with a label. Fill in its labels.")
    return _Lexicon(project, idioms)


def _lexicon_row(fields: Fields) -> _LexiconRow:
    idiom = checked_idiom(fields.value("idiom"))
    labels = {head: clean_text(fields.value(role)) for head, role in _ROLE_OF_HEAD.items()}
    if labels[SENTIMENT].casefold() == _DROPPED_LABEL:
        raise UnusableRowError(f"labelled {_DROPPED_LABEL}")
    split = split_name(fields.text("split")).replace("unlabeled", UNLABELLED)
    if split not in ("", *SPLITS, UNLABELLED):
        raise FormatError(f"{split[:40]!r} is not a split. Use train, val, test or {UNLABELLED}.")
    return _LexiconRow(idiom, labels, split or None, fields)


def _class_index(row: _LexiconRow, project: Project, head: str) -> int | None:
    """Return the index of the class that a row gives for a head, by its name or CALO's code, or None for a blank."""
    text = row.labels[head]
    spelling = unicodedata.normalize("NFKC", text).casefold()
    spelling = re.sub(r"(?<=\d)[.,]0+$", "", spelling).translate(_TO_SIMPLIFIED)
    # Elsewhere 0 may well mean negative, so a code is taken only where it must be CALO's.
    takes_codes = head == EMOTION or name_key(row.fields.name("sentiment")) in ("极性", "極性")

    classes = CLASSES[project][head]
    for index, label in enumerate(classes):
        if spelling in (label.english, label.chinese) or (takes_codes and spelling == label.code.casefold()):
            return index
    if spelling in BLANKS:  # This comes last, because the emotion NA is anger.
        return None
    known = ", ".join(label.code if takes_codes else label.english for label in classes)
    raise FormatError(f"the {head.removeprefix('fine_')} {text[:40]!r}, which is none of {known}")


# From the rows to an inventory.


def _inventory_of_lexicon(lexicon: _Lexicon, origin: str) -> Inventory:
    """Return a lexicon's idioms, numbered in their order, with the splits that it gives."""
    merged = _merge_rows(lexicon, spellings={})
    for row in lexicon.rows:
        split = merged[idiom_key(row.text)].split
        if row.split and row.split != split:
            raise UserError(f"{origin} puts {row.text} in both {row.split} and {split}. Keep it in one split.")
    idioms = [dataclasses.replace(idiom, number=number) for number, idiom in enumerate(merged.values())]
    unsplit = [idiom.text for idiom in idioms if idiom.labels and not idiom.split]
    if unsplit and any(idiom.split for idiom in idioms):
        raise UserError(f"{origin} gives no split to {some(unsplit, 3)}. Give every labelled idiom a split, or none.")
    return Inventory(lexicon.project, idioms)


def _merge_rows(lexicon: _Lexicon, spellings: Mapping[str, str]) -> dict[str, Idiom]:
    """Return one idiom for each key. As in the original, its first row gives the labels in calo, its last in slide."""
    first_counts = lexicon.project == "calo"
    merged: dict[str, Idiom] = {}
    disputed = set()
    for row in lexicon.rows:
        key = idiom_key(spellings.get(row.text, row.text))
        earlier = merged.get(key, row)
        if earlier.labels and row.labels and earlier.labels != row.labels:
            disputed.add(earlier.text)
        labels = (earlier.labels or row.labels) if first_counts else (row.labels or earlier.labels)
        merged[key] = dataclasses.replace(earlier, labels=labels, split=earlier.split or row.split)
    if disputed:
        which = "first" if first_counts else "last"
        log.info(f"{len(disputed):,} idioms have rows that disagree, such as {min(disputed)}. The {which} row counts.")
    return merged


def _inventory_of_folder(lexicon: _Lexicon, root: Path, project_folder: Path, encoding: str | None) -> Inventory:
    """Return the idioms of the original's folder.

    The lists in `root` give their ids. Those in `project_folder` give their splits, spellings and passages.
    """
    mapping_file = project_folder / "idiom_span_mapping.json"
    mapping = files.read_json_object(mapping_file) if mapping_file.is_file() else {}
    spellings = {clean_text(spelling): clean_text(str(idiom)) for spelling, idiom in mapping.items()}
    passages = [path for name in _PASSAGE_FILES[lexicon.project] if (path := project_folder / name).is_file()]
    has_split_lists = any((project_folder / name).is_file() for name in _SPLIT_LISTS.values())
    if not passages and not has_split_lists:  # Only the lexicon's name is the original's.
        return _inventory_of_lexicon(lexicon, str(root))

    ids = _calo_ids(root, encoding) if lexicon.project == "calo" else _slide_ids(lexicon, root, encoding)
    merged = _merge_rows(lexicon, spellings)
    splits = _listed_splits(project_folder, spellings, encoding)
    idioms = []
    for text, number in ids.items():
        key = idiom_key(text)
        if row := merged.get(key):
            idioms.append(Idiom(text, number, row.labels, splits.get(key) if splits else row.split))
        else:
            idioms.append(Idiom(text, number, {}, splits.get(key)))
    if without_id := len(merged.keys() - map(idiom_key, ids)):
        log.info(f"Leaving out {without_id:,} entries of the lexicon, which are in none of the idiom lists of {root}.")
    return Inventory(lexicon.project, idioms, spellings, passages, listed=bool(splits))


def _listed_splits(folder: Path, spellings: Mapping[str, str], encoding: str | None) -> dict[str, str]:
    """Return the split of each idiom in train.json and its like, by key. The unlabelled list may repeat others."""
    splits: dict[str, str] = {}
    for split, name in _SPLIT_LISTS.items():
        for text in _read_idiom_list(folder / name, encoding):
            first = splits.setdefault(idiom_key(spellings.get(text, text)), split)
            if split not in (first, UNLABELLED):
                raise UserError(f"{folder / name}: {text} is in {_SPLIT_LISTS[first]} too. Keep it in one split.")
    return splits


def _calo_ids(root: Path, encoding: str | None) -> dict[str, int]:
    """Number the Chinese idioms as the original does: ChID's first, and then those of pre-training."""
    texts = _read_idiom_list(root / _CHID_IDIOMS, encoding)
    texts += _read_idiom_column(root / "idioms_pretrain.json", encoding)
    return {text: number for number, text in enumerate(dict.fromkeys(texts))}


def _slide_ids(lexicon: _Lexicon, root: Path, encoding: str | None) -> dict[str, int]:
    """Number the English idioms as the original does: SLIDE's first, and then those of two more lists."""
    glossed = _read_glossed_idioms(root / "idioms_dataset_2432", encoding)
    texts = [*(row.text for row in lexicon.rows), *_read_idiom_column(root / "idioms_580.csv", encoding), *glossed]
    ids: dict[str, int] = {}
    spellings_by_key: dict[str, set[str]] = {}
    for text in map(str.strip, texts):
        seen = spellings_by_key.setdefault(idiom_key(text), set())
        # An idiom's further spelling gets an id only when it occurs for the second time.
        # A repeat of idiom 0 is numbered again, as in the original's vocabulary: checkpoints rely on these ids.
        if not ids.get(text) and (not seen or text in seen):
            ids[text] = len(ids)
        seen.add(text)
    return ids


# The original's lists. A file of idioms that is missing counts as empty.


def read_list(path: Path, encoding: str | None = None) -> list[Any] | None:
    """Return the list that a file holds as JSON or as a Python literal, or None if it holds something else."""
    value = parse_literal(decode_file(path, encoding).strip())
    return value if isinstance(value, list) else None


def _read_idiom_list(path: Path, encoding: str | None) -> list[str]:
    if not path.is_file():
        return []
    items = read_list(path, encoding)
    if items is None or any(isinstance(item, list | dict) for item in items):
        raise UserError(f'{path} is not a list of idioms. Write it as ["first", "second"].')
    return [clean_text(item) for item in items]


def _read_idiom_column(path: Path, encoding: str | None) -> list[str]:
    if not path.is_file():
        return []
    texts = read_file(path, encoding=encoding).read("passages", lambda fields: [clean_text(fields.value("idiom"))])
    if not any(texts):
        raise UserError(f"{path} has no column or key called idiom. Restore it, for the idioms' ids depend on it.")
    return texts


def _read_glossed_idioms(path: Path, encoding: str | None) -> list[str]:
    """Return the middle one of each group of three lines, of which the first may be blank."""
    if not path.is_file():
        return []
    lines = decode_file(path, encoding).rstrip().split("\n")
    if len(lines) % 3:
        log.warning(f"{path} has {len(lines):,} lines, and is read in threes. A line too many changes the idioms' ids.")
    return [unicodedata.normalize("NFC", line) for line in lines[1::3]]
