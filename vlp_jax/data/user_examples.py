"""Packs of the examples that a user's own recipe lists. All have one shape, so a pack is just so many rows."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.packing import Pack, PackShape, Rows, pad
from vlp_jax.data.splits import MAX_HELD_OUT, content_key, random_splits
from vlp_jax.data.streams import PackPlan
from vlp_jax.errors import UserError

_FINGERPRINTED = 64  # examples
_NARROWER = {"float64": np.float32, "int64": np.int32, "uint64": np.uint32}  # as JAX would make them


@dataclasses.dataclass(frozen=True)
class ExampleTask:
    """One split of a user's examples, as a task that the engine can plan and load."""

    examples: Sequence[Mapping[str, Any]]
    size: int  # of a pack
    origin: str  # how messages name the split
    part: tuple[int, ...] | None = None  # the numbers of the examples that it takes, if not all

    @functools.cached_property
    def shape(self) -> PackShape:
        return PackShape(self.size, {"rows": Rows(1, self.size)})

    @functools.cached_property
    def first(self) -> dict[str, np.ndarray]:
        """The first example, whose keys, types and shapes all the others must have."""
        return self._read(0)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of an even sample of the examples, since they may be read from files one at a time.

        It is empty if the examples are random.
        """
        numbers = self._numbers[np.unique(np.linspace(0, len(self) - 1, _FINGERPRINTED, dtype=int))]
        first, again = (b"".join(rows.tobytes() for rows in self._stacked(numbers).values()) for _ in range(2))
        return hashlib.sha256(first).hexdigest() if first == again else ""

    @functools.cached_property
    def whole_fingerprint(self) -> str:
        """A digest of every example. It suits a split that is evaluated, which is read whole anyway."""
        return content_key(np.array(self._content_keys())).hex() if self.fingerprint else ""

    @functools.cached_property
    def _numbers(self) -> np.ndarray:
        return np.arange(len(self.examples)) if self.part is None else np.array(self.part)

    def __len__(self) -> int:
        return len(self._numbers)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"example": self._numbers[examples], "rows": np.ones_like(examples)}

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        batch = {name: pad(rows, self.size, rows.dtype) for name, rows in self._stacked(plan.drawn["example"]).items()}
        return {"batch": batch, "real": np.arange(self.size) < plan.examples}

    def divided(self, share: float) -> dict[str, "ExampleTask"]:
        """Return "train" and a "val" of about `share` of the examples, or nothing if they are all the same."""
        names = [str(number) for number in self._numbers]
        contents = [[key] for key in self._content_keys()]
        drawn = random_splits(names, {"val": min(share, MAX_HELD_OUT / len(self))}, seed=0, contents=contents)
        if "val" not in drawn:
            return {}
        log.info(f"There is no validation split, so {len(drawn['val']):,} training examples are held out for one.")
        return {split: dataclasses.replace(self, part=tuple(sorted(numbers))) for split, numbers in drawn.items()}

    def _content_keys(self) -> list[bytes]:
        return [content_key(*self._stacked(number).values()) for number in self._numbers[:, None]]

    def _stacked(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Read the examples with these numbers, and stack their arrays by name."""
        examples = {number: self._read(number) for number in numbers.tolist()}
        for number, example in examples.items():
            alike = example.keys() == self.first.keys() and all(
                array.shape == self.first[name].shape and np.can_cast(array.dtype, self.first[name].dtype, "same_kind")
                for name, array in example.items()
            )
            if not alike:
                raise UserError(
                    f"Example {number} of {self.origin} is {_described(example)}, and example 0 is "
                    f"{_described(self.first)}. Give all the same keys, types and shapes, with padding if need be."
                )
        return {
            name: np.array([example[name] for example in examples.values()], first.dtype)
            for name, first in self.first.items()
        }

    def _read(self, number: int) -> dict[str, np.ndarray]:
        """Read one example, with the 32-bit types that JAX would give it."""
        example = self.examples[number]
        arrays = {name: np.asarray(value) for name, value in example.items()} if isinstance(example, Mapping) else {}
        if not arrays or any(array.dtype.kind not in "biuf" for array in arrays.values()):
            raise UserError(f"Example {number} of {self.origin} is not a dict of numbers and arrays. Make it one.")
        narrow = {}
        for name, array in arrays.items():
            narrow[name] = array.astype(_NARROWER.get(array.dtype.name, array.dtype), copy=False)
            if array.dtype.kind in "iu" and (array != narrow[name]).any():
                raise UserError(f"{name} of example {number} of {self.origin} does not fit in 32 bits. Renumber it.")
        return narrow


def _described(example: Mapping[str, np.ndarray]) -> str:
    return ", ".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in example.items())
