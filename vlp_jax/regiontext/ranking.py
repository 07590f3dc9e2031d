"""What makes a ranker of a cross-encoder on little data: mined lists, a teacher, and evaluation by shortlist.

G counts a pack's groups, K the negatives of each kind, and S = 1 + 2K a group's pairs, the true one first.
"""

from collections.abc import Callable
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.data.packing import Pack
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.metrics.retrieval import Figures, retrieval_recall
from vlp_jax.nn.losses import cross_entropy, masked_average, softened_kl
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.shortcut import ShortcutConfig
from vlp_jax.regiontext.evaluation import PAIRS_PER_PACK, PairScorer, Rankings
from vlp_jax.regiontext.mining import MinedLists
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.settings import OWN_TEACHER, DualTeacherSettings, RankerSettings
from vlp_jax.regiontext.teacher import dual_teacher_name
from vlp_jax.regiontext.vectors import SplitVectors
from vlp_jax.train.recipe import EvaluateSplit, Objective, Outcome, Runner, Training

PairLogits = Callable[[Params, Pack, Training | None], jax.Array]


def list_objective(logits: PairLogits, negatives: int, teacher: DualTeacherSettings) -> Objective:
    """Return the cross-entropy of picking the true pair from each of a group's two lists, and the teacher's term."""

    def lists(scores_N: jax.Array) -> jax.Array:
        """Return [G, 2, 1 + K]: the pair with the wrong images, and the pair with the wrong captions."""
        scores_GS = scores_N.reshape(-1, 1 + 2 * negatives)
        return jnp.concatenate([scores_GS[:, None, :1].repeat(2, 1), scores_GS[:, 1:].reshape(-1, 2, negatives)], 2)

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        scores_N = logits(params, pack, training)
        scores_G2L, real_G = lists(scores_N), pack["real"][:: 1 + 2 * negatives]
        loss_G2 = cross_entropy(scores_G2L, jnp.zeros(scores_G2L.shape[:2], jnp.int32))
        terms = {"rank": masked_average(loss_G2.mean(1), real_G)}
        if "teacher_text" in pack:
            teacher_G2L = lists(jnp.sum(pack["teacher_text"] * pack["teacher_image"], 1))
            kl_G = softened_kl(scores_G2L, teacher_G2L, teacher.temperature).mean(1)
            terms["distillation"] = masked_average(teacher.weight * kl_G, real_G)
        first = masked_average((scores_G2L[..., 0] > scores_G2L[..., 1:].max(2)).mean(1), real_G)
        return Outcome(terms, {"acc": first}, {"real": real_G, "scores": scores_N.reshape(len(real_G), -1)})

    return Objective(loss)


class FirstStage:
    """What finds a cross-encoder's candidates cheaply: its own shortcut, and in training its teacher if it has one.

    If the `model` has a `shortcut`, its method `vectors(pack, stream)` gives the shortcut's vectors.
    """

    def __init__(
        self, model: nn.Module, shortcut: ShortcutConfig | None, settings: RankerSettings, features: FeatureInfo
    ) -> None:
        self.model = model
        self._shortcut = shortcut
        self._settings = settings
        self.shortlist = settings.eval_shortlist if shortcut else 0  # 0 scores every pair in full.
        self.teacher = dual_teacher_name(settings.teacher.model, features, shortcut) if settings.mined_negatives else ""

    def task(self, data: Selection, view: View) -> MinedLists:
        """Return the task of ranking mined lists, unless there is nothing to mine them with."""
        named = self._settings.teacher.model
        if not self.teacher and named not in ("", OWN_TEACHER):
            raise UserError(f"config.teacher.model is {named}, a cross-encoder. Name a dual encoder.")
        if not self.teacher and not self._shortcut:
            raise UserError(
                "config.mined_negatives needs a first stage to find them, and this model has no shortcut. "
                "Name a dual encoder in config.teacher.model, or set --config.mined_negatives=0."
            )
        return MinedLists(data, view, negatives=self._settings.mined_negatives)

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        """Return a source's table of hard negatives, for `Recipe.mine`."""
        task = cast(MinedLists, source.task)
        if task.teacher:
            text_NP = task.teacher.of_captions(task.items)
            image_MP = task.teacher.of_images(np.arange(len(task.pairs.region_counts)))
        else:
            text_NP, image_MP = SplitVectors(self.model, task.data, PAIRS_PER_PACK)(runner)
        return task.mine(text_NP, image_MP, rng, runner.mesh)

    def evaluator(self, scorer: PairScorer) -> EvaluateSplit:
        """Return what ranks a whole split: by the shortcut, and each query's shortlist by the whole model."""
        depth = self.shortlist
        vectors = SplitVectors(self.model, scorer.data, PAIRS_PER_PACK)

        def evaluate(runner: Runner) -> Figures:
            text_NP, image_MP = vectors(runner)
            rescored = scorer.rescore(runner, text_NP, image_MP, depth)
            Rankings.of(scorer.data).offer_reranked(runner, text_NP, image_MP, rescored, depth, weight=1)
            return retrieval_recall(text_NP, image_MP, scorer.data.relevance) | rescored.recall(depth, weight=1)

        return evaluate
