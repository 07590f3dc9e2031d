"""The base of a user's own recipe: a Flax module, examples of fixed shapes, and a loss."""

import abc
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, JsonValue

from vlp_jax.data.layout import Pack
from vlp_jax.data.mixing import Source
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.user_examples import ExampleTask
from vlp_jax.errors import UserError, closest
from vlp_jax.models import parameters
from vlp_jax.models.parameters import Params
from vlp_jax.nn.losses import over
from vlp_jax.train.loading import load_model_of_kind
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.predictions import Guesses
from vlp_jax.train.recipe import Objective, Outcome, Recipe, Role, Runner, Training, bound
from vlp_jax.train.settings import Settings
from vlp_jax.train.sharding import Opened
from vlp_jax.weights.convert import Kind
from vlp_jax.weights.folder import Model, ModelCard

_OBJECTIVE = "main"


class CustomSettings(Settings):
    model: dict[str, JsonValue] = Field({}, description="The fields of the recipe's `network`.")


@dataclasses.dataclass(frozen=True)
class _Config:
    """What the model card holds: enough to find the parameters' shapes without the data."""

    fields: dict[str, Any]
    example: dict[str, tuple[str, tuple[int, ...]]]  # the type and shape of each array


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


class CustomRecipe(Recipe):
    """A subclass sets `network`, and defines `examples` and `loss`."""

    network: ClassVar[type[nn.Module]]
    settings_type, score = CustomSettings, "loss"

    def __init_subclass__(cls) -> None:
        def from_pytorch(source: Any, heads: Any) -> Any:
            raise UserError(f"{source.origin} is not a run of {cls.__name__}. Name the workdir of one.")

        cls.kinds = (Kind(cls.__name__.lower(), _Config, cls._build, lambda tensors: True, from_pytorch),)

    @classmethod
    @abc.abstractmethod
    def examples(cls, path: str) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """By split, for `config.data.path`. An example is a dict of arrays or numbers, shaped like every other."""

    @abc.abstractmethod
    def loss(self, outputs: Any, batch: Pack) -> Mapping[str, jax.Array]:
        """A value for each example, by name. The mean of `loss` is trained, and the others are logged."""

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> nn.Module:
        """The network, bound to the weights of a workdir: DIR, DIR@best or DIR@STEP."""
        found = load_model_of_kind(os.fspath(model), cls.kinds[0])
        return cls._build(cls.kinds[0].config_of(found.card)).network.bind(parameters.variables(found.weights))

    @classmethod
    def starting_model(cls, settings: CustomSettings) -> Model:
        if settings.init:
            return load_model_of_kind(settings.init, cls.kinds[0])
        config = _Config(settings.model, cls._tasks(settings)["train"].layout)
        return Model(ModelCard(cls.kinds[0].name, json.loads(json.dumps(dataclasses.asdict(config))), None, None), {})

    def __init__(self, settings: CustomSettings, card: ModelCard) -> None:
        config, self._splits = self.kinds[0].config_of(card), self._tasks(settings)
        for key in (key for key, value in settings.model.items() if config.fields.get(key) != value):
            raise UserError(f"config.model.{key} is not that of the model that the run starts from. Remove it.")
        self.model = self._build(config, activation_dtype(settings.precision))
        self.objectives = {_OBJECTIVE: Objective(self._outcome)}

    def role(self, path: str) -> Role:
        return Role(decayed=not path.endswith(("bias", "scale")), layer=0, top=0)

    def sources(self) -> Sequence[Source]:
        return [Source(_OBJECTIVE, "main", self._splits["train"], 1)]

    def splits(self) -> Sequence[str]:
        return list(self._splits)

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        if split not in self._splits:
            raise UserError(f"config.eval_split={split} is not a split of the examples. {closest(split, self._splits)}")

        def row(plan: PackPlan, values: Mapping[str, np.ndarray], place: int) -> dict[str, Any]:
            return {"example": plan.drawn["example"][place]} | {name: own[place] for name, own in values.items()}

        guesses = Guesses("examples", lambda params, pack: self._values(params, pack, None)[1], row)
        return lambda runner: runner.outcome(_OBJECTIVE, self._outcome, self._splits[split], guesses)

    def summary(self, scores: Mapping[str, Mapping[str, float]], workdir: Path) -> str:
        return "\n".join(
            f"{split}: {', '.join(f'{name} {value:.4g}' for name, value in own.items())}"
            for split, own in scores.items()
        )

    @classmethod
    def _tasks(cls, settings: CustomSettings) -> dict[str, ExampleTask]:
        splits, source = cls.examples(settings.data.path), f"{cls.__name__}.examples"
        if not isinstance(splits, Mapping) or not len(splits.get("train", ())):
            raise UserError(
                f"{source} gives no training examples. Return a dict such as {{'train': [...], 'val': [...]}}."
            )
        return {
            split: ExampleTask(own, settings.examples_per_pack, f"the split {split} of {source}")
            for split, own in splits.items()
            if len(own)
        }

    @classmethod
    def _build(cls, config: _Config, dtype: Any = jnp.float32) -> _Probed:
        if not hasattr(cls, "network"):
            raise UserError(f"{cls.__name__} has no `network`. Set it to a class of flax.linen.Module.")
        declared = {
            field.name: field for field in dataclasses.fields(cls.network) if field.name not in ("parent", "name")
        }
        for key in config.fields.keys() - declared.keys():
            raise UserError(f"config.model.{key} is not a field of {cls.network.__name__}. {closest(key, declared)}")
        fields = jax.tree.map(_hashable, config.fields, is_leaf=lambda node: isinstance(node, list))
        try:
            network = cls.network(**({"dtype": dtype} if "dtype" in declared else {}) | fields)
        except TypeError as error:
            raise UserError(f"{error}. Set it as config.model.NAME.") from error
        return _Probed(network, tuple((name, *kind) for name, kind in config.example.items()))

    def _values(self, params: Params, pack: Pack, training: Training | None) -> tuple[Any, dict[str, jax.Array]]:
        # Padding repeats an example, so that a loss which is not finite on zeros cannot spoil the gradient.
        batch = jax.tree.map(functools.partial(_unpadded, pack["real"]), pack["batch"], self._splits["train"].first)
        outputs = bound(self.model, dict(Opened(params)), training)(batch)
        values, source = self.loss(outputs, batch), f"{type(self).__name__}.loss"
        if not isinstance(values, Mapping) or "loss" not in values:
            raise UserError(f"{source} must return a dict with the key 'loss'.")
        for name in (name for name, own in values.items() if jnp.shape(own) != pack["real"].shape):
            raise UserError(
                f"{source} gives {name} the shape {jnp.shape(values[name])}. "
                f"Return a value for each example, {pack['real'].shape}, and leave the mean to the engine."
            )
        return outputs, dict(values)

    def _outcome(self, params: Params, pack: Pack, training: Training | None) -> Outcome:
        outputs, values = self._values(params, pack, training)
        means = {name: over(own_N, pack["real"]) for name, own_N in values.items()}
        named = outputs if isinstance(outputs, Mapping) else {"outputs": outputs}
        return Outcome({"own_loss": means.pop("loss")}, means, {**named, "real": pack["real"]})


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _unpadded(real_N: jax.Array, rows: jax.Array, example: np.ndarray) -> jax.Array:
    return jnp.where(real_N.reshape(-1, *[1] * example.ndim), rows, example)
