"""From a split's examples to the user's targets for them. Data workers import this, so it uses no JAX."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.data.cached import digest
from vlp_jax.data.questions.labels import Label, answer_key
from vlp_jax.errors import UserError, first_line

_SOLE = ""  # The key of a target that is not a dict.


class _UnlabelledError(Exception):
    """A target has asked for the label of an example that has none."""


@dataclasses.dataclass(frozen=True)
class Example:
    """One text with its picture, as `Head.target` gets it. A picture alone comes with its first text, if it has one."""

    image: str  # The name of the picture or clip in the data set.
    id: str  # The text's.
    text: str
    _label: Label = dataclasses.field(default=Label(None), repr=False)

    @property
    def answers(self) -> Mapping[str, float]:
        """The right answers in lower case, each with its worth. To ask an example without any leaves it out."""
        if self._label.scores is None:
            raise _UnlabelledError
        answers: dict[str, float] = {}
        for spelling, score in self._label.scores.items():
            key = answer_key(spelling)
            answers[key] = max(score, answers.get(key, 0.0))
        return answers

    @property
    def label(self) -> str:
        """The class label or the best answer, in lower case. To ask an example without one leaves it out."""
        answers = self.answers
        if not answers:
            raise _UnlabelledError
        return max(answers, key=answers.__getitem__)

    def __str__(self) -> str:
        return f"the text {self.id} of {self.image}" if self.id else self.image


@dataclasses.dataclass(frozen=True)
class SplitListing:
    """The names, texts and labels of a split, whichever model reads it."""

    images: Sequence[str]
    text_images: np.ndarray  # The number of each text's picture.
    texts: Iterable[tuple[str, str]]  # Each text's id and words.
    labels: Iterable[Label] | None = None

    def examples(self, inputs: str) -> list[Example]:
        """Return the examples in the order of a trunk's task: one for each text, or for "pictures" each picture."""
        by_text = list(self._by_text(inputs))
        if inputs != "pictures":
            return by_text
        by_image = [Example(name, "", "") for name in self.images]
        for image, first in zip(*np.unique(self.text_images, return_index=True), strict=True):
            by_image[image] = by_text[first]
        return by_image

    def _by_text(self, inputs: str) -> Iterator[Example]:
        labels = itertools.repeat(Label(None)) if self.labels is None else self.labels
        for image, (text_id, text), label in zip(self.text_images.tolist(), self.texts, labels, strict=False):
            if label.second_image is not None and inputs != "text":
                raise UserError(
                    f"The text {text_id} is about two pictures, and a head of your own reads one. "
                    "Train the config uniter_classify on this data set."
                )
            yield Example(self.images[image], text_id, text, label)


@dataclasses.dataclass(frozen=True)
class Targets:
    """The targets of those examples of a split that have one."""

    numbers: np.ndarray  # Of those examples, in ascending order.
    columns: dict[str, np.ndarray]  # Each has a row for each of them.
    unlabelled: int = 0  # How many of the others asked for a label that the data set lacks.

    @classmethod
    def of(cls, examples: Sequence[Example], target: Callable[[Example], Any], source: str, place: str) -> "Targets":
        """Call the user's function `target` on each example. Messages call it `source`, and the split `place`."""
        rows: dict[int, dict[str, np.ndarray]] = {}
        unlabelled = 0
        for number, example in enumerate(examples):
            try:
                value = target(example)
            except _UnlabelledError:
                unlabelled += 1
                continue
            except (LookupError, ValueError) as error:
                raise UserError(
                    f"{source} has no target for {example} in {place}: {type(error).__name__}: {first_line(error)}. "
                    "Give it one, or return None to leave it out."
                ) from error
            if value is None:
                continue
            rows[number] = _as_arrays(value, f"{source} gives {example} in {place}")
            first = next(iter(rows))
            if _shapes(rows[number]) != _shapes(rows[first]):
                raise UserError(
                    f"{source} gives {example} in {place} {_described(rows[number])}, and {examples[first]} "
                    f"{_described(rows[first])}. Give all the same keys and shapes, with padding if need be."
                )
        keys = sorted(next(iter(rows.values()), ()))
        columns = {key: _narrowed(np.stack([row[key] for row in rows.values()]), source) for key in keys}
        return cls(np.array(list(rows), np.int32), columns, unlabelled)

    def __len__(self) -> int:
        return len(self.numbers)

    def extremes(self) -> list[int]:
        """Return the rows that have the lowest and the highest value of each column."""
        rows: set[int] = set()
        for column in self.columns.values():
            if column.size:
                rows.update(int(place) // column[0].size for place in (column.argmin(), column.argmax()))
        return sorted(rows)

    @property
    def fingerprint(self) -> str:
        return digest([self.numbers, *self.columns.values()]).item()


def as_given(columns: Mapping[str, Any]) -> Any:
    """Return targets in the form that the user gave them: as a dict, or as one array."""
    return columns.get(_SOLE, dict(columns))


def _as_arrays(value: Any, fault: str) -> dict[str, np.ndarray]:
    """Return one example's target as arrays by key. `fault` begins the message that refuses it."""
    parts = value if isinstance(value, Mapping) and value else {_SOLE: value}
    arrays = {}
    for key, part in parts.items():
        try:
            array = np.asarray(part)
        except ValueError:  # Its rows have several lengths.
            array = np.array(None)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise UserError(
                f"{fault} the target {part!r:.60}. Return finite numbers, such as a class's place in your list of "
                "classes, or None to leave the example out."
            )
        arrays[key] = array
    return arrays


def _narrowed(column: np.ndarray, source: str) -> np.ndarray:
    """Return a column in the 32-bit type that JAX computes with."""
    if column.dtype.kind == "b":
        return column
    if column.dtype.kind == "f":
        return column.astype(np.float32)
    if (column != column.astype(np.int32)).any():
        raise UserError(f"{source} gives whole numbers that do not fit in 32 bits. Renumber them.")
    return column.astype(np.int32)


def _shapes(arrays: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {key: array.shape for key, array in arrays.items()}


def _described(arrays: Mapping[str, np.ndarray]) -> str:
    return f"a target of the shape {as_given(_shapes(arrays))}"
