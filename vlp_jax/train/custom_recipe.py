"""A recipe of a user's own: the class that they write, the adapter to the engine, and the family of its models."""

import abc
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from vlp_jax.console import log
from vlp_jax.data.packing import Pack
from vlp_jax.data.splits import needs_validation
from vlp_jax.data.streams import PackPlan, Source
from vlp_jax.data.user_examples import ExampleTask
from vlp_jax.errors import UserError, closest, some
from vlp_jax.gpus import require_given_gpus
from vlp_jax.nn.losses import masked_average
from vlp_jax.nn.parameters import Params, shapes_of, variables
from vlp_jax.precision import activation_dtype
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.distributed.mesh import GatheredParams
from vlp_jax.train.recipe import (
    Objective,
    Outcome,
    PackPredictions,
    ParameterRule,
    Recipe,
    Runner,
    SplitFacts,
    Training,
    bound,
)
from vlp_jax.train.settings import Settings
from vlp_jax.train.user_network import (
    ListedParameters,
    UserValues,
    build_network,
    checked_loss,
    fields_of,
    require_only_parameters,
    unpadded,
)
from vlp_jax.weights.family import CUSTOM_FAMILY, ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Weights

_OBJECTIVE = "main"


class CustomRecipe(abc.ABC):
    """The base class of a user's own recipe, which is made without arguments.

    A subclass sets `network`, and defines `examples` and `loss`.
    """

    network: ClassVar[type[nn.Module]]
    name: ClassVar[str] = ""  # by which a workdir knows it; by default the class's
    maximise: ClassVar[str] = ""  # the figure whose highest value picks the best checkpoint,
    minimise: ClassVar[str] = "loss"  # or else the one whose lowest does
    options: Mapping[str, Any] = {}  # settings of its own, with their defaults; an instance has the run's

    @abc.abstractmethod
    def examples(self, path: str) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """Return the examples at `config.data.path`, by split. They are dicts of arrays or numbers, shaped alike."""

    @abc.abstractmethod
    def loss(self, outputs: Any, batch: Mapping[str, jax.Array]) -> Mapping[str, jax.Array]:
        """Return a value for each example, by name. The mean of `loss` is trained, and the others are logged."""

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> nn.Module:
        """Return the network, bound to the weights of a workdir: DIR, DIR@best or DIR@STEP."""
        require_given_gpus()
        saved = load_model(os.fspath(model), [CUSTOM])
        return build_network(cls.network, CUSTOM.config_of(saved.card).fields).bind(variables(saved.weights))


def adapt(custom: type[CustomRecipe]) -> type[Recipe]:
    """Return an engine's recipe that runs a user's one."""
    name = custom.__name__
    network = getattr(custom, "network", None)
    if inspect.isabstract(custom):
        raise UserError(f"{name} lacks the method {min(custom.__abstractmethods__)}. Define it.")
    if not (isinstance(network, type) and issubclass(network, nn.Module)):
        raise UserError(
            f"Set {name}.network to a class of flax.linen.Module, not an instance. config.model gives its fields."
        )
    return type(name, (_Adapted,), {"custom": custom})


@dataclasses.dataclass(frozen=True)
class CustomConfig:
    """What a model's card records of a user's network."""

    fields: dict[str, Any]  # of the user's network
    shapes: dict[str, tuple[int, ...]]  # of its parameters, by path


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    raise UserError(
        f"{source.origin} is not a run of a CustomRecipe. Name the workdir of one, or to build on a pretrained "
        "model, write a vlp_jax.Head (docs/heads.md)."
    )


def _write(config: CustomConfig, weights: Weights, layout: str | None) -> ExportPlan:
    raise UnfitError("it is a network of your own")


CUSTOM = ModelFamily(
    name=CUSTOM_FAMILY,
    config_type=CustomConfig,
    build=lambda config: ListedParameters(tuple(config.shapes.items())),
    matches=lambda tensors: True,
    read=_read,
    write=_write,
)


class CustomSettings(Settings):
    """The settings of a user's own recipe."""

    model: UserValues = Field({}, description="The fields of the recipe's `network`.")
    options: UserValues = Field({}, description="The recipe's own settings.")


class _Adapted(Recipe):
    """An engine's recipe around the user's class in `custom`."""

    custom: ClassVar[type[CustomRecipe]]
    settings_type = CustomSettings
    families = (CUSTOM,)
    _opened_once: ClassVar[tuple[CustomRecipe, dict[str, ExampleTask]] | None] = None

    @classmethod
    def _opened(cls, settings: CustomSettings) -> tuple[CustomRecipe, dict[str, ExampleTask]]:
        """Return the user's recipe and its splits. `adapt` makes a class for each job, which lists them once."""
        if cls._opened_once is None:
            recipe = _instance(cls.custom, settings)
            cls._opened_once = recipe, _tasks(recipe, settings)
        return cls._opened_once

    @classmethod
    def starting_model(cls, settings: CustomSettings) -> Model:
        """Return the card, and of `init` the fields that this network has and the weights that fit."""
        start = load_model(settings.init, [CUSTOM]) if settings.init else None
        earlier = CUSTOM.config_of(start.card).fields if start else {}
        known = fields_of(cls.custom.network)
        fields = {key: value for key, value in earlier.items() if key in known} | settings.model
        _, splits = cls._opened(settings)
        shapes = _shapes(_probed(cls.custom, fields, splits["train"]))
        weights = {}
        if start:
            weights = {path: weight for path, weight in start.weights.items() if shapes.get(path) == weight.shape}
            if not weights:
                raise UserError(
                    f"No weight of {settings.init} fits {cls.custom.network.__name__}. Name another in config.init."
                )
            if fresh := sorted(shapes.keys() - weights.keys()):
                log.warning(f"{settings.init} has nothing that fits {some(fresh)}, so those start afresh.")
        return Model(ModelCard(CUSTOM.name, dataclasses.asdict(CustomConfig(fields, shapes)), None, None), weights)

    def __init__(self, settings: CustomSettings, card: ModelCard) -> None:
        self._recipe, self._splits = self._opened(settings)
        config = CUSTOM.config_of(card)
        dtype = activation_dtype(settings.precision)
        self.model = _probed(self.custom, config.fields | settings.model, self._splits["train"], dtype)
        if differing := sorted({path for path, _ in _shapes(self.model).items() ^ config.shapes.items()}):
            raise UserError(
                f"{self.custom.network.__name__} no longer fits the saved weights, at {some(differing)}. "
                "Restore it, or train in another workdir with config.init set to this one."
            )
        self.score = self._recipe.maximise or self._recipe.minimise
        self.lowest = not self._recipe.maximise
        self.objectives = {_OBJECTIVE: Objective(self._outcome)}

    def parameter_rule(self, path: str) -> ParameterRule:
        return ParameterRule(decayed=not path.endswith(("bias", "scale")), layer=0, top=0)

    def sources(self) -> Sequence[Source]:
        return [Source(_OBJECTIVE, "main", self._splits["train"], 1)]

    def splits(self) -> Sequence[str]:
        return list(self._splits)

    def describe(self, split: str) -> SplitFacts:
        task = self._splits[split]
        return SplitFacts(task.whole_fingerprint, {"examples": len(task)})

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        if split not in self._splits:
            raise UserError(f"config.eval_split={split} is not a split of the examples. {closest(split, self._splits)}")

        def row(plan: PackPlan, values: Mapping[str, np.ndarray], place: int) -> dict[str, Any]:
            return {"example": plan.drawn["example"][place]} | {name: rows[place] for name, rows in values.items()}

        predictions = PackPredictions("examples", lambda params, pack: self._values(params, pack, None)[1], row)
        return lambda runner: runner.outcome(_OBJECTIVE, self._outcome, self._splits[split], predictions)

    def table(self, scores: Mapping[str, Mapping[str, float]]) -> str:
        lines = []
        for split, figures in scores.items():
            cells = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
            lines.append(f"{split}: {cells}")
        return "\n".join(lines)

    def _values(self, params: Params, pack: Pack, training: Training | None) -> tuple[Any, dict[str, jax.Array]]:
        """Return the network's outputs for a pack, and the user's values for each of its examples."""
        # Padding repeats an example, so that a loss which is not finite on zeros cannot spoil the gradient.
        batch = jax.tree.map(functools.partial(unpadded, pack["real"]), pack["batch"], self._splits["train"].first)
        outputs = bound(self.model, dict(GatheredParams(params)), training)(batch)
        values = self._recipe.loss(outputs, batch)
        return outputs, checked_loss(values, f"{self.custom.__name__}.loss", len(pack["real"]))

    def _outcome(self, params: Params, pack: Pack, training: Training | None) -> Outcome:
        outputs, values = self._values(params, pack, training)
        means = {name: masked_average(value_N, pack["real"]) for name, value_N in values.items()}
        named = outputs if isinstance(outputs, Mapping) else {"outputs": outputs}
        return Outcome({"own_loss": means.pop("loss")}, means, {**named, "real": pack["real"]})


def _instance(custom: type[CustomRecipe], settings: CustomSettings) -> CustomRecipe:
    """Make the user's recipe, with the run's options."""
    if unknown := sorted(settings.options.keys() - custom.options.keys()):
        raise UserError(
            f"config.options.{unknown[0]} is not in {custom.__name__}.options. Add it there, with its default."
        )
    recipe = custom()
    recipe.options = {**custom.options, **settings.options}
    return recipe


def _tasks(recipe: CustomRecipe, settings: CustomSettings) -> dict[str, ExampleTask]:
    """Return a task for each split of the user's examples, and hold out `val` if there is none."""
    splits = recipe.examples(settings.data.path)
    source = f"{type(recipe).__name__}.examples"
    if not isinstance(splits, Mapping) or not len(splits.get("train", ())):
        raise UserError(f"{source} gives no training examples. Return a dict such as {{'train': [...], 'val': [...]}}.")
    for split, examples in splits.items():
        if isinstance(examples, Mapping):
            raise UserError(
                f"The split {split} of {source} is a dict. Make it a sequence, with a dict for each example."
            )
    tasks = {
        split: ExampleTask(examples, settings.examples_per_pack, f"the split {split} of {source}")
        for split, examples in splits.items()
        if len(examples)
    }
    if needs_validation(tasks, settings.data.held_out):
        tasks |= tasks["train"].divided(settings.data.held_out)
    return tasks


class _Probed(nn.Module):
    """The user's network, with the method that the engine initialises models by."""

    network: nn.Module
    example: tuple[tuple[str, str, tuple[int, ...]], ...]

    def setup(self) -> None:
        nn.share_scope(self, self.network)  # The parameters keep the paths that the network gives them.

    def __call__(self, batch: Pack) -> Any:
        return self.network(batch)

    def probe(self) -> None:
        self({name: jnp.zeros((1, *shape), dtype) for name, dtype, shape in self.example})


def _probed(custom: type[CustomRecipe], fields: dict[str, Any], task: ExampleTask, dtype: Any = jnp.float32) -> _Probed:
    example = tuple((name, array.dtype.name, array.shape) for name, array in task.first.items())
    return _Probed(build_network(custom.network, fields, dtype), example)


def _shapes(model: _Probed) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the parameters, and refuse a network that has other state too."""
    require_only_parameters(model.network, jax.eval_shape(lambda: model.init(jax.random.key(0), method="probe")))
    return {path: leaf.shape for path, leaf in shapes_of(model).items()}
