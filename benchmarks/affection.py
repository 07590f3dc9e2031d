"""The `affection` case: CALO's `max-pooling-masked` without context at base size, on one published batch a step."""

from pathlib import Path

import numpy as np

from benchmarks.alternation import Turn
from benchmarks.baseline import Batch, Call, padded_rows
from benchmarks.flickr_like import Content, write_vocabulary
from benchmarks.flops import affection_flops
from benchmarks.trainer import Trainer, TrainingCase
from benchmarks.trial import Trial, step_repeats
from vlp_jax.data.idioms.idiom import CLASSES, Context, Idiom, IdiomInContexts, write_idioms
from vlp_jax.recipes.affection.model import MASKED
from vlp_jax.recipes.affection.tasks import IdiomExample

_NAME, _CONTENT = "affection", Content(21128, 0, tags=False)
_IDIOMS, _PASSAGES_EACH = 1024, 8  # One of the original's buckets.
# Of 2,004 ChID passages, at even quantiles: the pieces around the idiom, and the share of them that come before it.
_PIECES, _BEFORE = (26, 90, 100, 105, 107, 108, 109, 110, 110, 111, 117), (0, 0.07, 0.15, 0.28, 0.6, 1)


class Affection(TrainingCase):
    unit, baseline_model, content = "passages", "Affection", _CONTENT

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        base = trial.model(_NAME, *write_data(trial.scratch), **{"encoders.english": ""})
        self.ours = Trainer(base, {_NAME: 1})
        task = self.ours.tasks[_NAME]
        lengths, size = task.examples.lengths(task.items), base.settings.examples_per_pack
        self._examples, self._bucket = task.examples, np.argsort(-lengths[MASKED]).reshape(-1, size)
        views = np.stack([lengths[view][self._bucket] for view in base.recipe.model.config.views])
        self._widths = views.max((0, 2))
        self._their_fill = float(views.mean() / self._widths.mean())

    def our_turn(self, number: int) -> Turn:
        seconds, plan = self.ours.step(_NAME, number)
        flops = affection_flops(self.ours.base.recipe.model.config, plan)
        return Turn(seconds / self.ours.mean_examples(_NAME), flops / seconds)

    def their_turn(self, number: int) -> list[Call]:
        """The original's batches run from long to short, so the rounds take evenly spaced ones.

        So few would miss the shortest. They give its time for a slot, and the whole bucket its slots for a passage.
        """
        row = int((number + 0.5) / self.trial.rounds * len(self._bucket))
        weight = float(self._widths.mean() / self._widths[row]) / self._bucket.shape[1]
        return [Call(_NAME, [self._batch(self._bucket[row])], weight, step_repeats())]

    def fills(self) -> dict[str, float]:
        return {"baseline_fill": self._their_fill}

    def _batch(self, numbers: np.ndarray) -> Batch:
        return collate([self._examples.example(number) for number in numbers])


def collate(examples: list[IdiomExample]) -> Batch:
    """As the original does it: both views are padded to one length. Its spans must be of one width."""
    views = list(examples[0].ids)
    ids = [one.ids[view] for view in views for one in examples]
    spans = [one.starts[view] + np.arange(one.width) for view in views for one in examples]
    batch = {"ids": padded_rows(ids, np.int64), "mask": padded_rows([np.ones(len(own)) for own in ids], np.int64)}
    labels = {head: np.array([one.targets[head] for one in examples]) for head in CLASSES["calo"]}
    return batch | {"spans": np.array(spans)} | labels


def write_data(folder: Path, pieces: int = 0) -> tuple[Path, Path]:
    """Return the data set's folder and the vocabulary's. Unless `pieces` gives the passages' length, it is drawn."""
    rng, words = np.random.default_rng(0), np.array(write_vocabulary(folder / "vocab", _CONTENT.vocab_size))
    write_idioms("calo", {"train": [_idiom(number, words, rng, pieces) for number in range(_IDIOMS)]}, folder / "data")
    return folder / "data", folder / "vocab"


def _idiom(number: int, words: np.ndarray, rng: np.random.Generator, pieces: int) -> IdiomInContexts:
    def drawn(quantiles: tuple[float, ...]) -> float:
        return float(np.interp(rng.random(), np.linspace(0, 1, len(quantiles)), quantiles))

    text, contexts = " ".join(rng.choice(words, 4)), []
    for passage in range(_PASSAGES_EACH):
        around = rng.choice(words, pieces or round(drawn(_PIECES)))
        left, right = np.split(around, [round(drawn(_BEFORE) * len(around))])
        contexts.append(Context(f"{number}.{passage}", " ".join(left), text, " ".join(right)))
    return Idiom(text, number, {head: int(rng.integers(len(own))) for head, own in CLASSES["calo"].items()}), contexts
