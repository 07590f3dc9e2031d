"""All that UNITER gives to the catalogue."""

from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.recipes.uniter.answering import UniterClassify, UniterVqa
from vlp_jax.recipes.uniter.migration import ORIGINAL
from vlp_jax.recipes.uniter.predictor import CrossEncoder, UniterAnswerer
from vlp_jax.recipes.uniter.recipe import UniterPretrain, UniterRetrieval
from vlp_jax.recipes.uniter.trunk import UniterTrunk
from vlp_jax.report.cards import ANSWERS, IMAGE_RANKING, MASKED_PREDICTION
from vlp_jax.system import System

SYSTEM = System(
    recipes={
        "uniter_pretrain": UniterPretrain,
        "uniter_retrieval": UniterRetrieval,
        "uniter_vqa": UniterVqa,
        "uniter_classify": UniterClassify,
    },
    families=[UNITER],
    predictors=[CrossEncoder, UniterAnswerer],
    example_cards=[IMAGE_RANKING, MASKED_PREDICTION, ANSWERS],
    original=ORIGINAL,
    trunks=[UniterTrunk],
)
