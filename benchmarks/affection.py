"""The `affection` case: CALO's `max-pooling-masked` without context at base size, on one published batch a step."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.baseline import Batch, baseline, padded_rows
from benchmarks.flickr_like import Content, write_vocabulary
from benchmarks.flops import affection_flops, matmul_flops
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from benchmarks.training import Trainer
from vlp_jax.console import log
from vlp_jax.data.idioms.idiom import Context, Idiom
from vlp_jax.data.idioms.labels import CLASSES
from vlp_jax.data.idioms.prepared import Used, write_idioms
from vlp_jax.recipes.affection.examples import Example
from vlp_jax.recipes.affection.model import MASKED
from vlp_jax.train.precision import activation_dtype

_CONTENT = Content(21128, 0, tags=False)
_IDIOMS, _PASSAGES_EACH, _STEPS = 1024, 8, 3  # One of the original's buckets.
# Of 2,004 ChID passages, at even quantiles: the pieces around the idiom, and the share of them that come before it.
_PIECES, _BEFORE = (26, 90, 100, 105, 107, 108, 109, 110, 110, 111, 117), (0, 0.07, 0.15, 0.28, 0.6, 1)


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    rng, results = np.random.default_rng(0), []
    with baseline(torch_python, "Affection", layers, scratch, _CONTENT) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        words = np.array(write_vocabulary(scratch / "vocab", _CONTENT.vocab_size))
        write_idioms("calo", {"train": [_idiom(number, words, rng) for number in range(_IDIOMS)]}, scratch / "data")
        base = BaseModel(case, scratch / "data", scratch / "vocab", layers, **{"encoders.english": ""})
        ours = Trainer(base, (case,))
        # A step costs the same whatever its pack holds, so it counts as the mean of an epoch, last packs included.
        held, task = statistics.fmean(plan.examples for plan in ours.epoch(case)), ours.tasks[case]
        bucket = np.argsort(-task.examples.lengths(task.items)[MASKED]).reshape(-1, base.settings.examples_per_pack)

        def batch_at(place: float) -> Batch:
            return collate([task.examples.example(number) for number in bucket[int(place * len(bucket))]])

        ours.step(case)
        theirs.run(case, batch_at(0))
        for number in range(rounds):
            # The original's batches run from long to short, so a round takes evenly spaced ones.
            batches = [batch_at(place) for place in (np.arange(_STEPS) + (number + 0.5) / rounds) / _STEPS]
            their_speed = _STEPS * bucket.shape[1] / sum(theirs.run(case, batch) for batch in batches)
            times, plans = zip(*(ours.step(case) for _ in range(_STEPS)), strict=True)
            speed, ceiling = _STEPS * held / sum(times), matmul_flops(activation_dtype(base.settings.precision))
            flops = sum(affection_flops(base.recipe.model.config, plan) for plan in plans)
            log.info(f"round {number + 1}: {speed:.2f} examples/s against {their_speed:.2f}")
            results.append(
                {
                    "ratio": speed / their_speed,
                    "examples_per_second": speed,
                    "baseline_examples_per_second": their_speed,
                    "baseline_fill": float(np.concatenate([batch["mask"].ravel() for batch in batches]).mean()),
                    "ceiling_share": flops / sum(times) / ceiling,
                    "ceiling_gflops": ceiling / 1e9,
                }
            )
    return summarised(results) | {"fill": round(ours.fill(), 4), "layers": layers, "torch": theirs.version}


def collate(examples: list[Example]) -> Batch:
    """As the original does it: both views are padded to one length. Its spans must be of one width."""
    views = list(examples[0].ids)
    ids = [one.ids[view] for view in views for one in examples]
    spans = [one.starts[view] + np.arange(one.width) for view in views for one in examples]
    batch = {"ids": padded_rows(ids, np.int64), "mask": padded_rows([np.ones(len(own)) for own in ids], np.int64)}
    labels = {head: np.array([one.targets[head] for one in examples]) for head in CLASSES["calo"]}
    return batch | {"spans": np.array(spans)} | labels


def _idiom(number: int, words: np.ndarray, rng: np.random.Generator) -> Used:
    def drawn(quantiles: tuple[float, ...]) -> float:
        return float(np.interp(rng.random(), np.linspace(0, 1, len(quantiles)), quantiles))

    text, contexts = " ".join(rng.choice(words, 4)), []
    for passage in range(_PASSAGES_EACH):
        around = rng.choice(words, round(drawn(_PIECES)))
        left, right = np.split(around, [round(drawn(_BEFORE) * len(around))])
        contexts.append(Context(f"{number}.{passage}", " ".join(left), text, " ".join(right)))
    return Idiom(text, number, {head: int(rng.integers(len(own))) for head, own in CLASSES["calo"].items()}), contexts
