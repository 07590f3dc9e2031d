"""A workdir's scores and predictions: eval.json, the record of what was scored, and the further evaluations.

Only the interim scores of a run in training are ever replaced. Reports read these files too, so this imports no JAX.
"""

import dataclasses
import hashlib
import itertools
import json
import math
import random
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pydantic

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.outputs import staged
from vlp_jax.train.workdir.contents import EVALUATIONS, PREDICTIONS, SCORES, SCORES_INFO, predictions_file

if TYPE_CHECKING:
    from vlp_jax.train.recipe import PredictionTable

Scores = dict[str, dict[str, float]]  # by split and metric
_Keep = Literal["sample", "all", "none"]
_SAMPLE_ROWS = 24
_ROUNDING = 1e-3  # by which a repeated evaluation may differ, as on another device
_STANDARD_ERRORS = 2  # by which a score must exceed chance


class SavedTable(pydantic.BaseModel):
    """How many of a table's predictions are saved."""

    rows: int = pydantic.Field(ge=0, lt=2**53)
    examples: int


class EvaluationRecord(pydantic.BaseModel):
    """A split's entry in eval_info.json: which weights were scored, on which data, and how."""

    step: int | None = None
    model: str | None = None  # None for the workdir's own
    weights: str = ""  # the digest of a model that is not the workdir's own
    data: str = ""
    fingerprint: str = ""  # of the split
    counts: dict[str, int] = {}  # by plural noun
    options: dict[str, Any] = {}  # the settings that bear on the scores
    metric: str = ""
    at_chance: bool = False
    interim: bool = False  # The run is still training, and its next evaluation replaces this one.
    predictions: dict[str, SavedTable] = {}

    @property
    def size(self) -> str:
        """The split's size in words, such as "200 images, 1,000 captions"."""
        return ", ".join(f"{count:,} {noun}" for noun, count in self.counts.items())

    @property
    def conditions(self) -> str:
        """A digest of the split and the options. Scores can be compared only where it is the same."""
        return hashlib.sha256(json.dumps([self.fingerprint, self.options], sort_keys=True).encode()).hexdigest()

    @property
    def of_start(self) -> bool:
        """Whether the run's own starting model was scored. A model from elsewhere has step 0 too."""
        return self.step == 0 and self.model is None

    def has_same_weights(self, other: "EvaluationRecord") -> bool:
        return (self.step, self.weights) == (other.step, other.weights)

    def has_same_data(self, other: "EvaluationRecord") -> bool:
        """Return whether both are of one split: by its fingerprint, or by its path where a record has none."""
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return self.data == other.data

    def has_same_options(self, other: "EvaluationRecord") -> bool:
        """Return whether the options agree. One that is unset here asks for the model's own value, so it agrees."""
        return all(value in (None, other.options.get(key, value)) for key, value in self.options.items())

    def repeats(self, other: "EvaluationRecord") -> bool:
        """Return whether both score the same weights on the same data in the same way."""
        return self.has_same_weights(other) and self.has_same_data(other) and self.has_same_options(other)


@dataclasses.dataclass(frozen=True)
class SplitResult:
    """All that the evaluation of one split gave."""

    split: str
    record: EvaluationRecord
    scores: dict[str, float]
    tables: "list[PredictionTable]"
    texts: dict[str, str]  # files in an original's format, by name


class SplitScores(NamedTuple):
    """What a folder holds of one split."""

    record: EvaluationRecord
    scores: dict[str, float]


class ScoreFolder:
    """A folder with eval.json, eval_info.json and predictions: a workdir, or one of its further evaluations.

    Only this class writes scores. It keeps each under what it measured, so that none replaces another.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self) -> dict[str, SplitScores]:
        """Return the scored splits."""
        records = self._read(SCORES_INFO)
        entries = {}
        for split, figures in self._read(SCORES).items():
            try:
                record = EvaluationRecord.model_validate(records.get(split, {}))
                scores = {name: math.nan if value is None else float(value) for name, value in figures.items()}
            except (pydantic.ValidationError, AttributeError, TypeError, ValueError) as error:
                raise UserError(
                    f"The entry {split} of {self.path / SCORES} or {SCORES_INFO} is damaged. "
                    "Move both files away, and run the command again."
                ) from error
            entries[split] = SplitScores(record, scores)
        return entries

    def can_take(self, result: SplitResult) -> bool:
        """Return whether `add` would lose nothing: the split is new here, or the result confirms its scores."""
        earlier = self.entries().get(result.split)
        if earlier is None or earlier.record.interim:
            return True
        return result.record.repeats(earlier.record) and not differing_figures(earlier.scores, result.scores)

    def add(self, result: SplitResult, keep: _Keep) -> None:
        """Record a result for which `can_take` is true. If it is here already, add only what is missing."""
        earlier = self.entries().get(result.split)
        if earlier and earlier.record.interim:
            self._remove_tables(result.split, earlier.record)
            earlier = None
        saved = dict(earlier.record.predictions) if earlier else {}
        for table in result.tables:
            path = self.path / predictions_file(result.split, table.name)
            present = saved[table.name].rows if table.name in saved and path.exists() else 0
            if _rows_to_keep(table.examples, keep) > present:
                rows = save_predictions(path, table, whole=keep == "all")
                saved[table.name] = SavedTable(rows=rows, examples=table.examples)
        for name, text in result.texts.items():
            path = self.path / PREDICTIONS / name
            if not (earlier and path.exists()):
                files.write_text(path, text)
        scores = result.scores | earlier.scores if earlier else result.scores
        self._write(result.split, SplitScores(result.record.model_copy(update={"predictions": saved}), scores))

    def set_aside(self, splits: Iterable[str]) -> None:
        """Move these splits' scores and predictions to the further evaluations, to make room for others."""
        entries = self.entries()
        for split in splits:
            entry = entries[split]
            target = next(path for path in self._places(split, entry.record) if not path.exists())
            with staged(target) as draft:
                ScoreFolder(draft)._write(split, entry)
                (draft / PREDICTIONS).mkdir()
                for path in self._files_of(split, entries):  # One may be the user's own, so they are only copied.
                    shutil.copy2(path, draft / PREDICTIONS)
            for name in (SCORES, SCORES_INFO):
                by_split = self._read(name)
                by_split.pop(split, None)
                files.write_json(self.path / name, by_split)
            self._remove_tables(split, entry.record)
            log.info(f"The earlier scores of {split} are kept in {target}.")

    def further(self, result: SplitResult) -> "ScoreFolder":
        """Return the folder among the further evaluations that is for this result."""
        folders = map(ScoreFolder, self._places(result.split, result.record))
        return next(folder for folder in folders if folder.can_take(result))

    def _places(self, split: str, record: EvaluationRecord) -> Iterator[Path]:
        """Return the endless series of folders named after these weights, data and split. The first has no number."""
        model = Path(record.model).name if record.model else f"step {record.step}"
        words = (re.sub(r"[^\w@]+", "-", word).strip("-")[:32] for word in (model, Path(record.data).name, split))
        identity = f"{record.step} {record.weights} {record.conditions}"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:6]
        name = ".".join(word for word in (*words, digest) if word)
        first = self.path / EVALUATIONS / name
        return itertools.chain([first], (first.with_name(f"{name}.{number}") for number in itertools.count(2)))

    def _files_of(self, split: str, entries: Mapping[str, SplitScores]) -> list[Path]:
        """Return the files in predictions/ that are a split's tables, or that are named after it in another way."""
        owners = {
            self.path / predictions_file(owner, table): owner
            for owner, entry in entries.items()
            for table in entry.record.predictions
        }
        paths = [path for path in (self.path / PREDICTIONS).glob("*") if path.is_file()]
        tables = [path for path in paths if owners.get(path) == split]
        return tables + [path for path in paths if path not in owners and split in _splits_in(path.name, entries)]

    def _write(self, split: str, entry: SplitScores) -> None:
        """Write a split's scores and then its record, which so never describes scores that a kill has cut off."""
        files.write_json(self.path / SCORES, self._read(SCORES) | {split: as_json(entry.scores)})
        records = self._read(SCORES_INFO) | {split: entry.record.model_dump()}
        files.write_json(self.path / SCORES_INFO, records)

    def _remove_tables(self, split: str, record: EvaluationRecord) -> None:
        for table in record.predictions:
            (self.path / predictions_file(split, table)).unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, Any]:
        return files.read_json_object(self.path / name) if (self.path / name).exists() else {}


def _splits_in(file_name: str, splits: Iterable[str]) -> list[str]:
    """Return the splits that a file's name mentions as whole words. In test_b.csv that is test_b, and not also test."""
    longest_first = "|".join(map(re.escape, sorted(splits, key=len, reverse=True)))
    return re.findall(rf"(?<![^\W_])({longest_first})(?![^\W_])", file_name)


def _rows_to_keep(examples: int, keep: _Keep) -> int:
    return {"none": 0, "sample": min(examples, _SAMPLE_ROWS), "all": examples}[keep]


def save_predictions(path: Path, table: "PredictionTable", *, whole: bool) -> int:
    """Write a table's rows as JSON Lines, and return their number.

    Unless `whole`, that is a sample, which is the same in every evaluation of a split.
    """
    every = range(table.examples)
    numbers = every if whole else sorted(random.Random(0).sample(every, min(_SAMPLE_ROWS, len(every))))
    # A name that is not Unicode gets the escape that JSON has for it.
    with staged(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number in numbers:
            file.write(json.dumps(_plain(table.row(number)), ensure_ascii=False) + "\n")
    return len(numbers)


def _plain(value: Any) -> Any:
    """Return a value that strict JSON can hold, with floats cut to six digits."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def as_json(figures: Mapping[str, float]) -> dict[str, float | None]:
    """Return the figures with None for each that is not finite, since JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def differing_figures(old: Mapping[str, float], new: Mapping[str, float]) -> list[str]:
    """Return the names of the figures that both have, and that differ by more than rounding."""
    return [
        name
        for name in old
        if name in new and not np.isclose(old[name], new[name], rtol=_ROUNDING, atol=0, equal_nan=True)
    ]


def nearest_figure(metric: str, scores: Mapping[str, float]) -> str:
    """Return the name of the figure in `scores` that stands for `metric`, or "" if none does.

    For a split that is ranked whole, `mean_recall` stands for `candidates/mean_recall`.
    """
    while metric and metric not in scores:
        metric = metric.partition("/")[2]
    return metric


def chance_of(metric: str, scores: Mapping[str, float]) -> float | None:
    """Return the chance level of a figure, if there is one. That of `itm/acc` is the figure `itm/chance_acc`."""
    prefix, slash, name = metric.rpartition("/")
    return scores.get(f"{prefix}{slash}chance_{name}")


def beats_chance(score: float, chance: float, perfect: float, examples: int) -> bool:
    """Return whether `score` lies further above `chance` than luck explains on so many examples.

    Each example scores between 0 and `perfect`, which bounds the variance of a model that only guesses.
    On very few examples that bound is out of reach, and half the way to `perfect` is enough.
    """
    variance = max(chance * (perfect - chance), 0) / max(examples, 1)
    return score > chance + min(_STANDARD_ERRORS * math.sqrt(variance), (perfect - chance) / 2)
