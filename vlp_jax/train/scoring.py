"""Evaluates splits, and keeps eval.json, the record of what it scores, and the predictions up to date."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.models.parameters import Params
from vlp_jax.train import hosts, names, predictions
from vlp_jax.train.evaluation import PackRunner
from vlp_jax.train.logs import as_json
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.settings import Settings


class Scoreboard:
    """`model` is given when no run is being trained: empty for the workdir's own, or else the name of another."""

    def __init__(
        self, recipe: Recipe, settings: Settings, splits: Sequence[str], folder: Path, model: str | None = None
    ) -> None:
        selecting = settings.eval_split if model is None else None
        self._evaluators = {split: recipe.evaluator(split, split == selecting) for split in splits}
        self._folder, self._keep, data = folder, settings.keep.predictions, settings.data.path
        self._info = {
            "model": model or None,
            "data": str(path.resolve()) if data and (path := Path(data).expanduser()).exists() else data,
            "metric": settings.best.metric or recipe.score,
        }
        self.latest: dict[str, dict[str, float]] = {}

    def __call__(self, runner: PackRunner, params: Params, step: int, split: str) -> dict[str, float]:
        tables: list[predictions.Table] = []
        runner = dataclasses.replace(runner.using(params, step), offer=tables.append)
        own = {name: float(value) for name, value in self._evaluators[split](runner).items()}
        self.latest[split] = hosts.gathered(own)[0]  # Machines may round differently, and all must decide alike.
        if hosts.is_first():
            self._record(step, split, [] if self._keep == "none" else tables)
        return self.latest[split]

    def _record(self, step: int, split: str, tables: Sequence[predictions.Table]) -> None:
        scores, info, saved = self._read(names.SCORES), self._read(names.SCORES_INFO), {}
        for table in tables:
            rows = predictions.save(self._file(split, table.name), table, whole=self._keep == "all")
            saved[table.name] = {"rows": rows, "examples": table.examples}
        for outdated in info.get(split, {}).get("predictions", {}).keys() - saved.keys():
            self._file(split, outdated).unlink(missing_ok=True)
        info[split] = {"step": step, **self._info, "predictions": saved}
        files.write_text(self._folder / names.SCORES_INFO, json.dumps(info, indent=2) + "\n")
        files.write_json(self._folder / names.SCORES, scores | {split: as_json(self.latest[split])})

    def _file(self, split: str, table: str) -> Path:
        return self._folder / names.predictions_file(split, table)

    def _read(self, name: str) -> dict[str, Any]:
        return files.read_json_object(self._folder / name) if (self._folder / name).exists() else {}
