"""The `oscar_decode` case: beam search with Oscar at base size."""

import functools
import time

import numpy as np

from benchmarks import flickr_like
from benchmarks.alternation import Case, Turn
from benchmarks.baseline import Call
from benchmarks.equal_lengths import never_end, require_decoded
from benchmarks.oscar_batches import for_decoding
from benchmarks.ours import BaseModel
from benchmarks.trial import Trial, accelerated
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.oscar.generation import captions_by_image
from vlp_jax.recipes.oscar.settings import CaptionDecodingSettings
from vlp_jax.recipes.oscar.tasks import ContextView, ImageTask
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import share_shape
from vlp_jax.train.pack_runner import PackRunner

_IMAGES, _CPU_IMAGES, _BEAMS = 8, 2, 5


class OscarDecode(Case):
    """Our time includes reading, packing and turning ids into text. The baseline's batch is ready in memory.

    It pads every image to the same slots, and two images' beams keep a CPU busy, so there it decodes only two.
    """

    unit, baseline_model, content = "images", "Oscar", flickr_like.TAGGED

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        splits = {"val": _IMAGES, "train": _IMAGES}  # A new captioner learns its spacing from training captions.
        base = trial.model("oscar_caption", *flickr_like.write(trial.scratch, splits, flickr_like.TAGGED))
        never_end(base)
        self._recipe, self._runner, self._task = base.recipe, PackRunner(base.mesh).using(base.params), _task(base)
        self._steps, rng = base.recipe.lengths.generated - 1, np.random.default_rng(0)
        drawn = self._task.draw(np.arange(_IMAGES if accelerated() else _CPU_IMAGES), rng)
        self._theirs = self._task.sample(PackPlan(drawn, {}), rng)

    def prepare(self) -> None:
        self._captions()

    def our_turn(self, number: int) -> Turn:
        began = time.perf_counter()
        texts = self._captions()
        seconds = time.perf_counter() - began
        require_decoded(self._steps, 1 + min(len(text.split()) for text in texts))
        return Turn(seconds / _IMAGES)

    def their_turn(self, number: int) -> list[Call]:
        batch = for_decoding(self._recipe, self._theirs, _BEAMS)
        return [Call("beam_search", [batch], 1 / len(self._theirs), decoded=self._steps)]

    def their_warm_up(self) -> list[Call]:
        return [Call("beam_search", [for_decoding(self._recipe, self._theirs[:1], 2)])]

    def facts(self) -> dict[str, int]:
        return {"images": _IMAGES, "baseline_images": len(self._theirs), "beams": _BEAMS}

    def _captions(self) -> list[str]:
        generator = self._recipe.generator
        search = functools.partial(generator.search, CaptionDecodingSettings(num_beams=_BEAMS))
        return [own[0][0] for _, own in captions_by_image(self._runner, "captions", search, self._task, generator)]


def _task(base: BaseModel) -> ImageTask:
    recipe = base.recipe
    pairs = recipe.main.pairs("val", recipe.tokenizer, recipe.model.config.max_regions)
    task = ImageTask(Selection(pairs, recipe.tokenizer, 0, True), ContextView(lengths=recipe.lengths))
    share_shape([task], [1], _IMAGES)
    return task
