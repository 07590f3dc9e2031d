"""Every recipe, and every kind of model that the converter knows."""

from vlp_jax.recipes.lightningdot.pretrain import Pretrain
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.train.recipe import Recipe
from vlp_jax.weights.bert import BERT
from vlp_jax.weights.uniter import UNITER

RECIPES: dict[str, type[Recipe]] = {"pretrain": Pretrain}
KINDS = (LIGHTNINGDOT, UNITER, BERT)  # The first that matches a file is its kind, and BERT matches UNITER too.
