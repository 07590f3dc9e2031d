"""The `pretrain` and `uniter_pretrain` cases: steps on published micro-batches, weighted by a published task mix.

On an accelerator a step is that of one GPU of the published run: both sides add up the gradients of its micro-batches,
and then update once. On a CPU, where the update is a small part of even one micro-batch's step, a step has one.
"""

import math

import numpy as np

from benchmarks import flickr_like
from benchmarks.alternation import Turn
from benchmarks.baseline import Call, collate, token_buckets
from benchmarks.flops import needed_flops
from benchmarks.trainer import Trainer, TrainingCase
from benchmarks.trial import Trial, accelerated, step_repeats
from vlp_jax.train.config import read_config

_WARM_UP_PAIRS, _LONG_PAIRS = 6, 44  # So many of the longest pairs have over 4,096 slots.
_PUBLISHED_GPUS = 8


def packs_per_device(case: str) -> int:
    """Return how many packs a step has, unless `--config.packs_per_step` says otherwise."""
    return read_config(f"{case}:base", {})["packs_per_step"] // _PUBLISHED_GPUS if accelerated() else 1


class Pretrain(TrainingCase):
    unit, baseline_model = "tokens", "Towers"
    _mix: tuple[tuple[str, int], ...] = (("itm", 4), ("mlm", 2), ("mrfr", 1), ("mrckl", 1))

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        base = trial.model(trial.case, *flickr_like.write(trial.scratch), packs_per_step=packs_per_device(trial.case))
        self.ours = Trainer(base, dict(self._mix), base.settings.packs_per_step)
        self._rng, size = np.random.default_rng(0), self.ours.base.settings.examples_per_pack
        self._buckets = {name: token_buckets(self.ours.tasks[name], size, self._rng) for name in self.ours.mix}
        means = [np.mean([self._size(drawn) for drawn in self._buckets[name]], 0) for name in self.ours.mix]
        tokens, slots = np.average(means, 0, list(self.ours.mix.values()))
        self._their_fill = float(tokens / slots)

    def our_turn(self, number: int) -> Turn:
        config, sums = self.ours.base.recipe.model.config, np.zeros(3)
        for name, steps in self.ours.mix.items():
            seconds, plan = self.ours.step(name, number)
            sums += steps * np.array([seconds, plan.tokens, needed_flops(config, name, plan)])
        seconds, tokens, flops = sums.tolist()
        return Turn(seconds / tokens, flops / seconds)

    def their_turn(self, number: int) -> list[Call]:
        """The original's batches run from long to short, so the rounds take evenly spaced ones of each objective.

        So few would misjudge its padding. They give its time for a slot, and the whole bucket its slots for a token.
        """
        mix, rounds, packs = self.ours.mix, self.trial.rounds, self.ours.packs_per_step
        chosen = {}
        for order, (name, offset) in enumerate(zip(mix, (3 / 8, 5 / 8, 7 / 8, 1 / 8), strict=True)):
            place = ((number + (order > 0)) % rounds + offset) / rounds
            chosen[name] = [self._at(name, (part + place) / packs) for part in range(packs)]
        slots = sum(mix[name] * self._size(drawn)[1] for name, batches in chosen.items() for drawn in batches)
        tokens = self._their_fill * slots
        return [self._call(name, *batches, weight=mix[name] / tokens) for name, batches in chosen.items()]

    def their_warm_up(self) -> list[Call]:
        """Pairs of unlike lengths: transformers drops a mask that hides nothing, and that is another graph."""
        places = np.linspace(0, 0.99, _WARM_UP_PAIRS)
        rows = {name: [self._at(name, place) for place in places] for name in self.ours.mix}
        small = [
            self._call(name, {key: np.concatenate([one[key][:1] for one in own]) for key in own[0]})
            for name, own in rows.items()
        ]
        return [*small, self._call("itm", {key: column[:_LONG_PAIRS] for key, column in self._at("itm", 0).items()})]

    def their_claim(self) -> Call:
        return self._call("itm", self._at("itm", 0.25))

    def fills(self) -> dict[str, float]:
        return {"baseline_fill": self._their_fill}

    def _at(self, name: str, place: float) -> dict[str, np.ndarray]:
        return self._buckets[name][int(place * len(self._buckets[name]))]

    def _call(self, name: str, *batches: dict[str, np.ndarray], weight: float = 1) -> Call:
        collated = [collate(self.ours.tasks[name], drawn, self._rng) for drawn in batches]
        return Call(name, collated, weight, math.ceil(step_repeats() / len(batches)))

    def _size(self, drawn: dict[str, np.ndarray]) -> tuple[int, int]:
        """A batch's real tokens, and its slots."""
        text, regions = drawn["text"], drawn["regions"]
        return int(text.sum() + regions.sum()), len(text) * int(text.max() + regions.max())


class UniterPretrain(Pretrain):
    baseline_model = "Uniter"
    _mix = (("itm", 2), ("mlm", 2), ("mrfr", 1), ("mrckl", 1))

    def _size(self, drawn: dict[str, np.ndarray]) -> tuple[int, int]:
        return int(drawn["joint"].sum()), len(drawn["joint"]) * int(drawn["joint"].max())
