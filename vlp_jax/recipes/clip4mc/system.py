"""All that CLIP4MC gives to the catalogue."""

from vlp_jax.recipes.clip4mc.migration import ORIGINAL
from vlp_jax.recipes.clip4mc.predictor import Clip4mcModel
from vlp_jax.recipes.clip4mc.recipe import Clip4mcRecipe
from vlp_jax.recipes.clip4mc.trunk import Clip4mcTrunk
from vlp_jax.recipes.clip4mc.weights import CLIP4MC
from vlp_jax.report.cards import VIDEO_RANKING
from vlp_jax.system import System

SYSTEM = System(
    recipes={"clip4mc": Clip4mcRecipe},
    families=[CLIP4MC],
    predictors=[Clip4mcModel],
    example_cards=[VIDEO_RANKING],
    original=ORIGINAL,
    trunks=[Clip4mcTrunk],
)
