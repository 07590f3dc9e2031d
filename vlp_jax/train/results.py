"""Where scores and predictions are kept. Only the interim scores of a run in training are ever replaced."""

import dataclasses
import hashlib
import itertools
import math
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pydantic

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.train import names, predictions
from vlp_jax.train.logs import as_json
from vlp_jax.train.records import Evaluation, SavedTable

Keep = Literal["sample", "all", "none"]
_ROUNDING = 1e-3  # by which a repeated evaluation may differ, as on another device


@dataclasses.dataclass(frozen=True)
class Result:
    """All that the evaluation of one split gave."""

    split: str
    record: Evaluation
    scores: dict[str, float]
    tables: list[predictions.PredictionTable]
    texts: dict[str, str]  # files in an original's format, by name


class SplitScores(NamedTuple):
    """What a folder holds of one split."""

    record: Evaluation
    scores: dict[str, float]


class ScoreFolder:
    """A folder with eval.json, eval_info.json and predictions: a workdir, or one of its further evaluations."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self) -> dict[str, SplitScores]:
        """Return the scored splits."""
        records, entries = self._read(names.SCORES_INFO), {}
        for split, figures in self._read(names.SCORES).items():
            try:
                record = Evaluation.model_validate(records.get(split, {}))
                scores = {name: math.nan if value is None else float(value) for name, value in figures.items()}
            except (pydantic.ValidationError, AttributeError, TypeError, ValueError) as error:
                raise UserError(
                    f"The entry {split} of {self.path / names.SCORES} or {names.SCORES_INFO} is damaged. "
                    "Move both files away, and run the command again."
                ) from error
            entries[split] = SplitScores(record, scores)
        return entries

    def can_take(self, result: Result) -> bool:
        """Return whether `add` would lose nothing: the split is new here, or the result confirms its scores."""
        held = self.entries().get(result.split)
        if held is None or held.record.interim:
            return True
        return result.record.repeats(held.record) and not differing_figures(held.scores, result.scores)

    def add(self, result: Result, keep: Keep) -> None:
        """Record a result for which `can_take` is true. Of one that is here already, it adds only what is missing."""
        held = self.entries().get(result.split)
        if held and held.record.interim:
            self._remove_tables(result.split, held.record)
            held = None
        saved = dict(held.record.predictions) if held else {}
        for table in result.tables:
            path = self.path / names.predictions_file(result.split, table.name)
            present = saved[table.name].rows if table.name in saved and path.exists() else 0
            if _rows_to_keep(table.examples, keep) > present:
                rows = predictions.save(path, table, whole=keep == "all")
                saved[table.name] = SavedTable(rows=rows, examples=table.examples)
        for name, text in result.texts.items():
            path = self.path / names.PREDICTIONS / name
            if not (held and path.exists()):
                files.write_text(path, text)
        scores = result.scores | held.scores if held else result.scores
        self._write(result.split, SplitScores(result.record.model_copy(update={"predictions": saved}), scores))

    def set_aside(self, split: str) -> None:
        """Move a split's scores and predictions to the further evaluations, to make room for others."""
        entry = self.entries()[split]
        target = next(path for path in self._places(split, entry.record) if not path.exists())
        with files.staged(target) as draft:
            ScoreFolder(draft)._write(split, entry)
            (draft / names.PREDICTIONS).mkdir()
            for path in (self.path / names.PREDICTIONS).glob("*"):
                if split in path.name and path.is_file():  # It may be the user's own, so it is only copied.
                    shutil.copy2(path, draft / names.PREDICTIONS)
        for name in (names.SCORES, names.SCORES_INFO):
            files.write_json(self.path / name, {key: own for key, own in self._read(name).items() if key != split})
        self._remove_tables(split, entry.record)
        log.info(f"The earlier scores of {split} are kept in {target}.")

    def further(self, result: Result) -> "ScoreFolder":
        """Return the folder among the further evaluations that is for this result."""
        folders = map(ScoreFolder, self._places(result.split, result.record))
        return next(folder for folder in folders if folder.can_take(result))

    def _places(self, split: str, record: Evaluation) -> Iterator[Path]:
        """The folders that are named after these weights, data and split. The first has no number."""
        model = Path(record.model).name if record.model else f"step {record.step}"
        words = (re.sub(r"[^\w@]+", "-", word).strip("-")[:32] for word in (model, Path(record.data).name, split))
        identity = f"{record.step} {record.weights} {record.conditions}"
        name = ".".join([*filter(None, words), hashlib.sha256(identity.encode()).hexdigest()[:6]])
        first = self.path / names.EVALUATIONS / name
        return itertools.chain([first], (first.with_name(f"{name}.{number}") for number in itertools.count(2)))

    def _write(self, split: str, entry: SplitScores) -> None:
        """The record comes last, so that it never describes scores that a kill kept from being written."""
        files.write_json(self.path / names.SCORES, self._read(names.SCORES) | {split: as_json(entry.scores)})
        records = self._read(names.SCORES_INFO) | {split: entry.record.model_dump()}
        files.write_json(self.path / names.SCORES_INFO, records)

    def _remove_tables(self, split: str, record: Evaluation) -> None:
        for table in record.predictions:
            (self.path / names.predictions_file(split, table)).unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, Any]:
        return files.read_json_object(self.path / name) if (self.path / name).exists() else {}


def _rows_to_keep(examples: int, keep: Keep) -> int:
    return {"none": 0, "sample": min(examples, predictions.SAMPLE), "all": examples}[keep]


def differing_figures(old: Mapping[str, float], new: Mapping[str, float]) -> list[str]:
    """Return the names of the figures that both have, and that differ by more than rounding."""
    return [
        name
        for name in old
        if name in new and not np.isclose(old[name], new[name], rtol=_ROUNDING, atol=0, equal_nan=True)
    ]
