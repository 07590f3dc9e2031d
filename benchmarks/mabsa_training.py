"""The `mabsa_pretrain` case: base size, and a step on one published batch for each of the five tasks in turn."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import tweet_like
from benchmarks.baseline import Batch, baseline
from benchmarks.flops import mabsa_flops, matmul_flops
from benchmarks.mabsa_batches import for_training
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from benchmarks.training import Trainer
from vlp_jax.console import log
from vlp_jax.data.byte_pairs import PAD
from vlp_jax.train.precision import activation_dtype

_POSTS, _WARM_UP_POSTS = 4096, 2


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """A time per post is that of all five tasks."""
    rng, layers, results = np.random.default_rng(0), min(layers, tweet_like.LAYERS), []
    with baseline(torch_python, "Mabsa", layers, scratch, tweet_like.CONTENT) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        base = BaseModel(case, *tweet_like.write(scratch, "train", _POSTS), layers)
        ours, size = Trainer(base, tuple(base.recipe.objectives)), base.settings.examples_per_pack
        # A step costs the same whatever its pack holds, so it counts as the mean of an epoch, last packs included.
        held = {name: statistics.fmean(plan.examples for plan in ours.epoch(name)) for name in ours.cycle}

        def batch_of(name: str, posts: int) -> Batch:
            return for_training(ours.tasks[name], rng.choice(len(ours.tasks[name]), posts, replace=False), rng)

        for name in ours.cycle:
            ours.step(name)
            theirs.run(name, batch_of(name, size if name == "mlm" else _WARM_UP_POSTS))  # One claims the memory.
        for number in range(rounds):
            batches = {name: batch_of(name, size) for name in ours.cycle}
            their_seconds = sum(theirs.run(name, batch) for name, batch in batches.items()) / size
            steps = {name: ours.step(name) for name in ours.cycle}
            ceiling = matmul_flops(activation_dtype(base.settings.precision))
            seconds = sum(taken / held[name] for name, (taken, _) in steps.items())
            flops = sum(mabsa_flops(base.recipe.model.config, name, plan) for name, (_, plan) in steps.items())
            real = np.concatenate([batch[ids].ravel() != PAD for batch in batches.values() for ids in ("ids", "fed")])
            log.info(f"round {number + 1}: {seconds:.3f} s a post against {their_seconds:.3f}")
            results.append(
                {
                    "ratio": their_seconds / seconds,
                    "seconds_per_post": seconds,
                    "baseline_seconds_per_post": their_seconds,
                    "baseline_fill": float(real.mean()),
                    "ceiling_share": flops / sum(taken for taken, _ in steps.values()) / ceiling,
                    "ceiling_gflops": ceiling / 1e9,
                }
            )
    packs = {"fill": round(ours.fill(), 4), "posts_per_pack": round(statistics.fmean(held.values()), 1)}
    return summarised(results) | packs | {"layers": layers, "torch": theirs.version}
