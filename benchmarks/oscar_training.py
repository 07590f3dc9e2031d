"""The `oscar_caption` and `oscar_scst` cases: a step on one of our packs, and the baseline's on the same examples."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import flickr_like
from benchmarks.baseline import Baseline, baseline
from benchmarks.equal_lengths import never_end, require_whole
from benchmarks.flops import caption_flops, matmul_flops, scst_flops
from benchmarks.memory import release_memory
from benchmarks.oscar_batches import for_decoding, padded
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from benchmarks.training import Trainer
from vlp_jax.console import log
from vlp_jax.data.streams import PackPlan
from vlp_jax.train.precision import activation_dtype


class _Caption:
    objective, warm_up_examples = "caption", None

    def __init__(self, base: BaseModel) -> None:
        self.ours, self._config = Trainer(base, (self.objective,)), base.recipe.model.config

    def their_step(self, theirs: Baseline, examples: list[Any], rng: np.random.Generator) -> float:
        return theirs.run(self.objective, padded(examples, self._config.lengths, self._config.max_regions))

    def flops(self, plan: PackPlan) -> float:
        return caption_flops(self._config, plan)

    def fills(self) -> dict[str, float]:
        plans, slots = self.ours.epoch(self.objective), self._config.lengths.text + self._config.max_regions
        tokens = sum(plan.tokens for plan in plans) / sum(plan.examples for plan in plans)
        return {"fill": self.ours.fill(), "baseline_fill": tokens / slots}


class _Scst:
    objective, warm_up_examples = "scst", 1  # A whole step takes the baseline minutes.

    def __init__(self, base: BaseModel) -> None:
        never_end(base)
        self.ours, self._config = Trainer(base, (self.objective,)), base.recipe.model.config
        self._samples: int = base.recipe.critic.samples

    def their_step(self, theirs: Baseline, examples: list[Any], rng: np.random.Generator) -> float:
        """Its rewards are made up, so only our side pays for CIDEr-D."""
        batch = for_decoding(self.ours.base.recipe, examples, self._samples)
        advantage = rng.standard_normal((len(examples), self._samples), np.float32)
        release_memory()  # At base size, each side needs over 10 GB for its step.
        answer = theirs.answer(self.objective, batch | {"advantage": advantage})
        theirs.run("release")
        our_mean = float(self.ours.report.outcome.metrics["length"].compute())
        require_whole(self.ours.base, our_mean, answer["fewest_tokens"])
        return answer["seconds"]

    def flops(self, plan: PackPlan) -> float:
        return scst_flops(self._config, plan, self._samples)

    def fills(self) -> dict[str, float]:
        """Of the pass with gradients: the tags and regions, and a word and a [MASK] for each step of each sample."""
        plans, shape = self.ours.epoch(self.objective), self.ours.tasks[self.objective].shape
        images = statistics.fmean(plan.examples for plan in plans)
        context = statistics.fmean(plan.tokens for plan in plans) - images  # Nothing sees an image's [CLS].
        lengths, sample = self._config.lengths, 2 * (self._config.lengths.generated - 1)
        written = self._samples * sample
        return {
            "fill": (context + images * written) / (shape.slots + shape.examples * written),
            "context_fill": context / shape.slots,
            "baseline_fill": (context / images + sample) / (lengths.tag_slots + self._config.max_regions + sample),
        }


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    rng, results = np.random.default_rng(0), []
    with baseline(torch_python, "Oscar", layers, scratch, flickr_like.TAGGED) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        base = BaseModel(case, *flickr_like.write(scratch, flickr_like.TRAIN, flickr_like.TAGGED), layers)
        sides = _Scst(base) if case == "oscar_scst" else _Caption(base)
        ours, task = sides.ours, sides.ours.tasks[sides.objective]
        _, plan = ours.step(sides.objective)
        sides.their_step(theirs, task.sample(plan, rng)[: sides.warm_up_examples], rng)
        for number in range(rounds):
            seconds, plan = ours.step(sides.objective)
            ceiling = matmul_flops(activation_dtype(base.settings.precision))
            their_seconds = sides.their_step(theirs, task.sample(plan, rng), rng)
            log.info(f"round {number + 1}: {plan.examples} examples in {seconds:.1f} s against {their_seconds:.1f}")
            results.append(
                {
                    "ratio": their_seconds / seconds,
                    "examples": plan.examples,
                    "seconds": seconds,
                    "baseline_seconds": their_seconds,
                    "examples_per_second": plan.examples / seconds,
                    "baseline_examples_per_second": plan.examples / their_seconds,
                    "ceiling_share": sides.flops(plan) / seconds / ceiling,
                    "ceiling_gflops": ceiling / 1e9,
                }
            )
    fills = {name: round(fill, 4) for name, fill in sides.fills().items()}
    return summarised(results) | fills | {"layers": layers, "torch": theirs.version}
