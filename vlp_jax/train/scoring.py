"""Evaluates splits, and keeps eval.json up to date."""

from collections.abc import Sequence
from pathlib import Path

from vlp_jax import files
from vlp_jax.models.parameters import Params
from vlp_jax.train import hosts, workdir
from vlp_jax.train.evaluation import PackRunner
from vlp_jax.train.logs import as_json
from vlp_jax.train.recipe import Recipe


class Scoreboard:
    def __init__(self, recipe: Recipe, splits: Sequence[str], selecting: str | None, folder: Path) -> None:
        self._evaluators = {split: recipe.evaluator(split, split == selecting) for split in splits}
        self._path = folder / workdir.SCORES
        self.latest: dict[str, dict[str, float]] = {}

    def __call__(self, runner: PackRunner, params: Params, step: int, split: str) -> dict[str, float]:
        own = {name: float(value) for name, value in self._evaluators[split](runner.using(params, step)).items()}
        self.latest[split] = hosts.gathered(own)[0]  # Machines may round differently, and all must decide alike.
        if hosts.is_first():
            earlier = files.read_json_object(self._path) if self._path.exists() else {}
            files.write_json(self._path, earlier | {split: as_json(self.latest[split])})
        return self.latest[split]
