"""What pre-training and fine-tuning of the cross-encoder have in common."""

from typing import ClassVar

from vlp_jax.data.corpus import open_corpus
from vlp_jax.imagetext.recipe import Intake, PairRecipe, role_in_stack
from vlp_jax.models.uniter import UniterWithHeads
from vlp_jax.recipes.uniter.settings import UniterSettings
from vlp_jax.recipes.uniter.starting import KINDS, starting_model
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import Role
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.uniter import UNITER


class UniterRecipe(PairRecipe):
    kinds = KINDS
    ranks: ClassVar[bool]
    unused: ClassVar[tuple[str, ...]]
    model: UniterWithHeads

    @classmethod
    def starting_model(cls, settings: UniterSettings) -> Model:
        return starting_model(settings, open_corpus(settings.data.path, settings.data.held_out), cls.ranks, cls.unused)

    def __init__(self, settings: UniterSettings, card: ModelCard) -> None:
        config = UNITER.config_of(card)
        intake = Intake(config.trunk.positions, config.feature_width, config.classes, config.max_regions)
        super().__init__(settings, card, intake)
        self.model = UniterWithHeads(config, settings.model.dropout, activation_dtype(settings.precision))

    def role(self, path: str) -> Role:
        zero_shot = path.startswith("itm_head/") and not self.model.config.ranks
        return role_in_stack(path, self.model.config.trunk.layers, zero_shot or not path.startswith(self.unused))
