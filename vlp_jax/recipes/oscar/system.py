"""All that Oscar gives to the catalogue."""

from vlp_jax.recipes.oscar.caption import OscarCaption, OscarScst
from vlp_jax.recipes.oscar.migration import ORIGINAL
from vlp_jax.recipes.oscar.predictor import Captioner, Matcher, OscarAnswerer
from vlp_jax.recipes.oscar.pretrain import OscarPretrain
from vlp_jax.recipes.oscar.report import CAPTION_CARD
from vlp_jax.recipes.oscar.retrieval import OscarRetrieval
from vlp_jax.recipes.oscar.trunk import OscarHeadTrunk
from vlp_jax.recipes.oscar.vqa import OscarVqa
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.report.cards import ANSWERS, IMAGE_RANKING, MASKED_PREDICTION
from vlp_jax.system import System

SYSTEM = System(
    recipes={
        "oscar_pretrain": OscarPretrain,
        "oscar_caption": OscarCaption,
        "oscar_scst": OscarScst,
        "oscar_retrieval": OscarRetrieval,
        "oscar_vqa": OscarVqa,
    },
    families=[OSCAR],
    predictors=[Captioner, Matcher, OscarAnswerer],
    example_cards=[CAPTION_CARD, IMAGE_RANKING, MASKED_PREDICTION, ANSWERS],
    original=ORIGINAL,
    trunks=[OscarHeadTrunk],
)
