"""A dual encoder's vectors for a split, which a student reads in its packs. Data workers import this, so no JAX.

N counts captions, and P is a vector's width.
"""

import dataclasses
import functools

import numpy as np

from vlp_jax.data.cached import evenly_spaced
from vlp_jax.data.cached_rows import CachedRows
from vlp_jax.data.packing import Pack, pad
from vlp_jax.data.streams import PackPlan
from vlp_jax.metrics.retrieval import unit_vectors

_ROWS_FOR_A_CENTRE = 2000


@dataclasses.dataclass(frozen=True)
class TeacherVectors:
    """The cached vectors of a split's captions and images."""

    teacher: str  # its identity
    texts: CachedRows  # of the distinct texts
    text_row_N: np.ndarray
    images: CachedRows
    scale: float  # It turns their inner product into a logit.
    imitated: bool = False  # whether the student's vectors lie in the same space

    def of_captions(self, caption_A: np.ndarray) -> np.ndarray:
        return self.texts.read(self.text_row_N[caption_A], len(caption_A))

    def of_images(self, image_A: np.ndarray) -> np.ndarray:
        return self.images.read(image_A, len(image_A))

    @functools.cached_property
    def centres(self) -> list[np.ndarray]:
        """The mean vector of the texts, and that of the images. Without them, a student has less to learn."""
        samples = {
            table: np.array(evenly_spaced(len(table), _ROWS_FOR_A_CENTRE)) for table in (self.texts, self.images)
        }
        return [table.read(rows, len(rows)).mean(0) for table, rows in samples.items()]

    def for_pack(self, plan: PackPlan, capacity: int) -> Pack:
        """Return a row for each of a pack's pairs in `teacher_text` and `teacher_image`, whose product is a logit.

        A student in the teacher's space also gets the unit vectors to imitate: `target_text` and `target_regions`.
        """
        text_NP, image_NP = self.of_captions(plan.drawn["item"].ravel()), self.of_images(plan.drawn["image"].ravel())
        rows = {"teacher_text": self.scale * text_NP, "teacher_image": image_NP}
        if self.imitated:
            rows["target_text"] = unit_vectors(text_NP - self.centres[0])
            rows["target_regions"] = unit_vectors(image_NP - self.centres[1])
        return {name: pad(rows_NP, capacity, np.float32) for name, rows_NP in rows.items()}
