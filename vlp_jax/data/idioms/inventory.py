"""Which idioms there are, with their ids, labels and splits: from a lexicon, or the original's annotations folder."""

import contextlib
import dataclasses
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.formats.decoding import read_text
from vlp_jax.data.formats.fields import Columns, spelt_value
from vlp_jax.data.formats.opening import kind_of, open_source, split_files
from vlp_jax.data.formats.reading import USUAL, read_file
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.idioms.idiom import UNLABELLED, Idiom, Project
from vlp_jax.data.idioms.reading import Lexicon, form, read_lexicon, tidy
from vlp_jax.errors import UserError, some

SLIDE, CHID, PRETRAINING = "idiomLexicon.tsv", "idiomList.txt", "idioms_pretrain.json"
_LISTS = {"train": "train.json", "val": "dev.json", "test": "test.json", UNLABELLED: "unlabelled.json"}
_PASSAGES = {"calo": ("data.jsonl", "extra.jsonl"), "slide": ("data.json",)}
_TABLES = (".xlsx", ".tsv", ".csv")


@dataclasses.dataclass(frozen=True)
class Inventory:
    project: Project
    idioms: list[Idiom]
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)  # further ones, with their idioms
    passages: Sequence[Path] = ()  # those of the original's folder
    listed: bool = False  # whether lists say which idioms to use, so that passages add none


def holds_idioms(folder: Path, encoding: str | None) -> bool:
    """Whether a folder is the original's, or has a lexicon."""
    if (folder / SLIDE).is_file() or _chid_root(folder):
        return True
    return not split_files(folder) and bool(_lexicons(folder, "*", encoding))


def open_lexicon(path: Path, columns: Columns = USUAL, encoding: str | None = None) -> RecordSource:
    """Opens a lexicon, a folder with one or with a file for each split, or the original's `annotations` folder."""
    if (path / SLIDE).is_file():
        file = path / SLIDE
    elif root := _chid_root(path):
        file = _only(_lexicons(root, "*", encoding) or _lexicons(root, "*/*", encoding), root)
    elif path.is_dir() and split_files(path):
        return open_source(path, columns, encoding)
    else:
        file = _only(_lexicons(path, "*", encoding), path) if path.is_dir() else path
    return dataclasses.replace(read_file(file, columns, encoding), path=path)


def read_inventory(path: Path, encoding: str | None = None) -> Inventory:
    """Returns the idioms of what `open_lexicon` takes."""
    source = open_lexicon(path, USUAL, encoding)
    inventory = inventory_of(source, encoding)
    source.warn_of_skipped()
    return inventory


def inventory_of(source: RecordSource, encoding: str | None) -> Inventory:
    """Returns a source's idioms. In the original's folders, other files give their ids, splits and passages."""
    lexicon, path = read_lexicon(source), source.path
    if (path / SLIDE).is_file():
        return _from_folder(lexicon, path, path, encoding)
    if root := _chid_root(path):
        return _from_folder(lexicon, root, root / "affection", encoding)
    return _of_lexicon(lexicon, source)


def list_in(path: Path, encoding: str | None = None) -> list[Any] | None:
    """Returns the list that a file holds as JSON or as a Python literal, or else None."""
    value = spelt_value(read_text(path, encoding).strip())
    return value if isinstance(value, list) else None


def _of_lexicon(lexicon: Lexicon, file: object) -> Inventory:
    project, rows = lexicon
    merged = _merged(rows, project, {})
    for row in rows:
        if row.split != (other := merged[form(row.text)]).split and row.split and other.split:
            raise UserError(f"{file} puts {row.text} in both {row.split} and {other.split}. Keep it in one split.")
    idioms = [dataclasses.replace(idiom, number=number) for number, idiom in enumerate(merged.values())]
    if any(i.split for i in idioms) and (loose := [i.text for i in idioms if i.labels and not i.split]):
        raise UserError(f"{file} gives no split to {some(loose, 3)}. Give every labelled idiom a split, or none.")
    return Inventory(project, idioms)


def _merged(rows: Sequence[Idiom], project: str, spellings: Mapping[str, str]) -> dict[str, Idiom]:
    """By form. As in the original, an idiom's first row gives its labels in calo, and its last in slide."""
    merged, disputed = dict[str, Idiom](), set[str]()
    for row in rows:
        first = merged.setdefault(key := form(spellings.get(row.text, row.text)), row)
        labels = (first.labels or row.labels) if project == "calo" else (row.labels or first.labels)
        merged[key] = dataclasses.replace(first, labels=labels, split=first.split or row.split)
        disputed |= {first.text} if first.labels and row.labels and first.labels != row.labels else set()
    if disputed:
        which = "first" if project == "calo" else "last"
        log.info(f"{len(disputed):,} idioms have rows that disagree, such as {min(disputed)}. The {which} row counts.")
    return merged


def _from_folder(lexicon: Lexicon, root: Path, own: Path, encoding: str | None) -> Inventory:
    project, mapping = lexicon.project, own / "idiom_span_mapping.json"
    stated = files.read_json_object(mapping) if mapping.is_file() else {}
    spellings = {tidy(key): tidy(str(text)) for key, text in stated.items()}
    passages = [own / name for name in _PASSAGES[project] if (own / name).is_file()]
    if not passages and not any((own / name).is_file() for name in _LISTS.values()):  # Only its name is the original's.
        return _of_lexicon(lexicon, root)
    numbers = _calo_numbers(root, encoding) if project == "calo" else _slide_numbers(lexicon, root, encoding)
    labelled, splits = _merged(lexicon.rows, project, spellings), dict[str, str]()
    for split, name in _LISTS.items():
        for text in _listed(own / name, encoding):
            key = form(spellings.get(text, text))
            if splits.setdefault(key, split) != split != UNLABELLED:
                raise UserError(f"{own / name}: {text} is in {_LISTS[splits[key]]} too. Keep it in one split.")
    idioms = []
    for text, number in numbers.items():
        row = labelled.get(key := form(text))
        idioms.append(
            Idiom(text, number, row.labels if row else {}, splits.get(key) if splits or not row else row.split)
        )
    if unnumbered := len(labelled.keys() - map(form, numbers)):
        log.info(f"Leaving out {unnumbered:,} entries of the lexicon, which are in none of the idiom lists of {root}.")
    return Inventory(project, idioms, spellings, passages, bool(splits))


def _calo_numbers(root: Path, encoding: str | None) -> dict[str, int]:
    texts = dict.fromkeys([*_listed(root / CHID, encoding), *_column(root / PRETRAINING, encoding)])
    return {text: number for number, text in enumerate(texts)}


def _slide_numbers(lexicon: Lexicon, root: Path, encoding: str | None) -> dict[str, int]:
    lines = _glossed(root / "idioms_dataset_2432", encoding)
    numbers, spelt = dict[str, int](), dict[str, set[str]]()
    for text in (*(row.text for row in lexicon.rows), *_column(root / "idioms_580.csv", encoding), *lines):
        known = spelt.setdefault(form(text := text.strip()), set())
        # A repeat of idiom 0 is numbered again, as in the original's vocabulary: checkpoints rely on these ids.
        if not numbers.get(text) and (not known or text in known):
            numbers[text] = len(numbers)
        known.add(text)
    return numbers


def _glossed(path: Path, encoding: str | None) -> list[str]:
    """The middle one of each group of three lines, of which the first may be blank."""
    lines = read_text(path, encoding).rstrip().split("\n") if path.is_file() else []
    if len(lines) % 3:
        log.warning(f"{path} has {len(lines):,} lines, and is read in threes. A line too many changes the idioms' ids.")
    return [unicodedata.normalize("NFC", line) for line in lines[1::3]]


def _listed(path: Path, encoding: str | None) -> list[str]:
    if not path.is_file():
        return []
    value = list_in(path, encoding)
    if value is None or any(isinstance(item, list | dict) for item in value):
        raise UserError(f'{path} is not a list of idioms. Write it as ["first", "second"].')
    return [tidy(item) for item in value]


def _column(path: Path, encoding: str | None) -> list[str]:
    if not path.is_file():
        return []
    texts = read_file(path, encoding=encoding).read("passages", lambda fields: [tidy(fields.value("idiom"))])
    if not any(texts):
        raise UserError(f"{path} has no column or key called idiom. Restore it, for the idioms' ids depend on it.")
    return texts


def _chid_root(path: Path) -> Path | None:
    places = [path, path.resolve().parent] if path.name == "affection" else [path]
    return next((place for place in places if (place / CHID).is_file()), None)


def _lexicons(folder: Path, pattern: str, encoding: str | None) -> list[Path]:
    tables = (path for path in sorted(folder.glob(pattern)) if path.suffix.lower() in _TABLES and path.name != SLIDE)
    found = []
    for path in (path for path in tables if not path.name.startswith(("~$", "."))):
        with contextlib.suppress(UserError):  # A table that cannot be read is not the one that is looked for.
            if kind_of(read_file(path, encoding=encoding)) == "idioms":
                found.append(path)
    return found


def _only(found: Sequence[Path], folder: Path) -> Path:
    if not found:
        raise UserError(f"{folder} holds no lexicon. Put CALO there as xlsx or TSV, or give the file itself.")
    if len(found) > 1:
        raise UserError(f"{folder} holds several lexicons: {some([p.name for p in found])}. Keep one of them there.")
    return found[0]
