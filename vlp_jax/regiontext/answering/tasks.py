"""Tasks that lay out questions with their one or two pictures, and with their answers. This uses no JAX."""

import dataclasses
import functools
from typing import Literal

import numpy as np

from vlp_jax.data import packing
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.packing import Pack
from vlp_jax.data.regions import Regions
from vlp_jax.data.streams import PackPlan
from vlp_jax.errors import UserError
from vlp_jax.nn.answering import AnswerConfig
from vlp_jax.regiontext.answering.answers import UNLISTED, SplitAnswers, logits_of
from vlp_jax.regiontext.packs import Example, Selection, View, lay_out
from vlp_jax.regiontext.tasks import PairTask


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a network reads a question.

    With "paired" pictures it reads the text twice, once with each. With a "triplet" it reads the text and both at once.
    """

    view: View
    positions: int  # The most slots that the question may take, with [CLS] and [SEP].
    pictures: Literal["one", "paired", "triplet"] = "one"


@dataclasses.dataclass
class QuestionTask(PairTask):
    """Questions with their pictures. With two pictures, the stream also flags the regions of the `second`."""

    pictures: Literal["one", "paired", "triplet"]

    def second_images(self, item: np.ndarray) -> np.ndarray:
        """Return the second image of each question. Here that is the image after its first."""
        return self.pairs.caption_images[item] + 1

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        item_N, image_N = super().choose(examples, rng)
        if self.pictures != "paired":
            return item_N, image_N
        return np.column_stack([item_N, item_N]), np.column_stack([image_N, self.second_images(item_N)])

    def lengths(self, item: np.ndarray, image: np.ndarray) -> dict[str, np.ndarray]:
        lengths = super().lengths(item, image)
        if self._joins_pictures:
            more = self.pairs.region_counts[self.second_images(item)]
            lengths |= {name: lengths[name] + more for name in ("regions", "joint", "region_count")}
        return lengths

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        examples = self.sample(plan, rng)
        if self._joins_pictures:
            seconds = self.second_images(plan.drawn["item"]).tolist()
            examples = [self._with_second(*pair) for pair in zip(examples, seconds, strict=True)]
        pack = lay_out(examples, plan.starts, self.shape)
        if self.pictures != "one" and self.view.reads("regions"):
            pack["joint"]["second"] = self._second_slots(plan)
        return pack

    @property
    def _joins_pictures(self) -> bool:
        return self.pictures == "triplet" and self.view.reads("regions")

    def _with_second(self, example: Example, image: int) -> Example:
        assert example.regions is not None
        both = (example.regions, self.pairs.regions(image, class_probs=False))
        geometry_R7 = np.concatenate([regions.geometry_R7 for regions in both])
        features_RD = np.concatenate([regions.features_RD for regions in both])
        return dataclasses.replace(
            example, regions=Regions(features_RD, geometry_R7[:, :4], sizes_R2=geometry_R7[:, 4:6])
        )

    def _second_slots(self, plan: PackPlan) -> np.ndarray:
        """Return which slots hold a second picture. Its regions end the last sequence of their example."""
        item_N, start_N, length_N = (
            rows.reshape(plan.examples, -1)[:, -1]
            for rows in (plan.drawn["item"], plan.starts["joint"], plan.drawn["joint"])
        )
        count_N = self.pairs.region_counts[self.second_images(item_N)]
        slot_T = packing.sequence_slots(start_N + length_N - count_N, count_N)
        return packing.scatter(np.ones(len(slot_T), bool), slot_T, self.shape.streams["joint"])


@dataclasses.dataclass
class AnswerTask(QuestionTask):
    """A split's questions, whose packs also have `answers`: the `scores` [N, A] of each logit, and `real` [N]."""

    answers: SplitAnswers
    logits: np.ndarray  # of each of the split's distinct answers
    logit_count: int
    training: bool  # Then the questions whose answers are withheld are left out.

    @property
    def fingerprint(self) -> str:
        return self.pairs.labels_fingerprint

    @functools.cached_property
    def items(self) -> np.ndarray:
        usable_N = (self.pairs.caption_lengths <= self.data.longest_caption) | self.data.cut_captions
        return np.flatnonzero(usable_N & self.answers.known if self.training else usable_N).astype(np.int32)

    def second_images(self, item: np.ndarray) -> np.ndarray:
        """Return the second image of each question. One that is about a single picture gets that again."""
        second = self.answers.second_images[item]
        return np.where(second < 0, self.pairs.caption_images[item], second)

    def targets(self, question_N: np.ndarray) -> np.ndarray:
        """Return what each of the model's answers would score on each question."""
        scores_NA = np.zeros((len(question_N), self.logit_count), np.float32)
        for scores_A, question in zip(scores_NA, question_N.tolist(), strict=True):
            answer_K, score_K = self.answers.of(question)
            logit_K = self.logits[answer_K]
            scores_A[logit_K[logit_K != UNLISTED]] = score_K[logit_K != UNLISTED]
        return scores_NA

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        question_N = self.items[plan.drawn["example"]]
        answers = {
            "scores": packing.pad(self.targets(question_N), self.shape.examples, np.float32),
            "real": packing.pad(self.answers.known[question_N], self.shape.examples, bool),
        }
        return super().load(plan, rng) | {"answers": answers}


def answer_task(
    corpus: Corpus, data: Selection, answering: AnswerConfig, reading: Reading, *, training: bool
) -> AnswerTask:
    """Return the task for one split of `corpus`. Refuse texts about two pictures if the network reads one."""
    answers = SplitAnswers(data.pairs)
    if reading.pictures == "one" and answering.inputs != "text" and (answers.second_images >= 0).any():
        raise UserError(
            f"The split {data.split} of {corpus.root} has texts about two pictures, and this model reads one. "
            "Train uniter_classify on it, with config.model.head left at auto."
        )
    if answering.inputs == "pictures":
        data = dataclasses.replace(data, longest_caption=0, cut_captions=True)
    logits = logits_of(answers.names, answering.answers, corpus.answer_list)
    return AnswerTask(data, reading.view, reading.pictures, answers, logits, len(answering.answers), training)
