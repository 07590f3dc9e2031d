"""The packs of a head: a trunk's own, with the targets added. Data workers import this, so it uses no JAX."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.packing import Pack, PackShape, Rows, pad
from vlp_jax.data.regions import Regions
from vlp_jax.data.streams import PackPlan, Task
from vlp_jax.heads.targets import Targets

RowLoader = Callable[[np.ndarray, int], Pack]  # From the numbers of some inputs and a capacity to their padded arrays.


@dataclasses.dataclass(frozen=True)
class TargetTask:
    """Those examples of a trunk's task that have a target. A plan's `target` has their rows among the targets."""

    whole: Task
    targets: Targets

    @property
    def shape(self) -> PackShape:
        return self.whole.shape

    @functools.cached_property
    def fingerprint(self) -> str:
        return f"{self.whole.fingerprint}-{self.targets.fingerprint}"

    def __len__(self) -> int:
        return len(self.targets)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self.whole.draw(self.targets.numbers[examples], rng) | {"target": examples}

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        rows, capacity = plan.drawn["target"], self.shape.examples
        targets = {key: pad(column[rows], capacity, column.dtype) for key, column in self.targets.columns.items()}
        return self.whole.load(plan, rng) | {"targets": targets}


@dataclasses.dataclass(frozen=True)
class RowTask:
    """Examples whose inputs all have one shape, as those of CLIP's towers do. A pack is just so many rows."""

    inputs: Sequence[tuple[RowLoader, np.ndarray]]  # For each tower, its loader and each example's input.
    size: int  # The most examples of a pack.
    fingerprint: str = ""

    @functools.cached_property
    def shape(self) -> PackShape:
        size = min(self.size, max(1, len(self)))  # Padding costs as much as examples do.
        return PackShape(size, {"rows": Rows(1, size)})

    def __len__(self) -> int:
        return len(self.inputs[0][1])

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"example": examples, "rows": np.ones_like(examples)}

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        pack: Pack = {"real": np.arange(self.shape.examples) < plan.examples}
        for load, numbers in self.inputs:
            pack |= load(numbers[plan.drawn["example"]], self.shape.examples)
        return pack


class PicturesAlone(Pairs):
    """The pictures of some pairs, each with one empty text."""

    def __init__(self, whole: Pairs) -> None:
        self._whole = whole
        self.fingerprint = whole.fingerprint

    @functools.cached_property
    def caption_images(self) -> np.ndarray:
        return np.arange(len(self.region_counts))

    @functools.cached_property
    def caption_lengths(self) -> np.ndarray:
        return np.zeros(len(self.region_counts), np.int32)

    @property
    def region_counts(self) -> np.ndarray:
        return self._whole.region_counts

    @property
    def tag_lengths(self) -> np.ndarray:
        return self._whole.tag_lengths

    def pieces(self, caption: int) -> np.ndarray:
        return np.zeros(0, np.int32)

    def tags(self, image: int) -> np.ndarray:
        return self._whole.tags(image)

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._whole.regions(image, class_probs=class_probs)

    def image_names(self) -> list[str]:
        return self._whole.image_names()

    def captions(self) -> Iterator[tuple[str, str]]:
        return ((name, "") for name in self.image_names())
