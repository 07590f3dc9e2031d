"""The contract between the engine and a way to train a system.

To add one, subclass `Recipe`. The rest of this file is what a recipe and the engine hand each other: objectives,
which they train on; parameter rules, for the optimiser; and the runner, which evaluation uses.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import flax.linen as nn
import jax
import numpy as np
from clu.metrics import Average

from vlp_jax.console import log
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import PackPlan, Source, Task
from vlp_jax.errors import UserError
from vlp_jax.metrics.tables import Scores, figure_table
from vlp_jax.nn.block import block_number
from vlp_jax.nn.parameters import Params, shapes_of, variables
from vlp_jax.train.settings import Section, Settings
from vlp_jax.weights.family import ModelFamily
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

_INPUT_MODULES = ("embeddings", "regions", "stem")  # The backbones' names for what lies below their first block.

M = TypeVar("M", bound=nn.Module)


class Recipe(abc.ABC):
    """One way to train a system: its settings, model, data, objectives and evaluation.

    A recipe sets `settings_type` and `families`, and defines the abstract methods. The others have defaults.
    A training run calls the methods in the order in which they stand here. `--mode=eval` loads a model in place of
    `starting_model`, and asks for no training data. With several processes, each makes the same calls.
    """

    settings_type: ClassVar[type[Settings]]  # The engine checks a config against it, and passes an instance of it.
    families: ClassVar[tuple[ModelFamily, ...]]  # The family that it trains, then the others that `init` may name.
    unused: ClassVar[tuple[str, ...]] = ()  # Path prefixes of parameters that are stored, but never trained.
    report_files: ClassVar[tuple[str, ...]] = ()  # The names of the files that `reports` returns.
    prepare_arguments: ClassVar[str] = ""  # What a demo suggests giving `vlp-jax prepare`, to make real data.

    lowest: bool | None = None  # Whether a lower `score` is better. None means: only if it is a loss.
    perfect_score: float = 100  # The highest possible score, to test it against the figure `chance_SCORE`.

    model: nn.Module  # It has a method `probe`, which runs every parameter on a made-up input.
    objectives: Mapping[str, Objective]  # By the names that the sources use.

    @classmethod
    @abc.abstractmethod
    def starting_model(cls, settings: Any) -> Model:
        """Return a new run's model card, and the weights that do not start afresh. `train/starting.py` has the steps.

        A resumed run skips this, and reads the card in its workdir.
        """

    @abc.abstractmethod
    def __init__(self, settings: Any, card: ModelCard) -> None:
        """Open the data, set `model` and `objectives`, and refuse settings, a card and data that do not fit together.

        The model's sizes come from the card, not from the settings, since it may have been trained with others.
        """

    @abc.abstractmethod
    def splits(self) -> Sequence[str]:
        """Return the names of the data's splits, from which the engine picks those that it scores."""

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:  # noqa: B027
        """Refuse splits that the model cannot read rightly, such as text in a script that its vocabulary lacks.

        The engine calls it before a new run and before an evaluation, but not when a run is resumed.
        """

    @abc.abstractmethod
    def sources(self) -> Sequence[Source]:
        """Return what to train on: for each objective and data set, a task that makes packs, and its share of steps."""

    def fixed_weights(self) -> Weights:
        """Return the weights of other models that training reads, such as a teacher's.

        Losses find them among their parameters. They are neither trained nor saved.
        """
        return {}

    @abc.abstractmethod
    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        """Check a split now, before any training, and return the function that scores it.

        `selecting` says that the split is scored again and again to pick the best checkpoint, so a cheap estimate
        may do.
        """

    @functools.cached_property
    def score(self) -> str:
        """The evaluator's figure that picks the best checkpoint, unless config.best names another.

        Most recipes set it as a plain attribute. One whose choice depends on the data overrides the property.
        """
        return "loss"

    @abc.abstractmethod
    def describe(self, split: str) -> SplitFacts:
        """Return the fingerprint and size of a split, which the engine records beside its scores."""

    def parameter_rule(self, path: str) -> ParameterRule:
        """Return how the optimiser treats the parameter at `path`. The engine asks once for each parameter."""
        return ParameterRule.in_stack(path, self.blocks, self.unused)

    @functools.cached_property
    def blocks(self) -> int:
        """The model's depth in blocks, for `parameter_rule`. A recipe that sets it saves a trace of the model."""
        return max(block_number(path) or 0 for path in shapes_of(self.model))

    def precompute(self, frozen: Callable[[], Weights]) -> None:  # noqa: B027
        """Do the work that training cannot change, such as filling a cache with the outputs of frozen layers.

        `frozen()` reads exactly the parameters that are not trained, as NumPy arrays that must not be written to.
        The engine calls this once in every start that will train, before it loads a pack or scores a split.
        A signal ends it by an exception, at any point. An evaluator must also work without it, as in `--mode=eval`.
        """

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        """Return the table for the `with_mined` of a mined source's task. It is called before each epoch."""
        raise NotImplementedError(f"{source.name} is mined, so its recipe must say how.")

    def reports(self, entries: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """Return further JSON files for the workdir, by name, after each evaluation during training.

        `entries` are the lines of metrics.jsonl that hold an evaluation.
        """
        return {}

    def table(self, scores: Scores) -> str:
        """Return the table that is printed when a run or an evaluation ends. The scores are by split and figure."""
        return figure_table(scores)

    def advice(self, model: str, data: str) -> str:
        """Return what to try next, to be printed below the table. `model` and `data` are paths, quoted for a shell."""
        return ""


# Objectives


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss to train on. The engine compiles one step for each, and most need only `loss`."""

    loss: Loss
    contrast: Contrast | None = None  # If there is one, training uses it, and only evaluation uses `loss`.
    proposal: Proposal | None = None


class Training(NamedTuple):
    """The step and the random key that a loss gets in training. In evaluation it gets None."""

    step: jax.Array  # It counts from 1.
    key: jax.Array  # It depends on the seed, the step and the pack's number, and never on the device.

    @classmethod
    def of(cls, seed: int, step: jax.Array, number: jax.Array) -> Training:
        """Return the step and key for the pack that has `number` within its step."""
        step_key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
        return cls(step, jax.random.fold_in(step_key, number))


class Outcome(NamedTuple):
    """What a loss returns for one pack: sums and counts, which the engine divides once a step.

    An empty pack must give zeros, and finite gradients.
    """

    terms: dict[str, Average]  # The loss is the sum of their means. A weighted term scales its total.
    metrics: dict[str, Average]  # These are only logged.
    outputs: Mapping[str, jax.Array] | None = None  # For `extra_losses`: a row for each scored thing, and `real`.

    def sums(self) -> Outcome:
        """Return the part that can be added up over packs."""
        return Outcome(self.terms, self.metrics)


Loss = Callable[[Params, Pack, Training | None], Outcome]


def bound(model: M, params: Params, training: Training | None) -> M:
    """Return the model bound to its parameters, with dropout in training. A loss begins with this."""
    return model.bind(variables(params), rngs={"dropout": training.key} if training else {})


class Encoded(NamedTuple):
    """All that a contrastive loss needs of one pack."""

    vectors: dict[str, jax.Array]  # They are float32.
    labels: dict[str, jax.Array]  # Anything that gets no gradient.


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A contrastive loss in two parts, so that each pack's negatives can come from all packs of the step.

    Attributes:
        encode: Computes one pack's vectors.
        compare: Scores one pack, given the vectors of all packs, stacked, and that pack's number.
        advance: Does the work on a pack that training cannot change, and returns a pack for `encode`. It gets the
            frozen parameters and the paths of the others. It thus cannot read a trained one by mistake.
            Gradient caching, which encodes twice, calls it once.
    """

    encode: Callable[[Params, Pack, Training | None], Encoded]
    compare: Callable[[Params, Encoded, jax.Array], Outcome]
    advance: Callable[[Params, Pack, Collection[str]], Pack] | None = None

    def within_pack(self, params: Params, pack: Pack, training: Training | None) -> Outcome:
        """Return the loss with negatives from this pack alone. It serves as the objective's `loss`."""
        stacked = jax.tree.map(lambda array: array[None], self.encode(params, pack, training))
        return self.compare(params, stacked, jax.numpy.int32(0))


@dataclasses.dataclass(frozen=True)
class Proposal:
    """Two calls before a loss that needs the host to judge the model's output, as self-critical training does.

    Attributes:
        propose: Makes the output for one pack, without gradients, and with other random bits than the loss gets.
        judge: Rates that output on the host. The loss finds the result as `pack["judged"]`.
    """

    propose: Callable[[Params, Pack, Training], Any]
    judge: Callable[[Any], Pack]


# Parameter rules


@dataclasses.dataclass(frozen=True)
class ParameterRule:
    """How the optimiser treats a parameter."""

    decayed: bool  # Whether weight decay applies.
    layer: int  # Its `layer_number`, for config.optimizer.layer_decay and freeze_below.
    top: int  # The highest layer of its stack, which trains at the full rate.
    used: bool = True  # False for what is only carried along, so that a checkpoint stays whole.
    frozen: bool = False  # True if one of the recipe's own settings freezes it.
    fused: str = ""  # A name shared by the parameters that are one tensor in the original, and so are clipped as one.
    rate_scale: float = 1.0  # It multiplies the learning rate.
    limit: float | None = None  # The largest absolute value that an update may leave.

    @classmethod
    def in_stack(cls, path: str, blocks: int, unused: tuple[str, ...] = ()) -> ParameterRule:
        """Return the usual rule in a model of `blocks` blocks, which decays all but biases and the scales of norms."""
        decayed = path.rpartition("/")[2] not in ("bias", "scale")
        return cls(decayed, layer_number(path, blocks), top=blocks + 1, used=not path.startswith(unused))


def layer_number(path: str, blocks: int, *, inputs: Collection[str] = _INPUT_MODULES, blocks_below: int = 0) -> int:
    """Return a parameter's layer: 0 for the embeddings, 1 to `blocks` for the blocks, and one more for all else.

    `inputs` names the submodules that count as embeddings. If the parameter's blocks lie on top of others, as a
    decoder's do on an encoder's, `blocks_below` says how many those are.
    """
    if block := block_number(path):
        return blocks_below + block
    modules = path.split("/")[:-1]
    return 0 if any(module in inputs for module in modules) else blocks + 1


# Evaluation


@dataclasses.dataclass(frozen=True)
class SplitFacts:
    """What tells one split from another, and how large it is."""

    fingerprint: str  # It changes when the split's contents do, and not when the split is moved.
    counts: dict[str, int]  # By plural noun. The first counts what is scored independently, such as images.


Row = Mapping[str, Any]  # one example's line in a file of predictions


@dataclasses.dataclass(frozen=True)
class PredictionTable:
    """What an evaluation predicted for each example, as a function from the example's number to its row.

    A row is made only if it is saved, and only by the first process, so `row` must not use the devices.
    """

    name: str
    examples: int
    row: Callable[[int], Row]


@dataclasses.dataclass(frozen=True)
class PackPredictions:
    """The way to get a `PredictionTable` from the packs on which a loss is evaluated."""

    name: str
    predict: Callable[[Params, Pack], Any]  # It is compiled together with the loss, so that the model runs once.
    row: Callable[[PackPlan, Any, int], Row]  # of a pack's plan, its predictions, and an example's place in it


class Runner(Protocol):
    """The engine's means to apply the current parameters to a task: once an example, on all devices, no gradients.

    Evaluators and `Recipe.mine` get one. Every process of a run makes the same calls, and gets all the results.
    """

    @property
    def mesh(self) -> jax.sharding.Mesh:
        """The run's devices."""

    @property
    def step(self) -> int:
        """The step after which the parameters were saved, or 0 if they are not a run's."""

    def map(self, name: str, function: Callable[[Params, Pack], Any], task: Task) -> Iterator[tuple[PackPlan, Any]]:
        """Yield each pack's plan and result. A name stands for one function, which compiles once per pack shape."""

    def outcome(
        self, name: str, loss: Loss, task: Task, predictions: PackPredictions | None = None, /
    ) -> dict[str, float]:
        """Return the mean `loss` over a task, and the mean of each metric. Also offer a table of any `predictions`."""

    def using(self, weights: Weights) -> Runner:
        """Return a runner with another model's weights, such as a re-ranker's."""

    @property
    def offer(self) -> Callable[[PredictionTable], None]:
        """A function that takes predictions by example. The engine saves as many as `keep.predictions` says."""

    @property
    def keep(self) -> Callable[[str, str], None]:
        """A function that takes the name and text of a file in an original's format, to save with the predictions."""


EvaluateSplit = Callable[[Runner], dict[str, float]]  # It returns a split's figures by name.


def require_split(data: Path, split: str, splits: Sequence[str]) -> None:
    """Refuse a split that is not among the `splits` of the data set at `data`."""
    if split not in splits:
        remedy = "Add one" if split == "train" else f"Set config.eval_split to one of {', '.join(splits)}"
        raise UserError(f"{data} has no split {split!r}. {remedy}.")


def warn_of_unused_options(model_settings: Section, **trained_with: object) -> None:
    """Warn of options in config.model that only training applies, if a model is scored that has other values."""
    for key, value in trained_with.items():
        asked = getattr(model_settings, key, None)
        if asked not in (None, value):
            log.warning(
                f"config.model.{key}={asked} is not used: the model is scored as it was trained, with {key}={value}. "
                "To change that, train from it."
            )
