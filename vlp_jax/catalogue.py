"""The list of systems. The commands learn of recipes, model families and predictors here, and nowhere else.

A system is imported when it is first asked for, so that a command which needs none starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlp_jax.heads.trunk import Trunk
    from vlp_jax.inference.predictor import Predictor
    from vlp_jax.migration.table import Original
    from vlp_jax.report.cards import ExampleCard
    from vlp_jax.system import System
    from vlp_jax.train.recipe import Recipe
    from vlp_jax.weights.family import ModelFamily

# Each system's name, and the package whose `system.py` defines its `SYSTEM`.
SYSTEMS = {
    "clip": "vlp_jax.recipes.clip",
    "lightningdot": "vlp_jax.recipes.lightningdot",
    "uniter": "vlp_jax.recipes.uniter",
    "oscar": "vlp_jax.recipes.oscar",
    "mabsa": "vlp_jax.recipes.mabsa",
    "clip4mc": "vlp_jax.recipes.clip4mc",
    "affection": "vlp_jax.recipes.affection",
}


def systems() -> "dict[str, System]":
    """Return every system by its name."""
    return {name: _system(name) for name in SYSTEMS}


def _system(name: str) -> "System":
    return importlib.import_module(f"{SYSTEMS[name]}.system").SYSTEM


def recipes() -> "dict[str, type[Recipe]]":
    """Return every recipe by the name that `config.recipe` gives it."""
    return {name: recipe for system in systems().values() for name, recipe in system.recipes.items()}


def families() -> "list[ModelFamily]":
    """Return every model family, in the order in which they are tried on a file.

    The plain backbones come last, because a system's file also holds the tensors of its backbone.
    """
    from vlp_jax.backbones.bart.weights import BART
    from vlp_jax.backbones.bert.weights import BERT
    from vlp_jax.backbones.clip.siglip import SIGLIP
    from vlp_jax.backbones.clip.weights import CLIP

    of_systems = [family for system in systems().values() for family in system.families]
    return [*of_systems, SIGLIP, CLIP, BART, BERT]


def predictors() -> "list[type[Predictor]]":
    """Return every class that applies a trained model."""
    return [predictor for system in systems().values() for predictor in system.predictors]


def predictors_of(kind: str) -> "list[type[Predictor]]":
    """Return the predictors of a model family, from the first system that has any. No later system is imported."""
    for system in map(_system, SYSTEMS):
        if found := [cls for cls in system.predictors if any(family.name == kind for family in cls.families)]:
            return found
    return []


def trunks() -> "list[type[Trunk]]":
    """Return every class that puts a pretrained model under a user's own head."""
    from vlp_jax.heads.region_trunks import BertTrunk

    return [*(trunk for system in systems().values() for trunk in system.trunks), BertTrunk]


def example_cards(recipe: str) -> "list[ExampleCard]":
    """Return the cards that draw a recipe's predictions in a report. A recipe of no system has none."""
    return [card for system in systems().values() if recipe in system.recipes for card in system.example_cards]


def originals() -> "dict[str, Original]":
    """Return the original of each system that has one, by the system's name."""
    return {name: system.original for name, system in systems().items() if system.original}
