"""The `mabsa_decode` case: beam search for aspects and their polarities with VLP-MABSA at base size."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import tweet_like
from benchmarks.baseline import Batch, baseline
from benchmarks.equal_lengths import never_close
from benchmarks.mabsa_batches import for_decoding
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from vlp_jax.console import log
from vlp_jax.recipes.mabsa.extraction import DecodingTask, decode
from vlp_jax.recipes.mabsa.settings import DecodingSettings
from vlp_jax.recipes.mabsa.tokens import PREFIX
from vlp_jax.train.evaluation import PackRunner

_POSTS, _THEIR_POSTS, _BATCH, _BEAMS = 160, 32, 16, 4

# Classes before the end. A batch runs until its longest answer is written, and of 16 posts of Twitter-2015 the longest
# has 3.3 aspects on average, of 3 classes each. That is the least that the original can do with a model that is right:
# its stop rule then waits for four finished sequences for every post, and its steps cost more the longer it goes on.
_CLASSES = 10
_SETTINGS = DecodingSettings(num_beams=_BEAMS, max_len=len(PREFIX) + _CLASSES + 1, max_len_a=0)


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Our time includes reading, tokenising and packing. The baseline's batches are ready in memory.

    Times are per post: the baseline is so slow that it decodes only the first of the posts that we do.
    """
    layers, results = min(layers, tweet_like.LAYERS), []
    with baseline(torch_python, "Mabsa", layers, scratch, tweet_like.CONTENT) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        base = BaseModel("mabsa_finetune", *tweet_like.write(scratch, "val", _POSTS), layers)
        never_close(base)
        runner, task = PackRunner(base.mesh).using(base.params), _task(base, _POSTS)
        batches = [_batch(task, posts) for posts in task.items[:_THEIR_POSTS].reshape(-1, _BATCH)]
        decode(runner, base.recipe.model, _task(base, 1))
        theirs.run("pointer_search", _batch(task, task.items[:1]))
        for number in range(rounds):
            answers, began = [theirs.answer("pointer_search", batch) for batch in batches], time.perf_counter()
            bodies = decode(runner, base.recipe.model, task)
            seconds, their_seconds = time.perf_counter() - began, sum(answer["seconds"] for answer in answers)
            if (lengths := {*map(len, bodies), *(answer["fewest_tokens"] for answer in answers)}) != {_CLASSES}:
                raise RuntimeError(f"Both sides must decode {_CLASSES} classes, but they decoded {sorted(lengths)}.")
            ours, baseline_seconds = seconds / _POSTS, their_seconds / _THEIR_POSTS
            log.info(f"round {number + 1}: {ours:.2f} s a post against {baseline_seconds:.2f}")
            times = {"seconds_per_post": ours, "baseline_seconds_per_post": baseline_seconds}
            results.append({"ratio": baseline_seconds / ours} | times)
    sizes = {"posts": _POSTS, "baseline_posts": _THEIR_POSTS, "beams": _BEAMS, "classes": _CLASSES}
    return summarised(results) | sizes | {"layers": layers, "torch": theirs.version}


def _task(base: BaseModel, posts: int) -> DecodingTask:
    """Its packs are those of the whole split under the preset's limit: our own limit would give us a smaller cache."""
    inputs = base.recipe.inputs("val")
    task = DecodingTask(inputs, np.arange(posts), _BATCH, _SETTINGS, given=False)
    task.shape = DecodingTask(inputs, np.arange(_POSTS), _BATCH, base.recipe.settings.decoding, given=False).shape
    return task


def _batch(task: DecodingTask, posts: np.ndarray) -> Batch:
    return for_decoding(task.inputs, posts) | {"search": np.array([_BEAMS, _SETTINGS.max_len])}
