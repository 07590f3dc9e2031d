"""All that CLIP and SigLIP give to the catalogue. Their model families are backbones, which it lists itself."""

from vlp_jax.recipes.clip.predictor import ClipModel
from vlp_jax.recipes.clip.recipe import ClipRecipe
from vlp_jax.recipes.clip.trunk import ClipTrunk
from vlp_jax.report.cards import IMAGE_RANKING
from vlp_jax.system import System

SYSTEM = System(
    recipes={"clip": ClipRecipe},
    families=[],
    predictors=[ClipModel],
    example_cards=[IMAGE_RANKING],
    trunks=[ClipTrunk],
)
