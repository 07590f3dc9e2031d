"""The corpus of Oscar's pre-training: one TSV file of texts about the images of several sources, such as COCO.

A YAML file names that file, and each source's folders of labels and features. A row of the corpus has three columns:

    coco_42      coco_42          A dog on a bench.      a caption, which the image's tags follow
    cc_3_1007    cc_3_1007        A beach at dusk.       the same, where the features are in the source's chunk 3
    gqa_2354     gqa_qa_2354_81   What colour is it?     a question, which the answer 81 of QA_fileB.tsv follows

There are millions of rows, so their keys are matched as arrays. Each file of labels has an index of its own, which
corpora with a source in common share.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays, byte_strings, stamp
from vlp_jax.data.formats.paths import typed_path
from vlp_jax.data.oscar_files.columns import TextColumn, stored_text, stored_texts
from vlp_jax.data.oscar_files.features import FeatureFile, FeatureTsv, JoinedFeatures
from vlp_jax.data.oscar_files.pairs import OscarPairs, SplitContents, SplitFiles
from vlp_jax.data.oscar_files.tables import (
    RowError,
    check_label_end,
    parse_fields,
    read_answer_rows,
    read_label_rows,
    tsv_lines,
)
from vlp_jax.data.texts import EncodedTexts
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError, some

_FEATURES = "features.tsv"
_ROW_NUMBERS = "imageid2idx.json"
_LABELS = "predictions_gt.tsv"
_ANSWERS = "QA_fileB.tsv"
_SOURCE_NAMES = {"cc": "googlecc"}  # where a row and the YAML file differ
_LONGEST_KEY = 200  # characters. An array of keys is as wide as its longest.
_BLOCK = 100_000  # keys that are Python objects at a time

_Splits = dict[str, Callable[[], SplitFiles]]


class _Description(pydantic.BaseModel):
    """The corpus's YAML file."""

    corpus: str  # the sources to read, joined by underscores
    corpus_file: str
    image_label_path: dict[str, str]
    image_feature_path: dict[str, str]


class _Options(pydantic.BaseModel, extra="forbid"):
    """A JSON file that names the YAML file, with those of the original's flags that change how it is read."""

    dataset_file: str
    data_dir: str | None = None  # where the YAML file's paths of features start, if not in its own folder
    use_gtlabels: bool = True
    chunks: list[int] | None = None  # the only ones to read, of each source that has chunks


# Finding the files


def folder_splits(yaml_files: Sequence[Path]) -> _Splits:
    """Return the one split of the corpus that one of a folder's YAML files describes, or none if none does."""
    descriptions = [path for path in yaml_files if _describes_corpus(path)]
    if len(descriptions) > 1:
        names = some([path.name for path in descriptions])
        raise UserError(f"{descriptions[0].parent} has several corpora: {names}. Give the YAML file of one.")
    if not descriptions:
        return {}
    return {"train": functools.partial(CorpusSplit, descriptions[0], descriptions[0].parent)}


def listed_splits(path: Path, fields: Mapping[str, Any]) -> _Splits:
    """Return the one split of the corpus that the JSON file with these `fields` names, or none if it names none."""
    if "dataset_file" not in fields:
        return {}
    options = parse_fields(_Options, fields, path)
    description = typed_path(options.dataset_file, path.parent)
    root = typed_path(options.data_dir, path.parent) if options.data_dir else description.parent
    find = functools.partial(CorpusSplit, description, root, ground_truth=options.use_gtlabels, chunks=options.chunks)
    return {"train": find}


def _describes_corpus(path: Path) -> bool:
    try:
        fields = files.read_yaml(path)
    except UserError:
        return False
    return isinstance(fields, dict) and "corpus_file" in fields


@dataclasses.dataclass(frozen=True)
class _Source:
    """The files of one source of images."""

    labels: Path
    answers: Path  # It exists only if the source has questions.
    feature_folder: Path
    features: Mapping[str, FeatureFile]  # by chunk. A source without chunks has one file, under "".


def _find_source(description: Path, label_folder: Path, feature_folder: Path, chunks: Sequence[str] | None) -> _Source:
    if (feature_folder / _FEATURES).is_file():
        paths = {"": feature_folder / _FEATURES}
    else:
        paths = {path.parent.name: path for path in sorted(feature_folder.glob(f"*/{_FEATURES}"))}
    if not paths:
        raise UserError(
            f"{description} names {feature_folder}, which has no {_FEATURES}, nor folders of chunks with one. "
            "Put the features there, correct the path, or remove the source from the line `corpus`."
        )
    if not (label_folder / _LABELS).is_file():
        raise UserError(
            f"{description} names {label_folder}, which has no {_LABELS}. "
            "Put the labels there, correct the path, or remove the source from the line `corpus`."
        )
    features = {chunk: FeatureTsv(path) for chunk, path in paths.items() if _is_chosen(chunk, chunks)}
    return _Source(label_folder / _LABELS, label_folder / _ANSWERS, feature_folder, features)


def _is_chosen(chunk: str, chunks: Sequence[str] | None) -> bool:
    return not chunk or chunks is None or chunk in chunks


# Reading the corpus


class CorpusSplit(SplitFiles):
    """The whole corpus, which is a training split."""

    features: JoinedFeatures

    def __init__(
        self, description: Path, root: Path, *, ground_truth: bool = True, chunks: Sequence[int] | None = None
    ) -> None:
        """Find the files. The YAML file's paths of features start from `root`, and its others from its own folder."""
        named = parse_fields(_Description, files.read_yaml(description), description)
        self._corpus = typed_path(named.corpus_file, description.parent)
        if not self._corpus.is_file():
            raise UserError(f"{description} names {self._corpus}, which is not a file. Put it there, or correct it.")
        self._ground_truth = ground_truth
        self._chunks = None if chunks is None else [str(chunk) for chunk in chunks]
        self._sources: dict[str, _Source] = {}
        for name in named.corpus.split("_"):
            if name not in named.image_label_path or name not in named.image_feature_path:
                raise UserError(
                    f"{description}: the source {name} needs an image_label_path and an image_feature_path."
                )
            label_folder = typed_path(named.image_label_path[name], description.parent)
            feature_folder = typed_path(named.image_feature_path[name], root)
            self._sources[name] = _find_source(description, label_folder, feature_folder, self._chunks)

        parts = [part for source in self._sources.values() for part in source.features.values()]
        if not parts:
            raise UserError(f"No source of {description} has any of the chunks {chunks}. Choose others.")
        self.features = JoinedFeatures(parts)
        others = [path for source in self._sources.values() for path in (source.labels, source.answers)]
        others += [part.path.with_name(_ROW_NUMBERS) for part in parts]
        self.text_files = [self._corpus, *(path for path in others if path.is_file())]
        self.options = list(self._sources), ground_truth, self._chunks

    def check_ends(self) -> None:
        for source in self._sources.values():
            check_label_end(source.labels)

    def pairs(self, tokenizer: TextTokenizer, max_regions: int) -> "CorpusPairs":
        return CorpusPairs(self, tokenizer, max_regions)

    def read(self) -> SplitContents:
        log.info("Indexing %s. This is done once.", self._corpus)
        numbers, texts = TextColumn(), TextColumn()
        image_keys, answer_keys = _Keys(), _Keys()
        for number, image, answer, text in self._rows():
            numbers.append(str(number))
            texts.append(text)
            image_keys.append(image)
            answer_keys.append(answer)
        if not len(texts):
            sources = ", ".join(self._sources)
            raise UserError(f"{self._corpus} has no row of the sources {sources}. Check the YAML file's line `corpus`.")

        names, caption_images = np.unique(image_keys.array(), return_inverse=True)
        questions = answer_keys.array()
        tags = self._look_up(names, self._label_table)
        answers = TextColumn(self._look_up(questions, self._answer_table))
        more = answers.arrays("answers") | {"is_question": questions != b""}
        image_names = (name.decode() for name in names)
        return SplitContents(image_names, tags, self._feature_rows(names), numbers, texts, caption_images, more)

    def _rows(self) -> Iterator[tuple[int, str, str, str]]:
        """Yield the number, the image, the answer's key or "", and the text of each row of the chosen sources."""
        for number, line in enumerate(tsv_lines(self._corpus), start=1):
            try:
                image, answer, text = _parse_row(line.data)
            except RowError as error:
                raise error.at(self._corpus, number, line) from error
            prefix = image.rpartition("_")[0]
            source = self._source(prefix)
            if source and _is_chosen(_chunk(source, prefix), self._chunks):
                yield number, image, answer, text

    def _source(self, prefix: str) -> _Source | None:
        """Return the source of the keys that begin so, or None if it is not among those to read."""
        name = prefix.partition("_")[0]
        return self._sources.get(_SOURCE_NAMES.get(name, name))

    def _groups(self, keys: np.ndarray) -> Iterator[tuple[_Source, str, np.ndarray, np.ndarray]]:
        """Divide keys such as cc_3_1007 by all but their last part. Empty keys are left out.

        Yield each group's source and chunk, the positions of its keys, and their last parts.
        """
        prefixes, ids = _Keys(), _Keys()
        for key in keys:
            prefix, _, last = key.decode().rpartition("_")
            prefixes.append(prefix)
            ids.append(last)
        groups, group_of = np.unique(prefixes.array(), return_inverse=True)
        last_parts = ids.array()
        for group, prefix in enumerate(groups):
            if source := self._source(prefix.decode()):
                positions = np.flatnonzero(group_of == group)
                yield source, _chunk(source, prefix.decode()), positions, last_parts[positions]

    def _feature_rows(self, names: np.ndarray) -> np.ndarray:
        """Return each image's number in the joined files of features."""
        rows = np.zeros(len(names), np.int64)
        for source, chunk, positions, ids in self._groups(names):
            if chunk not in source.features:
                raise UserError(
                    f"{self._corpus} has the image {names[positions[0]].decode()}, but {source.feature_folder} has no "
                    f"{chunk}/{_FEATURES}. Download that chunk, or choose the chunks as docs/original-data.md shows."
                )
            part = source.features[chunk]
            start = self.features.index["starts"][self.features.parts.index(part)]
            rows[positions] = start + self._rows_of_features(part, ids)
        return rows

    def _rows_of_features(self, features: FeatureFile, ids: np.ndarray) -> np.ndarray:
        """Return the rows that imageid2idx.json gives some images. Without that file, their keys are searched for."""
        keys = features.index["keys"]
        numbering = features.path.with_name(_ROW_NUMBERS)
        if not numbering.is_file():
            return self._find(ids, keys, features.path)
        stated = files.read_json_object(numbering, huge=True)
        if not all(type(row) is int and 0 <= row < len(keys) for row in stated.values()):
            raise UserError(
                f"{numbering} gives rows that {features.path} lacks, which has {len(keys):,}. "
                "If that file was cut off, copy or download it again."
            )
        rows = np.fromiter(stated.values(), np.int64)[self._find(ids, byte_strings(stated), numbering)]
        misplaced = (keys[rows] != ids) & np.isin(ids, keys)  # The features may also have keys of another kind.
        if misplaced.any():
            image = misplaced.argmax()
            raise UserError(
                f"{numbering} has the row {rows[image]} for the image {ids[image].decode()}, counting from 0, but "
                f"{features.path} has it in another. Use the file that came with these features, or delete it."
            )
        return rows

    def _look_up(self, keys: np.ndarray, table_of: Callable[[_Source], tuple[Path, CachedArrays]]) -> Iterator[str]:
        """Yield the text that each key has in the table of its source, and "" for an empty key."""
        tables: list[CachedArrays] = []
        table_numbers = np.full(len(keys), -1, np.int32)
        rows = np.zeros(len(keys), np.int64)
        for source, _, positions, ids in self._groups(keys):
            path, table = table_of(source)
            table_numbers[positions] = len(tables)
            tables.append(table)
            rows[positions] = self._find(ids, table["keys"], path)
        for number, row in zip(table_numbers, rows, strict=True):
            yield stored_text(tables[number], "texts", int(row)) if number >= 0 else ""

    def _label_table(self, source: _Source) -> tuple[Path, CachedArrays]:
        rows = read_label_rows(source.labels, ground_truth=self._ground_truth)
        return source.labels, _text_table(source.labels, ("labels", self._ground_truth), rows)

    def _answer_table(self, source: _Source) -> tuple[Path, CachedArrays]:
        if not source.answers.is_file():
            raise UserError(f"{self._corpus} has questions whose answers belong in {source.answers}. Put it there.")
        return source.answers, _text_table(source.answers, "answers", read_answer_rows(source.answers))

    def _find(self, ids: np.ndarray, keys: np.ndarray, path: Path) -> np.ndarray:
        """Return the position of each of `ids` among the `keys` of a file. Of equal keys, the last counts."""
        order = np.argsort(keys, kind="stable")
        places = np.searchsorted(keys[order], ids, side="right") - 1
        absent = keys[order[places]] != ids if len(keys) else np.ones(len(ids), bool)
        if absent.any():
            examples = ", ".join(key.decode() for key in ids[absent][:3])
            raise UserError(
                f"{path} lacks {absent.sum():,} of the keys that {self._corpus} asks of it, such as {examples}. "
                "Give the file that has them. If it was cut off, copy or download it again."
            )
        return order[places]


def _chunk(source: _Source, prefix: str) -> str:
    """Return the chunk of a source's images whose keys begin so, or "" if the source has no chunks."""
    return "" if "" in source.features else prefix.rpartition("_")[2]


def _parse_row(data: bytes) -> tuple[str, str, str]:
    """Return a row's image, the key of its answer or "" if it is a caption, and its text."""
    try:
        columns = [column.strip() for column in data.decode().split("\t")]
    except UnicodeDecodeError as error:
        raise RowError("the text is not UTF-8. Save the file as UTF-8.") from error
    if len(columns) < 3 or "_" not in columns[0] or max(len(columns[0]), len(columns[1])) > _LONGEST_KEY:
        raise RowError("the columns are not like coco_42, coco_42 and a text. Check that this is the corpus file.")
    image, second, text = columns[:3]
    image_parts, parts = image.split("_"), second.split("_")
    is_question = "qa" in parts[1:]
    second_image = parts[-2] if is_question else parts[-1]
    if (parts[0], second_image) != (image_parts[0], image_parts[-1]):
        raise RowError(f"{second} is not about the image {image}. Correct one of the two columns.")
    return image, f"{parts[0]}_{parts[-1]}" if is_question else "", text


class _Keys:
    """A growing list of short texts, which are kept as arrays of bytes."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._latest: list[str] = []

    def append(self, key: str) -> None:
        self._latest.append(key)
        if len(self._latest) == _BLOCK:
            self._blocks.append(byte_strings(self._latest))
            self._latest = []

    def array(self) -> np.ndarray:
        return np.concatenate([*self._blocks, byte_strings(self._latest)])


def _text_table(path: Path, kind: object, rows: Iterable[tuple[str, str]]) -> CachedArrays:
    """Return the `keys` and `texts` of a file's rows. They are read only if the table of this `kind` is not cached."""

    def build() -> dict[str, np.ndarray]:
        log.info("Indexing %s. This is done once.", path)
        keys, texts = _Keys(), TextColumn()
        for key, text in rows:
            keys.append(key)
            texts.append(text)
        return texts.arrays("texts") | {"keys": keys.array()}

    return CachedArrays("oscar-texts", (stamp(path), kind), build)


class CorpusPairs(OscarPairs):
    """The corpus as training reads it. A question's second text is its answer, and a caption's is the image's tags."""

    @functools.cached_property
    def _answers(self) -> EncodedTexts:
        return EncodedTexts(
            (self._index.name, "answers"), lambda: stored_texts(self._index, "answers"), self._tokenizer
        )

    @property
    def second_text_lengths(self) -> np.ndarray:
        return np.where(self._index["is_question"], self._answers.lengths, super().second_text_lengths)

    def second_text(self, caption: int) -> np.ndarray:
        return self._answers[caption] if self._index["is_question"][caption] else super().second_text(caption)
