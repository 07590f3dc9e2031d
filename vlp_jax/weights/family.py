"""Model families: a network with the key table that imports and exports it.

`ModelFamily` is the contract. The other classes are what its hooks return.
"""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import pydantic

from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.questions.answer_list import read_answer_list
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.errors import UserError, closest, some
from vlp_jax.nn.parameters import initialise, parts_of, shapes_of
from vlp_jax.weights.folder import ModelCard, Tokenizer
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint, invalid_field
from vlp_jax.weights.tables import Table, Tensors, Weights

CUSTOM_FAMILY = "custom"  # The family of every `CustomRecipe`'s model. The catalogue does not list it.

ConfigFiles = dict[str, Any]  # Contents by file name. The ending chooses JSON, YAML, pickle or else `torch.save`.
Outputs = dict[str, Any]  # A network's arrays, by name.


@dataclasses.dataclass(frozen=True)
class ModelFamily:
    """A network with its key table. It says whether a PyTorch file is its own, imports that, and exports it again.

    A config dataclass, a network and a key table are enough for `convert`, `export` and `config.init`:

        TOY = ModelFamily("toy", ToyConfig, Toy, key_table=lambda config: linear("output", "fc"))

    Export then writes the config's fields as config.json, and import reads them from there. A family whose files
    another program wrote replaces those defaults with hooks. One without a `key_table` needs the first three.

    Attributes:
        name: The `kind` in a model's card, and the value of `--kind`, in lower case.
        config_type: A frozen dataclass of the network's sizes and options. A model's card stores it as JSON.
        build: Makes the network of a config. The network's `probe` method runs every parameter on a made-up input.
        matches: Hook that says whether a checkpoint is of this family.
        read: Hook that plans the import of a checkpoint, given the head counts in `--heads`.
        write: Hook that plans the export of a config and weights, in one of `layouts` or, for None, the usual one.
        config_files: Hook that returns the files to write beside exported tensors, given the tensors' names.
        key_table: Returns the key table of a config, on which the defaults of the hooks rest.
        layouts: The values of `export --layout` that `write` knows.
        backbones: Returns the backbones inside a model. `export --layout transformers` writes the first, and
            `convert --verify` checks them all.
        counterpart: How to compare the network with `transformers`, if the family is itself a backbone.
        tokenizer_type: The class of the tokeniser that a model needs. With None it needs none, but keeps any it has.
        usual_tokenizers: Hub names by the size of the vocabulary, for checkpoints that come without a tokeniser.
        model_types: Further values of `model_type` in a config.json that mean this family.
    """

    name: str
    config_type: type
    build: Callable[[Any], nn.Module]
    matches: Callable[[TorchCheckpoint], bool] | None = None
    read: "Callable[[TorchCheckpoint, Sequence[int]], ImportPlan] | None" = None
    write: "Callable[[Any, Weights, str | None], ExportPlan] | None" = None
    config_files: Callable[[Any, ModelCard, Collection[str]], ConfigFiles] | None = None
    key_table: Callable[[Any], Table] | None = None
    layouts: tuple[str, ...] = ()
    backbones: "Callable[[Any], Sequence[Backbone]]" = lambda config: ()
    counterpart: "Counterpart | None" = None
    tokenizer_type: type[Tokenizer] | None = None
    usual_tokenizers: Mapping[int, str] = dataclasses.field(default_factory=dict, hash=False)
    model_types: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.key_table and not (self.matches and self.read and self.write):
            raise TypeError(f"The model family {self.name} needs a key_table, or else matches, read and write.")

    def config_of(self, card: ModelCard, file: object = "the model's model.json") -> Any:
        """Return a card's config as a `config_type`. An error names `file` as the card's place."""
        try:
            return pydantic.TypeAdapter(self.config_type).validate_python(card.config)
        except pydantic.ValidationError as error:
            raise UserError(f"config.{invalid_field(error)} in {file} is damaged. Restore it from a copy.") from error

    def shapes(self, config: Any) -> dict[str, jax.ShapeDtypeStruct]:
        """Return the shape of each of the network's parameters, by path."""
        return shapes_of(self.build(config))

    def expected_shapes(self, config: Any, *, cached: bool = False) -> dict[str, tuple[int, ...]]:
        """Return `shapes` as plain tuples, to check a file with.

        Tracing a network takes longer than a query does. `cached` shapes are kept until the package's code changes.
        """

        def traced() -> dict[str, tuple[int, ...]]:
            return {path: leaf.shape for path, leaf in self.shapes(config).items()}

        if not cached:
            return traced()
        inputs = (self.name, config, _code_stamps())
        try:
            stored = CachedArrays("shapes", inputs, lambda: {"json": np.array([json.dumps(traced())], "S")})
            return {path: tuple(shape) for path, shape in json.loads(stored["json"].item()).items()}
        except (OSError, UserError, ValueError):  # The cache is read-only or damaged, and would only have saved time.
            return traced()

    def is_named_in(self, config: Mapping[str, Any]) -> bool:
        """Say whether a config.json has this family as its `model_type`."""
        return config.get("model_type") in (self.name, *self.model_types)

    def recognises(self, source: TorchCheckpoint) -> bool:
        """Say whether a checkpoint is of this family.

        By default it is if its config.json names the family, or if it has every tensor of the key table.
        """
        if self.matches:
            return self.matches(source)
        if self.is_named_in(source.config):
            return True
        try:
            table = self.plan_import(source).table
        except UserError:
            return False
        return all(entry.names_in(source.tensors) for entry in table)

    def plan_import(self, source: TorchCheckpoint, heads: Sequence[int] = ()) -> "ImportPlan":
        """Return the config and key table of a checkpoint. By default, its config.json has the config's fields."""
        if self.read:
            return self.read(source, heads)
        assert self.key_table
        try:
            config: Any = pydantic.TypeAdapter(self.config_type).validate_python(source.config)
        except pydantic.ValidationError as error:
            raise UserError(
                f"The config of {source.origin} has no valid {invalid_field(error)}. "
                f"Put its {CONFIG} beside it, or give that with --model-config."
            ) from error
        return ImportPlan(config, self.key_table(config), vocab_size=getattr(config, "vocab_size", None))

    def plan_export(self, config: Any, weights: Weights, layout: str | None = None) -> "ExportPlan":
        """Return what to write for a model. By default, that is its weights as they are, by the key table."""
        if self.write:
            return self.write(config, weights, layout)
        assert self.key_table
        return ExportPlan(config, weights, self.key_table(config))

    def describe(self, config: Any, card: ModelCard, tensor_names: Collection[str]) -> ConfigFiles:
        """Return the files to write beside exported tensors. By default, config.json has the config's fields."""
        if self.config_files:
            return self.config_files(config, card, tensor_names)
        return {CONFIG: {"model_type": self.name} | dataclasses.asdict(config)}

    def untrained_weights(self, config: Any, full_config: Any) -> Weights:
        """Return new values for the parameters that only `full_config` has, which an original's strict load needs."""
        if config == full_config:
            return {}
        trained = self.shapes(config)

        def initialise_the_rest() -> dict[str, jax.Array]:
            params = initialise(self.build(full_config), jax.random.key(0))
            return {path: weight for path, weight in params.items() if path not in trained}

        untrained = jax.device_get(jax.jit(initialise_the_rest)())
        if untrained:
            parts = some(parts_of(untrained))
            log.warning(f"The original always has {parts}, which this model lacks. It is written untrained.")
        return untrained


@dataclasses.dataclass(frozen=True)
class ImportPlan:
    """What a family reads in a checkpoint: the model's config, and the key table that fits the file's names."""

    config: Any
    table: Table
    optional: tuple[str, ...] = ()  # Path prefixes of the parts, such as heads, that the file may lack as a whole.
    vocab_size: int | None = None  # A tokeniser with more pieces is refused.
    features: FeatureInfo | None = None  # The region features that the model was trained on.
    heads_assumed: bool = False  # The number of attention heads is a guess.
    lowercase: bool | None = None  # Set if the run's flags decide this, and not the tokeniser's files.
    tokenizers: tuple[str, ...] = ()  # Folders or hub names to try if the source has no tokeniser.
    in_config: tuple[str, ...] = ()  # Tensors whose values `config` holds, and which are thus not reported as ignored.
    read_answers: Callable[[Path], tuple[str, ...]] = read_answer_list  # It gives them in the order of the logits.


@dataclasses.dataclass(frozen=True)
class ExportPlan:
    """What a family writes for a model: one that computes the same, from the original's parameters alone."""

    config: Any
    weights: Weights
    table: Table
    buffers: Tensors = dataclasses.field(default_factory=dict)  # Further tensors, under the original's names.
    wrapper: str | None = None  # The key under which the original's file has its state dict.


class UnfitError(Exception):
    """A `write` hook's refusal of a model that the original's network cannot compute. It says why, as a clause."""


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A network inside a model that `transformers` also has."""

    family: ModelFamily
    config: Any
    parts: tuple[str, ...] = ("trunk/",)  # Path prefixes of those parts of the family's network that the model has.
    prefix: str = ""  # What the model's paths have before the backbone's own, such as "text/".
    name_mark: str = ""  # What its PyTorch names contain and another backbone's do not, in a file that has two.
    config_files: ConfigFiles = dataclasses.field(default_factory=dict)  # These replace its family's files.
    lacks: tuple[str, ...] = ()  # The model's parts without which it gives other vectors than the model does.
    caveat: str = ""  # What its user must still do to get the model's vectors.

    def weights(self, model_weights: Weights) -> Weights:
        """Return the backbone's share of a model's weights, under the backbone's own paths."""
        paths = [path for path in self.family.shapes(self.config) if path.startswith(self.parts)]
        return {path: model_weights[self.prefix + path] for path in paths if self.prefix + path in model_weights}


@dataclasses.dataclass(frozen=True)
class Counterpart:
    """How `convert --verify` runs a backbone here and in `transformers`. None of these functions imports PyTorch.

    Attributes:
        adapt: Returns the config and state dict for `transformers` from a file's tensors. It must not use the key
            table, which is what the comparison tests.
        inputs: Draws random inputs for a config.
        run_jax: Runs our bound network on those inputs.
        run_torch: Runs the model of `transformers` on them, and names its outputs alike.
    """

    adapt: Callable[[Backbone, Tensors], tuple[dict[str, Any], Tensors]]
    inputs: Callable[[Any, np.random.Generator], Sequence[np.ndarray]]
    run_jax: Callable[..., Outputs]
    run_torch: Callable[..., Outputs]


def _code_stamps() -> list[tuple[int, int]]:
    """Return the size and the date of each of the package's modules."""
    statuses = map(Path.stat, Path(__file__).parent.parent.rglob("*.py"))
    return sorted((status.st_size, status.st_mtime_ns) for status in statuses)


def family_named(name: str, families: Sequence[ModelFamily]) -> ModelFamily:
    """Return the family that a card or `--kind` names."""
    by_name = {family.name: family for family in families}
    if name == CUSTOM_FAMILY and name not in by_name:
        raise UserError("This model is of a recipe of your own. Open it with that class: YourRecipe.load(WORKDIR).")
    if name.lower() not in by_name:
        raise UserError(f"{name!r} is not a kind of model that fits here. {closest(name, by_name)}")
    return by_name[name.lower()]
