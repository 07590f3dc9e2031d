"""What a training system gives to the rest of the program."""

import dataclasses
from collections.abc import Mapping, Sequence

from vlp_jax.heads.trunk import Trunk
from vlp_jax.inference.predictor import Predictor
from vlp_jax.migration.table import Original
from vlp_jax.report.cards import ExampleCard
from vlp_jax.train.recipe import Recipe
from vlp_jax.weights.family import ModelFamily


@dataclasses.dataclass(frozen=True)
class System:
    """One training system. Its folder defines it as `SYSTEM` in `system.py`, and `catalogue.py` lists that folder."""

    recipes: Mapping[str, type[Recipe]]  # The ways to train it, by the name in `config.recipe`.
    families: Sequence[ModelFamily]  # Its networks, which `convert`, `export` and `config.init` then know.
    predictors: Sequence[type[Predictor]] = ()  # Its trained models in use, for `predict` and `load`.
    example_cards: Sequence[ExampleCard] = ()  # How `report` draws its predictions. Without any, it lists their fields.
    original: Original | None = None  # The original's scripts and options, for `migrate`.
    trunks: Sequence[type[Trunk]] = ()  # Its models as the lower part of a user's own head.
