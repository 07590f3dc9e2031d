"""All that the toy gives to the catalogue."""

from tests.toy_system.predictor import ColourReader
from tests.toy_system.recipe import FirstColourRecipe
from tests.toy_system.weights import FIRST_COLOUR
from vlp_jax.system import System

SYSTEM = System(recipes={"first_colour": FirstColourRecipe}, families=[FIRST_COLOUR], predictors=[ColourReader])
