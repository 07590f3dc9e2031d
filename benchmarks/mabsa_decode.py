"""The `mabsa_decode` case: beam search for aspects and their polarities with VLP-MABSA at base size."""

import time

import numpy as np

from benchmarks import tweet_like
from benchmarks.alternation import Case, Turn
from benchmarks.baseline import Batch, Call
from benchmarks.equal_lengths import never_close, require_decoded
from benchmarks.mabsa_batches import for_decoding
from benchmarks.ours import BaseModel
from benchmarks.trial import Trial
from vlp_jax.recipes.mabsa.evaluation import DecodingTask, decode
from vlp_jax.recipes.mabsa.settings import AspectDecodingSettings
from vlp_jax.recipes.mabsa.tokens import PREFIX
from vlp_jax.train.pack_runner import PackRunner

_POSTS, _THEIR_POSTS, _BATCH, _BEAMS = 160, 32, 16, 4

# Classes before the end. A batch runs until its longest answer is written, and of 16 posts of Twitter-2015 the longest
# has 3.3 aspects on average, of 3 classes each. That is the least that the original can do with a model that is right:
# its stop rule then waits for four finished sequences for every post, and its steps cost more the longer it goes on.
_CLASSES = 10
_SETTINGS = AspectDecodingSettings(num_beams=_BEAMS, max_len=len(PREFIX) + _CLASSES + 1, max_len_a=0, constrained=False)


class MabsaDecode(Case):
    """Our time includes reading, tokenising and packing. The baseline's batches are ready in memory.

    Times are per post: the baseline is so slow that it decodes only the first of the posts that we do.
    """

    unit, baseline_model, content, most_layers = "posts", "Mabsa", tweet_like.CONTENT, tweet_like.LAYERS

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self._base = base = trial.model("mabsa_finetune", *tweet_like.write(trial.scratch, "val", _POSTS))
        never_close(base)
        self._runner, self._task = PackRunner(base.mesh).using(base.params), _task(base, _POSTS)

    def prepare(self) -> None:
        decode(self._runner, self._base.recipe.model, _task(self._base, 1))

    def our_turn(self, number: int) -> Turn:
        began = time.perf_counter()
        bodies = decode(self._runner, self._base.recipe.model, self._task)
        seconds = time.perf_counter() - began
        for body in bodies:
            require_decoded(_CLASSES, len(body))
        return Turn(seconds / _POSTS)

    def their_turn(self, number: int) -> list[Call]:
        return [self._call(posts) for posts in self._task.items[:_THEIR_POSTS].reshape(-1, _BATCH)]

    def their_warm_up(self) -> list[Call]:
        return [self._call(self._task.items[:3])]

    def facts(self) -> dict[str, int]:
        return {"posts": _POSTS, "baseline_posts": _THEIR_POSTS, "beams": _BEAMS, "classes": _CLASSES}

    def _call(self, posts: np.ndarray) -> Call:
        return Call("pointer_search", [_batch(self._task, posts)], 1 / _THEIR_POSTS, decoded=_CLASSES)


def _task(base: BaseModel, posts: int) -> DecodingTask:
    """Its packs are those of the whole split under the preset's limit: our own limit would give us a smaller cache."""
    inputs = base.recipe.inputs("val")
    task = DecodingTask(inputs, np.arange(posts), _BATCH, _SETTINGS, given=False)
    task.shape = DecodingTask(inputs, np.arange(_POSTS), _BATCH, base.recipe.settings.decoding, given=False).shape
    return task


def _batch(task: DecodingTask, posts: np.ndarray) -> Batch:
    return for_decoding(task.inputs, posts) | {"search": np.array([_BEAMS, _SETTINGS.max_len])}
