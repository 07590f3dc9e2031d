"""The contract between the engine and a training system."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import flax.linen as nn
import jax
import numpy as np
from clu.metrics import Average

from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import PackPlan, Source, Task
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.train.predictions import PackPredictions, PredictionTable
from vlp_jax.train.settings import Settings
from vlp_jax.weights.family import ModelFamily
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights


class Training(NamedTuple):
    """What a loss is told in training. In evaluation it gets None."""

    step: jax.Array  # from 1
    key: jax.Array  # a function of the seed, the step and the pack's number, and never of the device

    @classmethod
    def of(cls, seed: int, step: jax.Array, number: jax.Array) -> "Training":
        step_key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
        return cls(step, jax.random.fold_in(step_key, number))


M = TypeVar("M", bound=nn.Module)


def bound(model: M, params: Params, training: Training | None) -> M:
    """The model with its parameters, and with dropout in training."""
    return model.bind(variables(params), rngs={"dropout": training.key} if training else {})


class Outcome(NamedTuple):
    """Sums and counts for one pack. An empty pack must give zeros, and finite gradients."""

    terms: dict[str, Average]  # The loss is the sum of their means. A weighted term scales its total.
    metrics: dict[str, Average]
    outputs: Mapping[str, jax.Array] | None = None  # For `extra_losses`: a row for each scored thing, and `real`.

    def sums(self) -> "Outcome":
        """The part that can be added up over packs."""
        return Outcome(self.terms, self.metrics)


Loss = Callable[[Params, Pack, Training | None], Outcome]


class Encoded(NamedTuple):
    """All that a contrastive loss needs of one pack."""

    vectors: dict[str, jax.Array]  # float32
    labels: dict[str, jax.Array]  # anything that gets no gradient


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A loss in two parts, so that each pack's negatives can come from all packs of the step."""

    encode: Callable[[Params, Pack, Training | None], Encoded]
    compare: Callable[[Params, Encoded, jax.Array], Outcome]  # of all packs, stacked, and the scored pack's number
    # Of the frozen parameters, a pack and the other parameters' paths: a pack for `encode`, in which the work that
    # training cannot change is done. Gradient caching, which encodes twice, then does that work once.
    advance: Callable[[Params, Pack, Collection[str]], Pack] | None = None

    def within_pack(self, params: Params, pack: Pack, training: Training | None) -> Outcome:
        stacked = jax.tree.map(lambda array: array[None], self.encode(params, pack, training))
        return self.compare(params, stacked, jax.numpy.int32(0))


@dataclasses.dataclass(frozen=True)
class Proposal:
    """What comes before a loss that needs the host's verdict on something that the model makes."""

    propose: Callable[[Params, Pack, Training], Any]  # without gradients, and with other random bits than the loss
    judge: Callable[[Any], Pack]  # on the host, of one pack's proposal. The loss finds the result as pack["judged"].


@dataclasses.dataclass(frozen=True)
class Objective:
    """What the engine compiles one step for."""

    loss: Loss
    contrast: Contrast | None = None  # If there is one, training uses it, and only evaluation uses `loss`.
    proposal: Proposal | None = None


@dataclasses.dataclass(frozen=True)
class ParameterRule:
    """How the optimiser treats a parameter."""

    decayed: bool
    layer: int  # 0 is the embeddings
    top: int  # the highest layer of its stack, which trains at the full rate
    used: bool = True  # False for what is only carried along, so that a checkpoint stays whole
    frozen: bool = False  # by a setting of the recipe's own
    fused: str = ""  # a name shared by the parameters that are one tensor in the original, and so are clipped as one
    limit: float | None = None  # on its size, after each update


@dataclasses.dataclass(frozen=True)
class SplitFacts:
    """What tells one split from another, and how large it is."""

    fingerprint: str  # changes when the split's contents do, and not when it is moved
    counts: dict[str, int]  # by plural noun. The first counts what is scored independently, such as images.


class Runner(Protocol):
    """Runs gradient-free functions of the current parameters over a task, once per example, on all devices.

    Every process of a run makes the same calls, and gets all the results.
    """

    @property
    def mesh(self) -> jax.sharding.Mesh: ...

    @property
    def step(self) -> int:
        """After which the parameters were saved; 0 if they are not a run's."""

    def map(self, name: str, function: Callable[[Params, Pack], Any], task: Task) -> Iterator[tuple[PackPlan, Any]]:
        """Each pack's plan and result. A name stands for one function, which compiles once per pack shape."""

    def outcome(self, name: str, loss: Loss, task: Task, guesses: PackPredictions | None = None) -> dict[str, float]:
        """`loss`, and the mean of each metric. With `guesses`, it also offers their table."""

    @property
    def offer(self) -> Callable[[PredictionTable], None]:
        """Takes per-example predictions, of which the engine saves as many as `keep.predictions` says."""

    def using(self, weights: Weights) -> "Runner":
        """A runner of another model."""

    @property
    def keep(self) -> Callable[[str, str], None]:
        """Takes the name and text of a file in an original's format, which the engine saves with the predictions."""


class Recipe(abc.ABC):
    settings_type: ClassVar[type[Settings]]
    families: ClassVar[tuple[ModelFamily, ...]]  # of the model it trains, and then of those it can start from

    report_files: ClassVar[tuple[str, ...]] = ()  # the names that `reports` gives
    prepare_arguments: ClassVar[str] = ""  # with which `vlp-jax prepare` makes real data of the demo's kind
    score: str  # the key of the evaluation that picks the best checkpoint, unless config.best names another
    lowest: bool | None = None  # whether less of it is better; if unset, only for a loss
    perfect_score: float = 100  # A figure `chance_X` is the chance level of X, and this is the most that X can be.
    model: nn.Module
    objectives: Mapping[str, Objective]

    @classmethod
    @abc.abstractmethod
    def starting_model(cls, settings: Any) -> Model:
        """For a new run: the card, and the weights that do not start fresh. A resumed run uses its workdir's."""

    @abc.abstractmethod
    def __init__(self, settings: Any, card: ModelCard) -> None:
        """Checks that settings, model and data fit together."""

    @abc.abstractmethod
    def parameter_rule(self, path: str) -> ParameterRule: ...

    @abc.abstractmethod
    def sources(self) -> Sequence[Source]:
        """What to train on."""

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:  # noqa: B027
        """Refuse splits that the model cannot read rightly, such as text in a script that its vocabulary lacks.

        The engine calls it before a new run and before an evaluation, but not when a run is resumed.
        """

    def fixed_weights(self) -> Weights:
        """Of other models that training reads, such as a teacher. Losses find them among their parameters."""
        return {}

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        """Before each epoch of a `mined` source: the table that its task's `with_mined` takes."""
        raise NotImplementedError(f"{source.name} is mined, so its recipe must say how.")

    @abc.abstractmethod
    def splits(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def describe(self, split: str) -> SplitFacts:
        """Return the fingerprint and size of one of the splits."""

    @abc.abstractmethod
    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        """Checks the split now, before any training, and returns the function that scores it.

        `selecting` is true of the split that is scored again and again, to pick the best checkpoint.
        """

    def reports(self, entries: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """Further JSON files for the workdir, by name, from the entries of metrics.jsonl that have an evaluation."""
        return {}

    @abc.abstractmethod
    def table(self, scores: Mapping[str, Mapping[str, float]]) -> str:
        """Return the scores, which are given by split, as the table that closes a run."""

    def advice(self, model: str, data: str) -> str:
        """Return what to try next with a trained model and its data, which are both quoted for a shell."""
        return ""
