"""Fine-tuning, as a recipe for the engine."""

from collections.abc import Callable, Sequence

from vlp_jax.data.mixing import Source
from vlp_jax.errors import UserError
from vlp_jax.recipes.mabsa.extraction import DecodingTask, scored
from vlp_jax.recipes.mabsa.objectives import objective
from vlp_jax.recipes.mabsa.recipe import MabsaRecipe
from vlp_jax.recipes.mabsa.settings import FinetuneSettings
from vlp_jax.recipes.mabsa.starting import starting_model
from vlp_jax.recipes.mabsa.tasks import NEEDS
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.folder import Model, ModelCard

_SCORES = {"jmasa": "aesc_f", "mate": "oe_f", "masc": "sc_acc"}


class MabsaFinetune(MabsaRecipe):
    settings_type = FinetuneSettings
    settings: FinetuneSettings

    @classmethod
    def starting_model(cls, settings: FinetuneSettings) -> Model:
        return starting_model(settings, settings.task)

    def __init__(self, settings: FinetuneSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if (trained := self.model.config.task) != settings.task:
            remedy = f"Set --config.task={trained}" if trained in _SCORES else "Fine-tune it first"
            raise UserError(f"{settings.init or 'The model'} was trained for {trained}, not {settings.task}. {remedy}.")
        self.score, self.objectives = _SCORES[settings.task], {settings.task: objective(self.model, settings.task)}

    def sources(self) -> Sequence[Source]:
        if not len(task := self.task(self.settings.task, "train")):
            raise self._unlabelled("train", "Add them, or use mabsa_pretrain")
        return [Source(self.settings.task, "main", task, 1.0)]

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        name, decoding = self.settings.task, self.settings.decoding
        if not len(items := self.usable(name, split)):
            raise self._unlabelled(split, "Name other splits in config.eval_split and config.final_splits")
        task = DecodingTask(self.inputs(split), items, decoding.posts_per_pack, decoding, given=name == "masc")
        return lambda runner: scored(runner, self.model, task, split)

    def advice(self, model: str, data: str) -> str:
        aspect = " --aspect soup" * (self.settings.task == "masc")
        return f'Next, try it:\n  vlp-jax predict {model} --text "The soup was great"{aspect}'

    def _unlabelled(self, split: str, remedy: str) -> UserError:
        return UserError(f"No post in {split} of {self.data.root} has {NEEDS[self.settings.task]}. {remedy}.")
