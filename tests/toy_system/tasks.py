"""Packs of captions, laid end to end. Data workers import this module, so it imports no JAX."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from vlp_jax.data.packing import Pack, PackShape, choose_rows, pad, token_stream
from vlp_jax.data.streams import PackPlan


@dataclasses.dataclass(frozen=True)
class CaptionTask:
    """A `Task` of captions in memory, for training, evaluation and prediction alike."""

    pieces: Sequence[Sequence[int]]  # of each caption
    labels: Sequence[int]  # the number of each caption's first colour, or zeros if that is to be predicted
    examples_per_pack: int  # on average

    def __len__(self) -> int:
        return len(self.pieces)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Each caption's number of word pieces."""
        return np.array([len(caption) for caption in self.pieces])

    @functools.cached_property
    def shape(self) -> PackShape:
        """One stream of text, and room for more examples than the average, since captions may be short."""
        rows = choose_rows(self.lengths, int(self.lengths.max()), self.examples_per_pack)
        return PackShape(2 * self.examples_per_pack, {"text": rows})

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of every caption and label."""
        return hashlib.sha256(repr((self.pieces, self.labels)).encode()).hexdigest()

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return the examples' lengths, and their numbers under the name that `collect` reads. Nothing is random."""
        return {"example": examples, "text": self.lengths[examples]}

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        """Put the planned captions at their places, with a label for each."""
        examples = plan.drawn["example"]
        ids = [np.array(self.pieces[example]) for example in examples]
        positions = [np.arange(len(caption)) for caption in ids]
        return {
            "text": token_stream(ids, positions, plan.starts["text"], self.shape.streams["text"]),
            "labels": pad([self.labels[example] for example in examples], self.shape.examples, np.int32),
            "real": np.arange(self.shape.examples) < plan.examples,
        }
