"""The `retrieval_eval` case: two-way recall of a split with LightningDOT at base size."""

import time

import numpy as np

from benchmarks import flickr_like
from benchmarks.alternation import Case, Turn
from benchmarks.baseline import Call, collate
from benchmarks.trial import Trial
from vlp_jax.regiontext.packs import BOTH, Selection, View
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.pack_runner import PackRunner

_BATCH = 80  # the original's valid_batch_size


class RetrievalEval(Case):
    """Our time includes reading, planning and layout. The baseline's batches are ready in memory."""

    unit, baseline_model = "captions", "Towers"

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        base, rng = (
            trial.model("retrieval", *flickr_like.write(trial.scratch, flickr_like.VAL)),
            np.random.default_rng(0),
        )
        self._evaluate = base.recipe.evaluator("val", selecting=False)
        self._runner, tokenizer = PackRunner(base.mesh).using(base.params), base.recipe.tokenizer
        task = PairTask(Selection(base.recipe.main.pairs("val", tokenizer, 100), tokenizer, 510, True), View(BOTH))
        self._captions, parts = len(task), np.split(np.arange(len(task)), range(_BATCH, len(task), _BATCH))
        self._batches = [collate(task, task.draw(part, rng), rng) for part in parts]

    def prepare(self) -> None:
        self._evaluate(self._runner)

    def our_turn(self, number: int) -> Turn:
        began = time.perf_counter()
        self._evaluate(self._runner)
        return Turn((time.perf_counter() - began) / self._captions)

    def their_turn(self, number: int) -> list[Call]:
        return [Call("retrieve", self._batches, 1 / self._captions)]

    def their_warm_up(self) -> list[Call]:
        return [Call("retrieve", [{name: rows[:10] for name, rows in self._batches[0].items()}])]

    def facts(self) -> dict[str, int]:
        return {"captions": self._captions}
