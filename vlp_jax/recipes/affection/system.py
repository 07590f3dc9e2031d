"""All that idiom affection gives to the catalogue."""

from vlp_jax.recipes.affection.migration import ORIGINAL
from vlp_jax.recipes.affection.predictor import IdiomModel
from vlp_jax.recipes.affection.recipe import AffectionRecipe
from vlp_jax.recipes.affection.report import IDIOM_CARD
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.system import System

SYSTEM = System(
    recipes={"affection": AffectionRecipe},
    families=[AFFECTION],
    predictors=[IdiomModel],
    example_cards=[IDIOM_CARD],
    original=ORIGINAL,
)
