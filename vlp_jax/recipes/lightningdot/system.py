"""All that LightningDOT gives to the catalogue."""

from vlp_jax.recipes.lightningdot.migration import ORIGINAL
from vlp_jax.recipes.lightningdot.predictor import Retriever
from vlp_jax.recipes.lightningdot.recipe import Pretrain, Retrieval
from vlp_jax.recipes.lightningdot.trunk import TwoTowerTrunk
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.report.cards import IMAGE_RANKING, MASKED_PREDICTION
from vlp_jax.system import System

SYSTEM = System(
    recipes={"pretrain": Pretrain, "retrieval": Retrieval},
    families=[LIGHTNINGDOT],
    predictors=[Retriever],
    example_cards=[IMAGE_RANKING, MASKED_PREDICTION],
    original=ORIGINAL,
    trunks=[TwoTowerTrunk],
)
