"""LightningDOT's contrastive loss, and its distillation from a frozen UNITER or a dual encoder.

B counts the pairs of one pack, K the packs, N the examples of each, C = K x N the candidates, and P a vector's width.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from clu.metrics import Average

from vlp_jax.backbones.uniter.model import UniterWithHeads
from vlp_jax.data.packing import Pack
from vlp_jax.errors import UserError
from vlp_jax.nn.layers import unit_length
from vlp_jax.nn.losses import SHARED_TEXTS, contrastive, has_equal_caption, mask_scores, masked_average, softened_kl
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.nn.products import product
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.settings import Teacher
from vlp_jax.regiontext.cross import CrossModel, paired_rows
from vlp_jax.regiontext.objectives import MASKED_HEADS, masked_outputs
from vlp_jax.train.recipe import Contrast, Encoded, Objective, Outcome, Training, bound
from vlp_jax.weights.tables import Weights

_STREAMS = ("text", "regions", "generated")
_TAUGHT = ("teacher_text", "teacher_image")
_TARGETS = ("target_text", "target_regions")
_PREFIX = "teacher/"  # of the teacher's paths among the parameters


@dataclasses.dataclass(frozen=True)
class ContrastiveMatching:
    """The loss that picks each caption's image, and each image's caption, from all those of a pack or a step.

    A pack lists groups: a caption with its image, and then the negatives that the pair brings along.
    """

    model: TwoTowers
    same_image_negatives: bool = False
    group: int = 1  # the examples in a group
    generated_weight: float = 0.0
    distiller: "Distiller | None" = None
    taught_images: int = 0  # of each pack
    teaching: Teacher = dataclasses.field(default_factory=Teacher)  # for packs that have a dual encoder's vectors

    def objective(self, step_wide: bool) -> Objective:
        contrast = Contrast(self.encode, self.compare)
        return Objective(contrast.within_pack, contrast if step_wide else None)

    def encode(self, params: Params, pack: Pack, training: Training | None) -> Encoded:
        model = bound(self.model, params, training)
        vectors = {name: model.vectors(pack, name) for name in _STREAMS if name in pack}
        labels = {
            name: pack[name]
            for name in ("real", "image", "described", *SHARED_TEXTS, *_TAUGHT, *_TARGETS)
            if name in pack
        }
        if self.distiller:
            labels["teacher"] = self._teacher_scores(self.distiller, params, pack)
        return Encoded(vectors, labels)

    def scores(self, packs: Encoded, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the scores of one pack's captions with all packs' images, and of its images with all captions."""

        def against(queries: str, items: str) -> jax.Array:
            item_KNP = packs.vectors[items]
            if "generated" in packs.vectors:  # In both directions, as in the original's train_itm.py.
                item_KNP = item_KNP + self.generated_weight * (packs.vectors["generated"] - item_KNP)
            query_BP = packs.vectors[queries][number, :: self.group]
            scores_BKN = product("bp,knp->bkn", query_BP, item_KNP, self.model.dtype, exact=True)
            return scores_BKN.reshape(len(query_BP), -1) / self.model.config.temperature

        return against("text", "regions"), against("regions", "text")

    def compare(self, params: Params, packs: Encoded, number: jax.Array) -> Outcome:
        """Return the loss of the pack `number`, with negatives from all `packs`."""
        size = packs.labels["real"].shape[1]
        pair_B = number * size + jnp.arange(0, size, self.group)
        real_C, image_C, described_C = (packs.labels[name].ravel() for name in ("real", "image", "described"))
        real_B = real_C[pair_B]
        t2i_BC, i2t_BC = self.scores(packs, number)
        t2i_equal_BC, i2t_equal_BC = has_equal_caption(packs.labels, pair_B, len(real_C))
        directions = []
        for scores_BC, subject_C, equal_BC in ((t2i_BC, image_C, t2i_equal_BC), (i2t_BC, described_C, i2t_equal_BC)):
            negative_BC = jnp.where(image_C[pair_B, None] == subject_C, self.same_image_negatives, ~equal_BC)
            directions.append(contrastive(scores_BC, pair_B, real_C & negative_BC))
        loss_B, right_B = (jnp.stack(both).mean(0) for both in zip(*directions, strict=True))
        terms = {"itm": masked_average(loss_B, real_B)}
        if self.distiller:
            teacher_IB = packs.labels["teacher"][number]
            student_IB = i2t_BC[: len(teacher_IB), pair_B]
            repeated_BB = i2t_equal_BC[:, pair_B] & (image_C[pair_B, None] != described_C[pair_B])
            candidate_IB = real_B & ~repeated_BB[: len(teacher_IB)]
            terms["distillation"] = self.distiller.ranking_term(student_IB, teacher_IB, candidate_IB, real_B)
        if "teacher_text" in packs.labels:
            kl_B = self._divergence(packs, pair_B, t2i_BC, i2t_BC)
            terms["distillation"] = masked_average(self.teaching.weight * kl_B, real_B)
        text_BP, image_BP = (packs.vectors[name][number, :: self.group] for name in ("text", "regions"))
        if "target_text" in packs.labels and self.teaching.imitation:
            target_BP, image_target_BP = (packs.labels[name][number, :: self.group] for name in _TARGETS)
            distance_B = 2 - jnp.sum(unit_length(text_BP) * target_BP + unit_length(image_BP) * image_target_BP, 1)
            terms["imitation"] = masked_average(self.teaching.imitation * distance_B, real_B)
        return Outcome(
            terms, {"acc": masked_average(right_B, real_B)}, {"real": real_B, "text": text_BP, "image": image_BP}
        )

    def _divergence(self, packs: Encoded, pair_B: jax.Array, t2i_BC: jax.Array, i2t_BC: jax.Array) -> jax.Array:
        """Return how far each pair's two distributions over the candidates are from those of a dual encoder."""
        real_C = packs.labels["real"].ravel()
        text_CP, image_CP = (packs.labels[name].reshape(len(real_C), -1) for name in _TAUGHT)
        divergences = []
        for student_BC, query_CP, item_CP in ((t2i_BC, text_CP, image_CP), (i2t_BC, image_CP, text_CP)):
            teacher_BC = product("bp,cp->bc", query_CP[pair_B], item_CP, jnp.float32, exact=True)
            student_BC, teacher_BC = mask_scores(student_BC, real_C), mask_scores(teacher_BC, real_C)
            divergences.append(softened_kl(student_BC, teacher_BC, self.teaching.temperature))
        return jnp.stack(divergences).mean(0)

    def _teacher_scores(self, distiller: "Distiller", params: Params, pack: Pack) -> jax.Array:
        """Return the teacher's scores of the pack's first I images with all its B captions."""
        pair_B = jnp.arange(0, len(pack["real"]), self.group)

        def against_all_captions(image: jax.Array) -> jax.Array:
            return distiller.bind(params).rank_scores(paired_rows(pack, pair_B, jnp.full_like(pair_B, image)))

        return jax.lax.map(against_all_captions, pair_B[: self.taught_images])


@dataclasses.dataclass(frozen=True)
class Distiller:
    """A teacher, whose weights travel among the parameters, and the terms that it adds to the student's loss."""

    teacher: CrossModel
    settings: Teacher

    @property
    def weights(self) -> Weights:
        return {_PREFIX + path: weight for path, weight in self.teacher.weights.items()}

    def bind(self, params: Params) -> UniterWithHeads:
        """Return the teacher, bound to its part of the parameters."""
        weights = {path.removeprefix(_PREFIX): array for path, array in params.items() if path.startswith(_PREFIX)}
        return self.teacher.module.bind(variables(weights))

    def ranking_term(
        self, student_IB: jax.Array, teacher_IB: jax.Array, candidate_IB: jax.Array, real_B: jax.Array
    ) -> Average:
        """Return how far the student's distribution over each image's candidate captions is from the teacher's."""
        student_IB, teacher_IB = mask_scores(student_IB, candidate_IB), mask_scores(teacher_IB, candidate_IB)
        kl_I = softened_kl(student_IB, teacher_IB, self.settings.temperature)
        rows = masked_average(self.settings.weight * kl_I, real_B[: len(kl_I)])
        return rows if self.settings.mean == "row" else Average(rows.total, rows.count * real_B.sum())

    def masked_term(self, task: str, student_MK: jax.Array, params: Params, pack: Pack) -> Average:
        """Return how far the student's outputs at the masked slots are from the teacher's."""
        teacher_MK = masked_outputs(self.bind(params), task, pack)
        temperature = self.settings.temperature
        if task == "mrfr":
            loss_M = jnp.mean((teacher_MK - student_MK) ** 2, -1) / temperature**2
        else:
            columns = student_MK.shape[-1] if self.settings.mean == "element" else 1
            loss_M = softened_kl(student_MK, teacher_MK, temperature) / columns
        return masked_average(self.settings.weight * loss_M, pack["scored"]["real"])

    def check_outputs(self, tasks: Sequence[str], student: TwoTowerConfig) -> None:
        """Refuse a teacher whose heads for these tasks have other sizes than the student's."""
        teacher = self.teacher.module.config
        sizes = {
            "mlm_head": ("word pieces", teacher.trunk.vocab_size, student.image.vocab_size),
            "mrc_head": ("classes", teacher.classes, student.classes),
        }
        for head in {MASKED_HEADS[task] for task in tasks} & sizes.keys():
            what, teacher_size, student_size = sizes[head]
            if teacher_size != student_size:
                raise UserError(
                    f"The teacher {self.teacher.name} predicts {teacher_size:,} {what}, "
                    f"and the student {student_size:,}. "
                    "Use a teacher that was trained on the same kind of data, or leave that task out."
                )
