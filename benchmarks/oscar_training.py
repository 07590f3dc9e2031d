"""The `oscar_caption` and `oscar_scst` cases: a step on one of our packs, and the baseline's on the same examples."""

import statistics
from typing import Any

import numpy as np

from benchmarks import flickr_like
from benchmarks.alternation import Turn
from benchmarks.baseline import Call
from benchmarks.equal_lengths import never_end, require_decoded
from benchmarks.flops import caption_flops, scst_flops
from benchmarks.oscar_batches import for_decoding, padded
from benchmarks.ours import BaseModel
from benchmarks.trainer import Trainer, TrainingCase
from benchmarks.trial import Trial, accelerated, step_repeats

_CPU_IMAGES = 4  # As many as the baseline's SCST takes at a time there.


class _Oscar(TrainingCase):
    baseline_model, content = "Oscar", flickr_like.TAGGED
    objective: str

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        base = trial.model(trial.case, *flickr_like.write(trial.scratch, flickr_like.TRAIN, flickr_like.TAGGED))
        self._adjust(base)
        self.ours, self._config = Trainer(base, {self.objective: 1}), base.recipe.model.config
        self._plans = self.ours.epochs[self.objective]

    def _adjust(self, base: BaseModel) -> None:
        pass

    def _examples(self, number: int) -> list[Any]:
        return self.ours.tasks[self.objective].sample(self._plans[number], np.random.default_rng(number))


class OscarCaption(_Oscar):
    unit, objective = "captions", "caption"

    def our_turn(self, number: int) -> Turn:
        seconds, plan = self.ours.step(self.objective, number)
        return Turn(seconds / plan.examples, caption_flops(self._config, plan) / seconds)

    def their_turn(self, number: int) -> list[Call]:
        return [self._call(self._examples(number))]

    def fills(self) -> dict[str, float]:
        tokens = sum(plan.tokens for plan in self._plans) / sum(plan.examples for plan in self._plans)
        return {"baseline_fill": tokens / (self._config.lengths.text + self._config.max_regions)}

    def _call(self, examples: list[Any]) -> Call:
        batch = padded(examples, self._config.lengths, self._config.max_regions)
        return Call(self.objective, [batch], 1 / len(examples), step_repeats())


class OscarScst(_Oscar):
    """The baseline's rewards are made up, so only our side pays for CIDEr-D."""

    unit, objective = "images", "scst"
    memory = "returned"  # At base size, each side needs over 10 GB for its step.

    def our_turn(self, number: int) -> Turn:
        seconds, plan = self.ours.step(self.objective, number)
        lengths = self.ours.report.outcome.metrics["length"]
        require_decoded(self._steps, float(lengths.total) / float(lengths.count))  # A division in JAX would compile.
        return Turn(seconds / plan.examples, scst_flops(self._config, plan, self._samples) / seconds)

    def their_turn(self, number: int) -> list[Call]:
        """It pads every image to the same slots, so on a CPU, where a step takes it minutes, a part tells the whole."""
        examples = self._examples(number)
        part = examples if accelerated() else examples[:_CPU_IMAGES]
        return [self._call(part, self._samples, len(part) / len(examples))]

    def their_warm_up(self) -> list[Call]:
        return [self._call(self._examples(0)[:2], 1, 1)]

    def fills(self) -> dict[str, float]:
        """Of the pass with gradients: the tags and regions, and a word and a [MASK] for each step of each sample."""
        shape, images = self.ours.tasks[self.objective].shape, self.ours.mean_examples(self.objective)
        context = statistics.fmean(plan.tokens for plan in self._plans) - images  # Nothing sees an image's [CLS].
        lengths, sample = self._config.lengths, 2 * self._steps
        written = self._samples * sample
        return {
            "fill": (context + images * written) / (shape.slots + shape.examples * written),
            "context_fill": context / shape.slots,
            "baseline_fill": (context / images + sample) / (lengths.tag_slots + self._config.max_regions + sample),
        }

    def _adjust(self, base: BaseModel) -> None:
        never_end(base)
        self._samples: int = base.recipe.critic.samples
        self._steps: int = base.recipe.lengths.generated - 1

    def _call(self, examples: list[Any], samples: int, share: float) -> Call:
        advantage = np.random.default_rng(0).standard_normal((len(examples), samples), np.float32)
        batch = for_decoding(self.ours.base.recipe, examples, samples) | {"advantage": advantage}
        return Call(self.objective, [batch], 1 / len(examples), decoded=self._steps, update_share=share)
