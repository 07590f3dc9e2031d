"""The `mabsa_pretrain` case: base size, and a step on one published batch for each of the five tasks in turn."""

import statistics
from typing import Any

import numpy as np

from benchmarks import tweet_like
from benchmarks.alternation import Turn
from benchmarks.baseline import Call
from benchmarks.flops import mabsa_flops
from benchmarks.mabsa_batches import for_training
from benchmarks.trainer import Trainer, TrainingCase
from benchmarks.trial import Trial, step_repeats
from vlp_jax.data.tokenizers.byte_pairs import PAD

_POSTS, _WARM_UP_POSTS = 4096, 6


class MabsaPretrain(TrainingCase):
    """A time per post is that of all five tasks."""

    unit, baseline_model, content, most_layers = "posts", "Mabsa", tweet_like.CONTENT, tweet_like.LAYERS

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.ours = Trainer(trial.model(trial.case, *tweet_like.write(trial.scratch, "train", _POSTS)))
        self._size = self.ours.base.settings.examples_per_pack

    def our_turn(self, number: int) -> Turn:
        steps, config = (
            {name: self.ours.step(name, number) for name in self.ours.mix},
            self.ours.base.recipe.model.config,
        )
        flops = sum(mabsa_flops(config, name, plan) for name, (_, plan) in steps.items())
        seconds = sum(taken / self.ours.mean_examples(name) for name, (taken, _) in steps.items())
        return Turn(seconds, flops / sum(taken for taken, _ in steps.values()))

    def their_turn(self, number: int) -> list[Call]:
        rng = np.random.default_rng(number)
        return [self._call(name, self._size, rng) for name in self.ours.mix]

    def their_warm_up(self) -> list[Call]:
        return [self._call(name, _WARM_UP_POSTS, np.random.default_rng(0)) for name in self.ours.mix]

    def their_claim(self) -> Call:
        return self._call("mlm", self._size, np.random.default_rng(0))

    def fills(self) -> dict[str, float]:
        batches = [call.batches[0] for number in range(self.trial.rounds) for call in self.their_turn(number)]
        real = np.concatenate([batch[ids].ravel() != PAD for batch in batches for ids in ("ids", "fed")])
        return {"baseline_fill": float(real.mean())}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {
            "posts_per_pack": round(statistics.fmean(map(self.ours.mean_examples, self.ours.mix)), 1)
        }

    def _call(self, name: str, posts: int, rng: np.random.Generator) -> Call:
        task = self.ours.tasks[name]
        return Call(
            name, [for_training(task, rng.choice(len(task), posts, replace=False), rng)], 1 / posts, step_repeats()
        )
