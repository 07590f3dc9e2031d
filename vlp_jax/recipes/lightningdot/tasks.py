"""The examples of the contrastive loss. In fine-tuning, a pair may bring hard negatives and generated captions."""

import copy
import dataclasses

import numpy as np

from vlp_jax.data.layout import Pack, pad
from vlp_jax.data.streams import PackPlan
from vlp_jax.imagetext.negatives import other_captions, other_images, with_wrong_captions, with_wrong_images
from vlp_jax.imagetext.packs import Example
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.recipes.lightningdot.generated import GeneratedCaptions


@dataclasses.dataclass
class ContrastTask(PairTask):
    """Pairs that are each other's negatives. If texts repeat, a pack also says which shared texts each one has."""

    contrasts = True

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        pack = super().load(plan, rng)
        if self.text_slots:
            caption_N, image_N, capacity = plan.drawn["item"].ravel(), plan.drawn["image"].ravel(), len(pack["real"])
            pack["caption_text"] = pad(self.relevance.texts(caption_N), capacity, np.int32)
            pack["image_texts"] = pad(self.relevance.image_texts(image_N, self.text_slots), capacity, np.int32)
        return pack


@dataclasses.dataclass
class FineTuningTask(ContrastTask):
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
            caption_NK = other_captions(self, image_N, self.negatives, rng)
            image_NK = other_images(self, caption_N, self.negatives, rng)
        else:
            caption_NK = with_wrong_captions(self, image_N, self.items[self.table[examples, 0]], rng)
            image_NK = with_wrong_images(self, caption_N, self.table[examples, 1], rng)
        return np.column_stack([caption_N, caption_NK]), np.column_stack([image_N, image_NK])
