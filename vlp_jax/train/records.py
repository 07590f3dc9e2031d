"""The record of what an evaluation scored, and what its scores mean. Reports read it too, so it imports no JAX."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from vlp_jax import files
from vlp_jax.errors import UserError, first_line
from vlp_jax.train.names import METRICS, STATUS

_STANDARD_ERRORS = 2  # by which a score must exceed chance


class SavedTable(pydantic.BaseModel):
    """How many of a table's predictions are saved."""

    rows: int = pydantic.Field(ge=0, lt=2**53)
    examples: int


class Evaluation(pydantic.BaseModel):
    """A split's entry in eval_info.json: which weights were scored, on which data, and how."""

    step: int | None = None
    model: str | None = None  # None for the workdir's own
    weights: str = ""  # the digest of a model that is not the workdir's own
    data: str = ""
    fingerprint: str = ""  # of the split
    counts: dict[str, int] = {}  # by plural noun
    options: dict[str, Any] = {}  # the settings that bear on the scores
    metric: str = ""
    at_chance: bool = False
    interim: bool = False  # The run is still training, and its next evaluation replaces this one.
    predictions: dict[str, SavedTable] = {}

    @property
    def size(self) -> str:
        """The split's size in words, such as "200 images, 1,000 captions"."""
        return ", ".join(f"{count:,} {noun}" for noun, count in self.counts.items())

    @property
    def conditions(self) -> str:
        """A digest of the split and the options. Scores can be compared only where it is the same."""
        return hashlib.sha256(json.dumps([self.fingerprint, self.options], sort_keys=True).encode()).hexdigest()

    def has_same_weights(self, other: "Evaluation") -> bool:
        return (self.step, self.weights) == (other.step, other.weights)

    def has_same_data(self, other: "Evaluation") -> bool:
        """Data is known by its fingerprint, and by its path where a record has none."""
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return self.data == other.data

    def has_same_options(self, other: "Evaluation") -> bool:
        """An option that is unset here asks for the model's own value, and so agrees with that of its run."""
        return all(value in (None, other.options.get(key, value)) for key, value in self.options.items())

    def repeats(self, other: "Evaluation") -> bool:
        """Whether both score the same weights on the same data in the same way."""
        return self.has_same_weights(other) and self.has_same_data(other) and self.has_same_options(other)


def nearest_figure(metric: str, scores: Mapping[str, float]) -> str:
    """Return the name of the figure in `scores` that stands for `metric`, or "" if none does.

    For a split that is ranked whole, `mean_recall` stands for `candidates/mean_recall`.
    """
    while metric and metric not in scores:
        metric = metric.partition("/")[2]
    return metric


def chance_of(metric: str, scores: Mapping[str, float]) -> float | None:
    """Return the chance level of a figure, if there is one. That of `itm/acc` is the figure `itm/chance_acc`."""
    prefix, slash, name = metric.rpartition("/")
    return scores.get(f"{prefix}{slash}chance_{name}")


def beats_chance(score: float, chance: float, perfect: float, examples: int) -> bool:
    """Return whether `score` lies further above `chance` than luck explains on so many examples.

    Each example scores between 0 and `perfect`, which bounds the variance of a model that only guesses.
    On very few examples that bound is out of reach, and half the way to `perfect` is enough.
    """
    variance = max(chance * (perfect - chance), 0) / max(examples, 1)
    return score > chance + min(_STANDARD_ERRORS * math.sqrt(variance), (perfect - chance) / 2)


class Status(pydantic.BaseModel):
    devices: str = ""
    resumed: list[int] = []  # after these steps
    error: str = ""  # that ended the latest training


def read_status(workdir: Path) -> Status:
    if not (path := workdir / STATUS).exists():
        return Status()
    try:
        return Status.model_validate(files.read_json_object(path))
    except pydantic.ValidationError as error:
        raise UserError(f"{path} is damaged. Delete it: only reports read it.") from error


@contextlib.contextmanager
def recorded(workdir: Path, devices: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the steps done, once training begins. A refusal before that fails no older run."""
    status, begun = Status(devices=devices), not (workdir / METRICS).exists()

    def begin(done: int) -> None:
        nonlocal begun
        begun = True
        if done:
            with contextlib.suppress(UserError):
                status.resumed = read_status(workdir).resumed
            status.resumed.append(done)
        _write(workdir, status)

    try:
        yield begin
    except Exception as error:
        if begun:
            known = isinstance(error, UserError)
            status.error = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
            _write(workdir, status)
        raise


def _write(workdir: Path, status: Status) -> None:
    with contextlib.suppress(OSError):  # On a full disk the next save fails the run, with one message.
        files.write_json(workdir / STATUS, status.model_dump())
