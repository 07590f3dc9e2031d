"""All that VLP-MABSA gives to the catalogue."""

from vlp_jax.recipes.mabsa.migration import ORIGINAL
from vlp_jax.recipes.mabsa.predictor import AspectModel
from vlp_jax.recipes.mabsa.recipe import MabsaFinetune, MabsaPretrain
from vlp_jax.recipes.mabsa.report import ASPECT_CARD
from vlp_jax.recipes.mabsa.weights import MABSA
from vlp_jax.report.cards import MASKED_PREDICTION
from vlp_jax.system import System

SYSTEM = System(
    recipes={"mabsa_pretrain": MabsaPretrain, "mabsa_finetune": MabsaFinetune},
    families=[MABSA],
    predictors=[AspectModel],
    example_cards=[ASPECT_CARD, MASKED_PREDICTION],
    original=ORIGINAL,
)
