"""The `retrieval_eval` case: two-way recall of a split with LightningDOT at base size."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import flickr_like
from benchmarks.baseline import baseline, collate
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from vlp_jax.console import log
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.imagetext.views import BOTH, Selection, View
from vlp_jax.train.evaluation import PackRunner

_BATCH = 80  # the original's valid_batch_size


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Our time includes reading, planning and layout. The baseline's batches are ready in memory."""
    rng, results = np.random.default_rng(0), []
    with baseline(torch_python, "Towers", layers, scratch) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        base = BaseModel("retrieval", *flickr_like.write(scratch, flickr_like.VAL), layers)
        evaluate, runner = base.recipe.evaluator("val", selecting=False), PackRunner(base.mesh).using(base.params)
        tokenizer = base.recipe.tokenizer
        task = PairTask(Selection(base.recipe.main.pairs("val", tokenizer, 100), tokenizer, 510, True), View(BOTH))
        parts = np.split(np.arange(len(task)), range(_BATCH, len(task), _BATCH))
        batches = [collate(task, task.draw(part, rng), rng) for part in parts]
        evaluate(runner)
        theirs.run("retrieve", batches[0])
        for number in range(rounds):
            their_seconds, began = theirs.run("retrieve", *batches), time.perf_counter()
            evaluate(runner)
            seconds = time.perf_counter() - began
            log.info(f"round {number + 1}: {seconds:.1f} s against {their_seconds:.1f}")
            results.append({"ratio": their_seconds / seconds, "seconds": seconds, "baseline_seconds": their_seconds})
    return summarised(results) | {"captions": len(task), "layers": layers, "torch": theirs.version}
