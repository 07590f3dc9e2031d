"""The `oscar_decode` case: beam search with Oscar at base size."""

import functools
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import flickr_like
from benchmarks.baseline import baseline
from benchmarks.equal_lengths import never_end, require_whole
from benchmarks.oscar_batches import for_decoding
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from vlp_jax.console import log
from vlp_jax.data.streams import PackPlan
from vlp_jax.imagetext.tasks import share_shape
from vlp_jax.imagetext.views import Selection
from vlp_jax.recipes.oscar.evaluation import captions_by_image
from vlp_jax.recipes.oscar.settings import DecodingSettings
from vlp_jax.recipes.oscar.tasks import ImageTask
from vlp_jax.recipes.oscar.views import ContextView
from vlp_jax.train.evaluation import PackRunner

_IMAGES, _BEAMS = 8, 5


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Our time includes reading, packing and turning ids into text. The baseline's batch is ready in memory."""
    rng, results = np.random.default_rng(0), []
    with baseline(torch_python, "Oscar", layers, scratch, flickr_like.TAGGED) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        base = BaseModel("oscar_caption", *flickr_like.write(scratch, {"val": _IMAGES}, flickr_like.TAGGED), layers)
        never_end(base)
        recipe, runner, task = base.recipe, PackRunner(base.mesh).using(base.params), _task(base)
        search = functools.partial(recipe.generator.search, DecodingSettings(num_beams=_BEAMS))
        examples = task.sample(PackPlan(task.draw(np.arange(_IMAGES), rng), {}), rng)

        def captions() -> list[str]:
            return [own[0][0] for _, own in captions_by_image(runner, "captions", search, task, recipe.generator)]

        captions()
        theirs.run("beam_search", for_decoding(recipe, examples[:1], _BEAMS))
        for number in range(rounds):
            answer, began = theirs.answer("beam_search", for_decoding(recipe, examples, _BEAMS)), time.perf_counter()
            texts = captions()
            seconds, their_seconds = time.perf_counter() - began, answer["seconds"]
            require_whole(base, 1 + min(len(text.split()) for text in texts), answer["fewest_tokens"])
            log.info(f"round {number + 1}: {seconds:.1f} s against {their_seconds:.1f}")
            times = {"seconds_per_image": seconds / _IMAGES, "baseline_seconds_per_image": their_seconds / _IMAGES}
            results.append({"ratio": their_seconds / seconds} | times)
    return summarised(results) | {"images": _IMAGES, "beams": _BEAMS, "layers": layers, "torch": theirs.version}


def _task(base: BaseModel) -> ImageTask:
    recipe = base.recipe
    pairs = recipe.main.pairs("val", recipe.tokenizer, recipe.model.config.max_regions)
    task = ImageTask(Selection(pairs, recipe.tokenizer, 0, True), ContextView(lengths=recipe.lengths))
    share_shape([task], [1], _IMAGES)
    return task
