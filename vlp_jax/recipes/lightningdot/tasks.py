"""The examples of fine-tuning: pairs that bring hard negatives and generated captions along."""

import copy
import dataclasses

import numpy as np

from vlp_jax.data.streams import PackPlan
from vlp_jax.imagetext.negatives import other_captions, other_images
from vlp_jax.imagetext.packs import Example
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.recipes.lightningdot.generated import GeneratedCaptions


@dataclasses.dataclass
class FineTuningTask(PairTask):
    generated: GeneratedCaptions | None = None

    @property
    def fingerprint(self) -> str:
        return super().fingerprint + (self.generated.fingerprint if self.generated else "")

    def lengths(self, item: np.ndarray, image: np.ndarray) -> dict[str, np.ndarray]:
        return super().lengths(item, image) | ({"generated": self.generated.lengths(image)} if self.generated else {})

    def sample(self, plan: PackPlan, rng: np.random.Generator) -> list[Example]:
        examples, generated = super().sample(plan, rng), self.generated
        return [dataclasses.replace(e, generated=generated[e.image]) for e in examples] if generated else examples


@dataclasses.dataclass
class HardNegativeTask(FineTuningTask):
    """A `MinedTask`. Until it has a table its negatives are random, which is what its shape is worked out from."""

    negatives: int = 1
    table: np.ndarray | None = None  # from `mine_negatives`, over this task's examples
    recombines = True

    def with_mined(self, table: np.ndarray) -> "HardNegativeTask":
        task = copy.copy(self)
        task.table = table
        return task

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        caption_N, image_N = super().choose(examples, rng)
        if self.table is None:
            caption_NK, image_NK = (draw(self, image_N, self.negatives, rng) for draw in (other_captions, other_images))
        else:
            caption_NK, image_NK = self.items[self.table[examples, 0]], self.table[examples, 1]
        return np.column_stack([caption_N, caption_NK]), np.column_stack([image_N, image_NK])
