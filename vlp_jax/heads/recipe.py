"""The recipe that trains a user's head on any trunk."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from vlp_jax.console import log
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError, closest
from vlp_jax.heads.head import Head, require_head
from vlp_jax.heads.model import HEAD, PREFIX, HeadOnTrunk
from vlp_jax.heads.starting import starting_model
from vlp_jax.heads.targets import Example, Targets, as_given
from vlp_jax.heads.tasks import TargetTask
from vlp_jax.heads.trunk import Trunk
from vlp_jax.nn.losses import masked_average
from vlp_jax.nn.parameters import Params
from vlp_jax.precision import activation_dtype
from vlp_jax.train.recipe import (
    EvaluateSplit,
    Objective,
    Outcome,
    ParameterRule,
    PredictionTable,
    Recipe,
    Row,
    Runner,
    SplitFacts,
    Training,
    require_split,
)
from vlp_jax.train.settings import Settings
from vlp_jax.train.user_network import UserValues, checked_loss, unpadded
from vlp_jax.weights.family import ModelFamily
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

_OBJECTIVE = "head"


class HeadSettings(Settings):
    """The settings of a run with a user's own head."""

    model: UserValues = Field({}, description="The fields of the head.")
    tokenizer: str = Field("", description="A tokeniser's folder or hub name, if the starting weights bring none.")
    freeze_trunk: bool = Field(False, description="Whether the head alone is trained.")
    head_lr_scale: float = Field(1.0, gt=0, description="Multiplies the head's learning rate.")
    trunk_dropout: float = Field(0.1, ge=0, lt=1, description="The dropout rate in a BERT-like trunk that is trained.")
    cache_frozen: bool = Field(
        False, description="Whether the frozen layers of CLIP's towers run once, and the disk keeps the result."
    )


def head_recipe(head: Any, trunks: Sequence[type[Trunk]], families: Sequence[ModelFamily]) -> type[Recipe]:
    """Return the recipe that trains `head` on one of the `trunks`. `families` are all that `init` is known by."""
    require_head(head)
    return type(head.__name__, (_HeadRecipe,), {"head_type": head, "trunks": trunks, "families": (HEAD, *families)})


class _Split(NamedTuple):
    task: TargetTask
    examples: Sequence[Example]  # All of the split's, with or without a target.


class _HeadRecipe(Recipe):
    """The recipe of the user's class in `head_type`."""

    head_type: ClassVar[type[Head]]
    trunks: ClassVar[Sequence[type[Trunk]]]
    settings_type = HeadSettings

    @classmethod
    def starting_model(cls, settings: HeadSettings) -> Model:
        return starting_model(
            cls.head_type, settings.model, settings.init, settings.tokenizer, cls.trunks, cls.families
        )

    def __init__(self, settings: HeadSettings, card: ModelCard) -> None:
        self.settings = settings
        name, dtype = settings.init or "the run's model", activation_dtype(settings.precision)
        dropout = 0.0 if settings.freeze_trunk else settings.trunk_dropout
        self._network = HeadOnTrunk.of_card(self.head_type, name, card, self.trunks, dtype, settings.model, dropout)
        self._head, self._trunk = self._network.head, self._network.trunk
        self._data = self._trunk.open(settings.data.path, settings.data.held_out)
        self._split = functools.cache(self._open_split)
        self.model = self._network.module(HEAD.config_of(card).shapes)
        self.objectives = {_OBJECTIVE: Objective(self._outcome)}
        self.score = self._head.maximise or self._head.minimise
        self.lowest = not self._head.maximise

    def splits(self) -> Sequence[str]:
        """Return the data's splits, but not a final one without any target, as when its labels are withheld."""
        final = self._data.splits if "all" in self.settings.final_splits else self.settings.final_splits
        optional = set(final) - {"train", self.settings.eval_split}
        return [split for split in self._data.splits if split not in optional or len(self._split(split).task)]

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        for split in splits:
            require_split(self._data.root, split, self._data.splits)
            self._trunk.check_split(self._data, split, training=training and split == "train")

    def sources(self) -> Sequence[Source]:
        return [Source(_OBJECTIVE, "main", self._checked_task("train"), 1.0)]

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        task, examples = self._checked_task(split), self._split(split).examples

        def evaluate(runner: Runner) -> dict[str, float]:
            outputs = self._network.outputs(runner, task, order="target")
            targets = as_given(task.targets.columns)
            values = jax.device_get(self._loss_of_split(outputs, targets))

            def row(number: int) -> Row:
                example = examples[task.targets.numbers[number]]
                results = {"target": targets, "output": outputs} | values
                names = {"image": example.image, "id": example.id, "text": example.text}
                return names | {name: jax.tree.map(lambda rows: rows[number], part) for name, part in results.items()}

            runner.offer(PredictionTable("examples", len(task), row))
            means = {name: float(np.mean(value_N, dtype=float)) for name, value_N in values.items()}
            return means | self._metrics(outputs, targets)

        return evaluate

    def describe(self, split: str) -> SplitFacts:
        task = self._split(split).task
        return SplitFacts(task.fingerprint, {"examples": len(task)})

    def parameter_rule(self, path: str) -> ParameterRule:
        if path.startswith(PREFIX):  # It lies above all that `freeze_below` and `layer_decay` reach.
            top = self.settings.optimizer.freeze_below
            decayed = not path.endswith(("bias", "scale"))
            return ParameterRule(decayed, layer=top, top=top, rate_scale=self.settings.head_lr_scale)
        return dataclasses.replace(self._trunk.parameter_rule(path), frozen=self.settings.freeze_trunk)

    def precompute(self, frozen: Callable[[], Weights]) -> None:
        if self.settings.cache_frozen:
            self._trunk.cache_frozen(frozen, self._network.wanted)

    def advice(self, model: str, data: str) -> str:
        return f'Next, apply it:\n  model = vlp_jax.load("{model}", head={self.head_type.__name__})'

    def _open_split(self, split: str) -> _Split:
        require_split(self._data.root, split, self._data.splits)
        whole, listing = self._trunk.split(self._data, split, self.settings.examples_per_pack)
        examples = listing.examples(self._trunk.inputs)
        place = f"{split} of {self._data.root}"
        targets = Targets.of(examples, self._head.target, f"{self.head_type.__name__}.target", place)
        if left_out := len(examples) - len(targets):
            log.warning(f"{left_out:,} of the {len(examples):,} examples in {place} have no target, and are left out.")
        return _Split(TargetTask(whole, targets), examples)

    def _checked_task(self, split: str) -> TargetTask:
        """Return a split's task, unless it has no target, or the head's loss cannot be computed on its targets."""
        task, examples = self._split(split)
        name, place = self.head_type.__name__, f"{split} of {self._data.root}"
        if task.targets.unlabelled and not len(task):
            raise UserError(
                f"{name}.target reads the data set's labels, and {place} has none. Prepare it from a table with a "
                "label column, or look your own targets up by example.image or example.id."
            )
        if not len(task):
            first = f", of which the first is {examples[0]!r:.200}" if examples else ""
            raise UserError(
                f"{name}.target gives no target for any of the {len(examples):,} examples in {place}{first}. "
                "Check the names that it looks up."
            )
        outputs = self._network.sample_outputs
        rows = len(jax.tree.leaves(outputs)[0])
        targets = {key: np.repeat(column[:1], rows, axis=0) for key, column in task.targets.columns.items()}
        figures = jax.eval_shape(self._loss, outputs, as_given(targets))
        has_metrics = self.head_type.metrics is not Head.metrics
        if not (self.settings.best.metric or has_metrics or self.score in figures):
            raise UserError(
                f"{name} picks its best checkpoint by {self.score}, which its loss does not return. "
                + closest(self.score, figures)
            )
        self._require_finite_loss(task.targets, examples, place)
        return task

    def _require_finite_loss(self, targets: Targets, examples: Sequence[Example], place: str) -> None:
        """Refuse a lowest or highest target that has a finite loss with no outputs, as a class out of range does."""
        shapes = self._network.sample_outputs
        # Some rows pass for probabilities and some for their logarithms, since a loss may need either.
        outputs = jax.tree.map(
            lambda rows: np.linspace(-1, 1, rows.size).reshape(rows.shape).astype(rows.dtype), shapes
        )
        count = len(jax.tree.leaves(outputs)[0])
        for row in targets.extremes():
            repeated = {key: column[[row] * count] for key, column in targets.columns.items()}
            loss_N = jax.device_get(self._loss_of_split(outputs, as_given(repeated))["loss"])
            if not np.isfinite(loss_N).any():
                target = as_given({key: column[row].tolist() for key, column in targets.columns.items()})
                raise UserError(
                    f"{self.head_type.__name__}.loss is not finite for the target {target!r:.60}, which "
                    f"{examples[targets.numbers[row]]} has in {place}, and the outputs {_described(outputs)}. "
                    "Check the target and the loss. Classes count from 0, and the head needs an output for each."
                )

    def _outcome(self, params: Params, pack: Pack, training: Training | None) -> Outcome:
        real_N, columns = pack["real"], self._split("train").task.targets.columns
        outputs = self._network(params, pack, training)
        targets = {key: unpadded(real_N, rows, np.asarray(columns[key][0])) for key, rows in pack["targets"].items()}
        values = self._loss(outputs, as_given(targets))
        means = {name: masked_average(value_N, real_N) for name, value_N in values.items()}
        named = outputs if isinstance(outputs, Mapping) else {"outputs": outputs}
        return Outcome({"own_loss": means.pop("loss")}, means, {**named, "real": real_N})

    def _loss(self, outputs: Any, targets: Any) -> dict[str, jax.Array]:
        """Return the user's values for each example, by name."""
        source, rows = f"{self.head_type.__name__}.loss", len(jax.tree.leaves(outputs)[0])
        try:
            values = self._head.loss(outputs, targets)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{source} fails on the outputs {_described(outputs)} and the targets {_described(targets)}: {error}"
            ) from error
        if isinstance(values, jax.Array):
            values = {"loss": values}
        return checked_loss(values, source, rows)

    @functools.cached_property
    def _loss_of_split(self) -> Callable[[Any, Any], dict[str, jax.Array]]:
        return jax.jit(self._loss)

    def _metrics(self, outputs: Any, targets: Any) -> dict[str, float]:
        figures = self._head.metrics(outputs, targets)
        if not isinstance(figures, Mapping) or any(np.ndim(figure) for figure in figures.values()):
            raise UserError(f"{self.head_type.__name__}.metrics must return a dict with one number for each name.")
        return {name: float(figure) for name, figure in figures.items()}


def _described(arrays: Any) -> str:
    return str(jax.tree.map(lambda rows: f"{jnp.result_type(rows)}{list(rows.shape)}", arrays)).replace("'", "")
