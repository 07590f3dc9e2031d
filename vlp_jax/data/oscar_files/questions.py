"""Oscar's files of VQA and GQA: lists of questions in JSON, files of features, and the numbered answers.

An entry of a list has the question `q`, its id `q_id`, the image's key `img_id`, and the image's tags `o`. The numbers
of its right answers are in `an`, and for VQA their scores are in `s`.
"""

import array
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from vlp_jax.console import log
from vlp_jax.data.cached import byte_strings, digest
from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.formats.paths import typed_path
from vlp_jax.data.oscar_files.columns import TextColumn, stored_text
from vlp_jax.data.oscar_files.features import FeatureFile, FeatureTensors, FeatureTsv, JoinedFeatures
from vlp_jax.data.oscar_files.pairs import OscarPairs, SplitContents, SplitFiles
from vlp_jax.data.oscar_files.tables import json_objects, parse_fields
from vlp_jax.data.pickles import read_pickle
from vlp_jax.data.questions.answer_list import read_answer_list
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError

_WITHHELD = re.compile(r"test(-dev)?20\d\d_qla|gqa_\w+_submission")  # Oscar reads no answers from these files.
_MOST_ANSWERS = 1_000_000

_Splits = dict[str, Callable[[], SplitFiles]]


@dataclasses.dataclass(frozen=True)
class _Download:
    """The names of the files in one of the original's downloads. Of several names, the first that exists is taken."""

    questions: Mapping[str, Sequence[str]]  # by split
    features: Mapping[str, Sequence[str]]  # by split, without the suffix
    answers: str  # how the names of the files of answers begin


_VQA = _Download(
    questions={
        split: (f"{name}_qla_mrcnn.json", f"{name}_qla.json")
        for split, name in {
            "train": "train2014",
            "val": "val2014",
            "test-dev": "test-dev2015",
            "test": "test2015",
        }.items()
    },
    features={
        "train": ("train_img_frcnn_feats", "train+val_img_frcnn_feats"),
        "val": ("val_img_frcnn_feats", "train+val_img_frcnn_feats"),
        "test-dev": ("test-dev2015_img_frcnn_feats", "test2015_img_frcnn_feats"),
        "test": ("test2015_img_frcnn_feats",),
    },
    answers="trainval",
)
_GQA = _Download(
    questions={
        "train": ("gqa_all_qla_train.json", "gqa_bal_qla_train.json"),
        "val": ("gqa_bal_qla_val.json", "gqa_all_qla_val.json"),
        "test-dev": ("gqa_bal_qla_testdev.json", "gqa_all_qla_testdev.json"),
        "test": ("gqa_all_qla_submission.json",),
    },
    features=dict.fromkeys(("train", "val", "test-dev", "test"), ("gqa_img_frcnn_feats",)),
    answers="trainval_testdev_all",
)


# Finding the files


def folder_splits(folder: Path) -> _Splits:
    """Return the splits of a folder whose files have the original's names, or none if it has no questions."""
    for download in (_VQA, _GQA):
        found = {split: _first_file(folder / name for name in names) for split, names in download.questions.items()}
        splits: _Splits = {
            split: functools.partial(_downloaded_split, download, split, path) for split, path in found.items() if path
        }
        if splits:
            return splits
    return {}


def _downloaded_split(download: _Download, split: str, questions: Path) -> "QuestionSplit":
    folder = questions.parent
    stems = download.features[split]
    features = _first_file(folder / f"{stem}{suffix}" for stem in stems for suffix in (".pt", ".tsv"))
    if not features:
        raise UserError(
            f"{folder} has {questions.name}, but not {stems[0]}.pt or .tsv. "
            "Put it there, or name the files in a list, as docs/original-data.md shows."
        )
    places = (folder, folder / "cache", folder.parent / "cache", folder.parent / "questions1.2", folder.parent)
    names = (f"{download.answers}_ans2label.pkl", f"{download.answers}_label2ans.pkl")
    answers = _first_file(place / name for name in names for place in places)
    return QuestionSplit([questions], [features], answers, skip_unanswered=False)


def _first_file(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


_Names = Annotated[
    list[str],
    pydantic.Field(min_length=1),
    pydantic.BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]


class _ListedSplit(pydantic.BaseModel, extra="forbid"):
    questions: _Names
    features: _Names


class _FileList(pydantic.BaseModel, extra="forbid"):
    """A JSON file that names each split's files. Its paths start from its own folder."""

    splits: dict[str, _ListedSplit]
    answers: str = ""
    skip_unanswered: bool = False  # Oscar leaves out the questions that no known answer is right for.


def listed_splits(path: Path, fields: Mapping[str, Any]) -> _Splits:
    """Return the splits that the JSON file with these `fields` lists, or none if it lists no questions."""
    splits = fields.get("splits")
    if not isinstance(splits, dict) or not any(isinstance(one, dict) and "questions" in one for one in splits.values()):
        return {}
    listing = parse_fields(_FileList, fields, path)

    def existing(name: str) -> Path:
        file = typed_path(name, path.parent)
        if not file.is_file():
            raise UserError(f"{path} names {file}, which is not a file. Put it there, or correct the name.")
        return file

    def find(split: _ListedSplit) -> QuestionSplit:
        questions = [existing(name) for name in split.questions]
        features = [existing(name) for name in split.features]
        answers = existing(listing.answers) if listing.answers else None
        return QuestionSplit(questions, features, answers, skip_unanswered=listing.skip_unanswered)

    return {name: functools.partial(find, split) for name, split in listing.splits.items()}


# The answers' names


def read_logit_answers(path: Path) -> tuple[str, ...]:
    """Return a file's answers in the order of the logits of a model that Oscar trained with it.

    That is the order of the entries in ans2label.pkl, which need not be the order of their numbers.
    """
    by_number = read_answer_list(path)
    content = read_pickle(path) if path.suffix.lower() == ".pkl" else None
    if isinstance(content, dict) and all(type(number) is int for number in content.values()):
        return tuple(by_number[number] for number in content.values())
    return by_number


def logit_answers(splits: Sequence["QuestionSplit"]) -> tuple[str, ...]:
    """Return the answers of a data set with these splits. If no file names them, their numbers serve as names."""
    if splits[0].answer_file:
        return read_logit_answers(splits[0].answer_file)
    log.warning(
        "No file such as trainval_ans2label.pkl goes with %s, so its answers are known only by their numbers. "
        "Put it in that folder, above all to use a checkpoint of the original.",
        splits[0].text_files[0],
    )
    count = 1 + max(int(split.index()["answer_numbers"].max(initial=-1)) for split in splits)
    return tuple(map(str, range(count)))


# Reading a split


class _Entry(pydantic.BaseModel):
    """One question, as a list has it."""

    q: str
    img_id: int | str
    q_id: int | str | None = None
    o: str = ""
    an: list[Annotated[int, pydantic.Field(ge=0, lt=_MOST_ANSWERS)]] | None = None
    s: list[Annotated[float, pydantic.Field(ge=0, le=1)]] | None = None


class QuestionSplit(SplitFiles):
    """The questions of one or more lists, about the images in one or more files of features.

    The files give tags with every question. An image that comes with other tags than before counts as a further image.
    """

    features: JoinedFeatures

    def __init__(
        self, questions: Sequence[Path], features: Sequence[Path], answer_file: Path | None, *, skip_unanswered: bool
    ) -> None:
        self.features = JoinedFeatures([_open_features(path) for path in features])
        self.text_files = list(questions)
        self.answer_file = answer_file
        self._skip_unanswered = skip_unanswered
        self.options = skip_unanswered, [path.name for path in questions]  # A link's name says how its file is read.

    def check_ends(self) -> None:
        """Do nothing: reading the questions tells whether they were cut off."""

    def pairs(self, tokenizer: TextTokenizer, max_regions: int) -> "QuestionPairs":
        return QuestionPairs(self, tokenizer, max_regions)

    def read(self) -> SplitContents:
        row_of = {id_key(key): row for row, key in enumerate(self.features.image_keys())}
        images = _Images()
        ids, questions = TextColumn(), TextColumn()
        question_images = array.array("i")
        answers = _Answers()
        for path in self.text_files:
            log.info("Indexing %s. This is done once.", path)
            skips = self._skip_unanswered and not _WITHHELD.match(path.name)
            for number, entry in enumerate(_entries(path), start=1):
                if skips and not entry.an:
                    continue
                key = id_key(entry.img_id)
                if key not in row_of:
                    searched = " or ".join(str(part.path) for part in self.features.parts)
                    raise UserError(
                        f"{path}, entry {number}: the image {key} is not in {searched}. "
                        "Remove the question, or give the features that have its image."
                    )
                question_images.append(images.number(key, entry.o.replace(";", " ").strip(), row_of[key]))
                ids.append(str(len(ids) if entry.q_id is None else entry.q_id))
                questions.append(entry.q)
                answers.append(entry)
        if not question_images:
            wanted = "questions with answers" if self._skip_unanswered else "questions"
            raise UserError(f"{self.text_files[0]} has no {wanted}. Give the list that has them.")
        return SplitContents(images.names, images.tags, images.rows, ids, questions, question_images, answers.arrays())


def _open_features(path: Path) -> FeatureFile:
    return FeatureTsv(path) if path.suffix.lower() == ".tsv" else FeatureTensors(path)


def _entries(path: Path) -> Iterator[_Entry]:
    """Yield a list's questions, each with as many scores as answers."""
    is_withheld = _WITHHELD.match(path.name)
    is_gqa = path.name.startswith("gqa_")
    for number, fields in enumerate(json_objects(path), start=1):
        if is_withheld:
            fields.pop("an", None)
        if is_withheld or is_gqa:
            fields.pop("s", None)
        entry = parse_fields(_Entry, fields, f"{path}, entry {number}")
        if entry.an and entry.s is None:  # As for GQA, the first answer is the right one.
            entry.an, entry.s = entry.an[:1], [1.0]
        if len(entry.an or ()) != len(entry.s or ()):
            raise UserError(f'{path}, entry {number}: "an" and "s" differ in length. Give each answer one score.')
        yield entry


class _Images:
    """The images of a split, as its questions bring them up."""

    def __init__(self) -> None:
        self.names, self.tags = TextColumn(), TextColumn()
        self.rows: list[int] = []
        self._numbers: dict[str, dict[bytes, int]] = {}  # by key, and by a hash of the tags

    def number(self, key: str, tags: str, row: int) -> int:
        """Return the number of the image with this key and these tags, and add it if it is new."""
        versions = self._numbers.setdefault(key, {})
        version = hashlib.blake2b(tags.encode(errors="replace"), digest_size=8).digest()
        if version not in versions:
            versions[version] = len(self.rows)
            self.names.append(key if len(versions) == 1 else f"{key}#{len(versions)}")
            self.tags.append(tags)
            self.rows.append(row)
        return versions[version]


class _Answers:
    """The right answers of all questions, one question's after another's."""

    def __init__(self) -> None:
        self._numbers = array.array("i")
        self._scores = array.array("d")
        self._starts = array.array("q", [0])

    def append(self, entry: _Entry) -> None:
        self._numbers.extend(entry.an or ())
        self._scores.extend(entry.s or ())
        self._starts.append(len(self._numbers))

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "answer_numbers": np.asarray(self._numbers),
            "answer_scores": np.asarray(self._scores),
            "answer_starts": np.asarray(self._starts),
        }


class QuestionPairs(OscarPairs):
    """A split of questions. If none of them has an answer, the answers count as withheld."""

    def __init__(self, split: QuestionSplit, tokenizer: TextTokenizer, max_regions: int) -> None:
        super().__init__(split, tokenizer, max_regions)
        numbers = self._index["answer_numbers"]
        count = 1 + int(numbers.max(initial=-1))
        self._names = read_answer_list(split.answer_file) if split.answer_file else tuple(map(str, range(count)))
        if count > len(self._names):
            question = int(np.searchsorted(self._index["answer_starts"], numbers.argmax(), side="right")) - 1
            raise UserError(
                f"The question {stored_text(self._index, 'caption_ids', question)} of {split.text_files[0]} has the "
                f"answer number {count - 1}, but {split.answer_file} has only {len(self._names):,} answers. "
                "Use the file of answers that came with these questions."
            )
        self.fingerprint = digest([self._index["digest"], byte_strings(self._names)]).item()

    def labels(self) -> Iterator[Label]:
        numbers, scores = self._index["answer_numbers"], self._index["answer_scores"]
        for start, end in itertools.pairwise(self._index["answer_starts"]):
            names = (self._names[number] for number in numbers[start:end].tolist())
            right = dict(zip(names, scores[start:end].tolist(), strict=True))
            yield Label(right if len(numbers) else None)
