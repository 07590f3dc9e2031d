"""Pre-training, as a recipe for the engine: five objectives take turns, with an optimiser step each."""

from collections.abc import Callable, Sequence

from vlp_jax.console import log
from vlp_jax.data.mixing import Source
from vlp_jax.errors import UserError
from vlp_jax.recipes.mabsa.guesses import guesses_of
from vlp_jax.recipes.mabsa.objectives import objective
from vlp_jax.recipes.mabsa.recipe import MabsaRecipe
from vlp_jax.recipes.mabsa.settings import PretrainSettings
from vlp_jax.recipes.mabsa.starting import starting_model
from vlp_jax.recipes.mabsa.tasks import NEEDS, TrainingTask, usable
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.folder import Model, ModelCard


class MabsaPretrain(MabsaRecipe):
    settings_type, score = PretrainSettings, "loss"
    settings: PretrainSettings

    @classmethod
    def starting_model(cls, settings: PretrainSettings) -> Model:
        return starting_model(settings, "pretraining")

    def __init__(self, settings: PretrainSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if self.model.config.task != "pretraining":
            raise UserError(f"{settings.init} is a fine-tuned model. Score it with --config=mabsa_finetune.")
        inputs = self.inputs("train" if "train" in self.splits() else settings.eval_split)
        self.objectives = {n: objective(self.model, n) for n in settings.tasks.on if len(usable(inputs, n))}
        for name in settings.tasks.on:
            if name not in self.objectives:
                log.warning(f"{name} is not trained: this run has no post with {NEEDS[name]}.")
        if not self.objectives:
            raise UserError(f"{self.data.root} serves none of config.tasks. Set --config.tasks.mlm=True.")
        found = self.data.features.classes if "mrm" in self.objectives and self.data.features else None
        if found not in (None, self.model.config.classes):
            raise UserError(
                f"{self.data.root} has probabilities of {found} classes, and the model predicts "
                f"{self.model.config.classes}. Set --config.tasks.mrm=False."
            )

    def sources(self) -> Sequence[Source]:
        return [Source(name, "main", task, 1.0, in_turn=True) for name, task in self._tasks("train").items()]

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        if not (tasks := self._tasks(split)):
            raise UserError(f"No post in {split} of {self.data.root} serves config.tasks. Set another eval_split.")

        def validate(runner: Runner) -> dict[str, float]:
            each = {
                name: runner.outcome(name, self.objectives[name].loss, task, guesses_of(self.model, task))
                for name, task in tasks.items()
            }
            figures = {f"{name}/{key}": value for name, own in each.items() for key, value in own.items()}
            return figures | {"loss": sum(own["loss"] for own in each.values())}

        return validate

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, fine-tune it on posts with aspects:\n  python -m vlp_jax.main --config=mabsa_finetune:small "
            f"--config.init={model} --config.data.path=POSTS"
        )

    def _tasks(self, split: str) -> dict[str, TrainingTask]:
        rates = {"mlm": self.settings.mlm_probability, "mrm": self.settings.mrm_probability}
        return {name: task for name in self.objectives if len(task := self.task(name, split, rates.get(name, 0)))}
