"""Makes an engine's recipe of a user's `CustomRecipe`."""

import ast
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BeforeValidator, Field, JsonValue

from vlp_jax.console import log
from vlp_jax.data.layout import Pack
from vlp_jax.data.splits import needs_validation
from vlp_jax.data.streams import PackPlan, Source
from vlp_jax.data.user_examples import ExampleTask
from vlp_jax.errors import UserError, closest, some
from vlp_jax.nn.losses import over
from vlp_jax.nn.parameters import Params, shapes_of
from vlp_jax.train.checkpoint.loading import load_model_of_family
from vlp_jax.train.custom import CUSTOM, CustomConfig, CustomRecipe, build_network, fields_of
from vlp_jax.train.distributed.mesh import Opened
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.predictions import PackPredictions
from vlp_jax.train.recipe import Objective, Outcome, ParameterRule, Recipe, Runner, SplitFacts, Training, bound
from vlp_jax.train.settings import Settings
from vlp_jax.weights.folder import Model, ModelCard

_OBJECTIVE = "main"


def _literal(value: Any) -> Any:
    """A flag's value is text, and nothing declares these settings' types."""
    if isinstance(value, str):
        with contextlib.suppress(SyntaxError, ValueError):
            value = ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    return list(map(_literal, value)) if isinstance(value, tuple) else value


_Values = dict[str, Annotated[JsonValue, BeforeValidator(_literal)]]


class CustomSettings(Settings):
    model: _Values = Field({}, description="The fields of the recipe's `network`.")
    options: _Values = Field({}, description="The recipe's own settings.")


def adapted(custom: type[CustomRecipe]) -> type[Recipe]:
    name, network = custom.__name__, getattr(custom, "network", None)
    if inspect.isabstract(custom):
        raise UserError(f"{name} lacks the method {min(custom.__abstractmethods__)}. Define it.")
    if not (isinstance(network, type) and issubclass(network, nn.Module)):
        raise UserError(
            f"Set {name}.network to a class of flax.linen.Module, not an instance. config.model gives its fields."
        )
    return type(name, (_Adapted,), {"custom": custom})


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


class _Adapted(Recipe):
    custom: ClassVar[type[CustomRecipe]]
    settings_type, families = CustomSettings, (CUSTOM,)
    _found: ClassVar[tuple[CustomRecipe, dict[str, ExampleTask]] | None] = None

    @classmethod
    def _opened(cls, settings: CustomSettings) -> tuple[CustomRecipe, dict[str, ExampleTask]]:
        """The user's recipe and its splits. `adapted` makes a class for each job, which lists its examples once."""
        if cls._found is None:
            own = _instance(cls.custom, settings)
            cls._found = own, _tasks(own, settings)
        return cls._found

    @classmethod
    def starting_model(cls, settings: CustomSettings) -> Model:
        """Of `init`, it keeps the fields that this network has, and the weights that fit."""
        start = load_model_of_family(settings.init, CUSTOM) if settings.init else None
        earlier = CUSTOM.config_of(start.card).fields if start else {}
        fields = {key: own for key, own in earlier.items() if key in fields_of(cls.custom.network)} | settings.model
        shapes = _shapes(_probed(cls.custom, fields, cls._opened(settings)[1]["train"]))
        weights = {path: own for path, own in start.weights.items() if shapes.get(path) == own.shape} if start else {}
        if start and not weights:
            raise UserError(
                f"No weight of {settings.init} fits {cls.custom.network.__name__}. Name another in config.init."
            )
        if start and (fresh := sorted(shapes.keys() - weights.keys())):
            log.warning(f"{settings.init} has nothing that fits {some(fresh)}, so those start afresh.")
        return Model(ModelCard(CUSTOM.name, dataclasses.asdict(CustomConfig(fields, shapes)), None, None), weights)

    def __init__(self, settings: CustomSettings, card: ModelCard) -> None:
        self._own, self._splits = self._opened(settings)
        config, dtype = CUSTOM.config_of(card), activation_dtype(settings.precision)
        self.model = _probed(self.custom, config.fields | settings.model, self._splits["train"], dtype)
        if differing := sorted({path for path, _ in _shapes(self.model).items() ^ config.shapes.items()}):
            raise UserError(
                f"{self.custom.network.__name__} no longer fits the saved weights, at {some(differing)}. "
                "Restore it, or train in another workdir with config.init set to this one."
            )
        self.score, self.lowest = self._own.maximise or self._own.minimise, not self._own.maximise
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
            return {"example": plan.drawn["example"][place]} | {name: own[place] for name, own in values.items()}

        guesses = PackPredictions("examples", lambda params, pack: self._values(params, pack, None)[1], row)
        return lambda runner: runner.outcome(_OBJECTIVE, self._outcome, self._splits[split], guesses)

    def table(self, scores: Mapping[str, Mapping[str, float]]) -> str:
        return "\n".join(
            f"{split}: {', '.join(f'{name} {value:.4g}' for name, value in own.items())}"
            for split, own in scores.items()
        )

    def _values(self, params: Params, pack: Pack, training: Training | None) -> tuple[Any, dict[str, jax.Array]]:
        # Padding repeats an example, so that a loss which is not finite on zeros cannot spoil the gradient.
        batch = jax.tree.map(functools.partial(_unpadded, pack["real"]), pack["batch"], self._splits["train"].first)
        outputs = bound(self.model, dict(Opened(params)), training)(batch)
        values, source = self._own.loss(outputs, batch), f"{self.custom.__name__}.loss"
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


def _instance(custom: type[CustomRecipe], settings: CustomSettings) -> CustomRecipe:
    for key in sorted(settings.options.keys() - custom.options.keys()):
        raise UserError(f"config.options.{key} is not in {custom.__name__}.options. Add it there, with its default.")
    own = custom()
    own.options = {**custom.options, **settings.options}
    return own


def _tasks(own: CustomRecipe, settings: CustomSettings) -> dict[str, ExampleTask]:
    splits, source = own.examples(settings.data.path), f"{type(own).__name__}.examples"
    if not isinstance(splits, Mapping) or not len(splits.get("train", ())):
        raise UserError(f"{source} gives no training examples. Return a dict such as {{'train': [...], 'val': [...]}}.")
    for split in (split for split, examples in splits.items() if isinstance(examples, Mapping)):
        raise UserError(f"The split {split} of {source} is a dict. Make it a sequence, with a dict for each example.")
    tasks = {
        split: ExampleTask(examples, settings.examples_per_pack, f"the split {split} of {source}")
        for split, examples in splits.items()
        if len(examples)
    }
    if needs_validation(tasks, settings.data.held_out):
        tasks |= tasks["train"].divided(settings.data.held_out)
    return tasks


def _probed(custom: type[CustomRecipe], fields: dict[str, Any], task: ExampleTask, dtype: Any = jnp.float32) -> _Probed:
    example = tuple((name, array.dtype.name, array.shape) for name, array in task.first.items())
    return _Probed(build_network(custom.network, fields, dtype), example)


def _shapes(model: _Probed) -> dict[str, tuple[int, ...]]:
    if others := jax.eval_shape(lambda: model.init(jax.random.key(0), method="probe")).keys() - {"params"}:
        raise UserError(
            f"{type(model.network).__name__} keeps {min(others)}, and only parameters are trained and saved. "
            "Use a layer without state, such as LayerNorm."
        )
    return {path: leaf.shape for path, leaf in shapes_of(model).items()}


def _unpadded(real_N: jax.Array, rows: jax.Array, example: np.ndarray) -> jax.Array:
    return jnp.where(real_N.reshape(-1, *[1] * example.ndim), rows, example)
