"""LightningDOT fine-tuning for retrieval, as a recipe for the engine."""

from pathlib import Path
from typing import cast

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.mixing import Source
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.imagetext.views import BOTH, Selection, View
from vlp_jax.recipes.lightningdot.evaluation import SplitVectors
from vlp_jax.recipes.lightningdot.generated import read_generated
from vlp_jax.recipes.lightningdot.matching import Matching
from vlp_jax.recipes.lightningdot.mining import mine_negatives
from vlp_jax.recipes.lightningdot.recipe import TwoTowerRecipe
from vlp_jax.recipes.lightningdot.settings import RetrievalSettings
from vlp_jax.recipes.lightningdot.tasks import FineTuningTask, HardNegativeTask
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.folder import ModelCard


class Retrieval(TwoTowerRecipe):
    settings_type = RetrievalSettings
    unused = (*TwoTowerRecipe.unused, "mlm_head/", "mrfr_head/", "mrc_head/")
    settings: RetrievalSettings

    def __init__(self, settings: RetrievalSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if self.distiller:
            self.check_teacher(self.distiller.teacher, [self.distiller.teacher.score_head])
        if settings.data.generated.path and not settings.data.generated.weight:
            log.warning("config.data.generated.path has no effect while config.data.generated.weight is 0.")
        matching = Matching(
            self.model,
            settings.same_image_negatives,
            1 + settings.hard_negatives,
            settings.data.generated.weight,
            self.distiller,
            settings.teacher.images,
        )
        self.objectives = {"itm": matching.objective(settings.negatives == "step")}

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        wanted, generated = self.settings.data.generated, None
        if wanted.weight:
            path = Path(wanted.path).expanduser()
            generated = read_generated(path, data.pairs.image_names(), self.tokenizer, self.intake.positions)
        view = View((*BOTH, "generated") if generated else BOTH, padded=self.distiller is not None)
        if self.settings.hard_negatives:
            return HardNegativeTask(data, view, generated, self.settings.hard_negatives)
        return FineTuningTask(data, view, generated)

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        task = cast(HardNegativeTask, source.task)
        text_NP, image_MP = SplitVectors(self.model, task.data, self.settings.examples_per_pack)(runner)
        return mine_negatives(text_NP, image_MP, task.items, task.relevance, task.negatives, rng, runner.mesh)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, search with it. In place of the data set, `index` also takes a folder of photos:\n"
            f"  vlp-jax index {model} {data} --out my-index\n"
            '  vlp-jax search my-index "a dog in the snow" --html results.html'
        )
