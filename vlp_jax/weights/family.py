"""Model families: a network with the key table that imports and exports it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import pydantic

from vlp_jax.console import log
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.wordpiece import read_tokenizer
from vlp_jax.errors import UserError, closest, some
from vlp_jax.nn.parameters import initialise, parts_of, shapes_of
from vlp_jax.weights.folder import ModelCard, Tokenizer
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Table, Weights

CUSTOM_FAMILY = "custom"


@dataclasses.dataclass(frozen=True)
class ImportPlan:
    """What a kind makes of a source."""

    config: Any
    table: Table
    optional: tuple[str, ...]  # parts that the file may lack
    vocab_size: int
    features: FeatureInfo | None
    heads_assumed: bool
    lowercase: bool | None = None  # if the run's flags decide it, and not the tokeniser's files
    tokenizers: tuple[str, ...] = ()  # folders or hub names to try, if the source has none
    in_config: tuple[str, ...] = ()  # tensors that `config` holds


@dataclasses.dataclass(frozen=True)
class ModelFamily:
    name: str
    config_type: type
    build: Callable[[Any], nn.Module]
    matches: Callable[[Mapping[str, np.ndarray]], bool]
    read: Callable[[TorchCheckpoint, Sequence[int]], ImportPlan]  # the second argument: head counts that the user gave
    write: "Callable[[Any, Weights, str | None], ExportPlan]"  # the last argument: one of `layouts`, or None
    describe: "Callable[[Any, ModelCard, Collection[str]], Documents]" = lambda *_: {}  # given the tensors' names
    backbones: "Callable[[Any], Sequence[Backbone]]" = lambda config: ()
    layouts: tuple[str, ...] = ()
    read_tokenizer: Callable[[Callable[[str], Path | None]], Tokenizer | None] = read_tokenizer

    def config_of(self, card: ModelCard, file: object = "the model's model.json") -> Any:
        try:
            return pydantic.TypeAdapter(self.config_type).validate_python(card.config)
        except pydantic.ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"config.{place} in {file} is damaged. Restore it from a copy.") from error


def family_named(name: str, families: Sequence[ModelFamily]) -> ModelFamily:
    by_name = {kind.name: kind for kind in families}
    if name == CUSTOM_FAMILY and name not in by_name:
        raise UserError("This model is of a recipe of your own. Open it with that class: YourRecipe.load(WORKDIR).")
    if name.lower() not in by_name:
        raise UserError(f"{name!r} is not a kind of model that fits here. {closest(name, by_name)}")
    return by_name[name.lower()]


SAFETENSORS, SAVED, CONFIG = "model.safetensors", "pytorch_model.bin", "config.json"


Documents = dict[str, Any]  # by file name; the ending tells JSON, YAML and `torch.save` apart


class UnfitError(Exception):
    """The original's network cannot compute what this model does. Says why, as a clause."""


@dataclasses.dataclass(frozen=True)
class ExportPlan:
    """What a kind makes of a model: one that computes the same, from the original's parameters alone."""

    config: Any
    weights: Weights
    table: Table
    buffers: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # by the original's names
    wrapper: str | None = None


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A BERT, BART or CLIP inside a model."""

    family: ModelFamily
    config: Any
    parts: tuple[str, ...] = ("trunk/",)  # the beginnings of its paths
    within: str = ""  # what the whole model's paths have before those
    theirs: str = ""  # what tells its names from another trunk's, in a file that has two
    documents: Documents = dataclasses.field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # the parts without which it gives other vectors than the model does
    caveat: str = ""  # what its user must still do to get them

    def weights(self, whole: Weights) -> Weights:
        paths = (path for path in shapes_of(self.family.build(self.config)) if path.startswith(self.parts))
        return {path: whole[self.within + path] for path in paths if self.within + path in whole}


def made_up(kind: ModelFamily, config: Any, whole: Any) -> Weights:
    """New values for the parameters that only the `whole` config has: the original's strict load needs them."""
    if config == whole:
        return {}
    own = shapes_of(kind.build(config))
    fresh = jax.jit(lambda: {p: w for p, w in initialise(kind.build(whole), jax.random.key(0)).items() if p not in own})
    if added := jax.device_get(fresh()):
        log.warning(
            f"The original always has {some(parts_of(added))}, which this model lacks. It is written untrained."
        )
    return added
