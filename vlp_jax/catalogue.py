"""Every recipe, and every kind of model that can be converted and exported."""

from vlp_jax.recipes.affection.export import AFFECTION_EXPORTER
from vlp_jax.recipes.affection.recipe import AffectionRecipe
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.recipes.clip4mc.export import CLIP4MC_EXPORTER
from vlp_jax.recipes.clip4mc.recipe import Clip4mcRecipe
from vlp_jax.recipes.clip4mc.weights import CLIP4MC
from vlp_jax.recipes.lightningdot.export import LIGHTNINGDOT_EXPORTER
from vlp_jax.recipes.lightningdot.pretrain import Pretrain
from vlp_jax.recipes.lightningdot.retrieval import Retrieval
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.recipes.mabsa.export import MABSA_EXPORTER
from vlp_jax.recipes.mabsa.finetune import MabsaFinetune
from vlp_jax.recipes.mabsa.pretrain import MabsaPretrain
from vlp_jax.recipes.mabsa.weights import MABSA
from vlp_jax.recipes.oscar.caption import OscarCaption, OscarScst
from vlp_jax.recipes.oscar.export import OSCAR_EXPORTER
from vlp_jax.recipes.oscar.retrieval import OscarRetrieval
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.recipes.uniter.export import UNITER_EXPORTER
from vlp_jax.recipes.uniter.pretrain import UniterPretrain
from vlp_jax.recipes.uniter.retrieval import UniterRetrieval
from vlp_jax.train.recipe import Recipe
from vlp_jax.weights.bart import BART
from vlp_jax.weights.bert import BERT
from vlp_jax.weights.clip import CLIP
from vlp_jax.weights.trunks import BART_EXPORTER, BERT_EXPORTER, CLIP_EXPORTER
from vlp_jax.weights.uniter import UNITER

RECIPES: dict[str, type[Recipe]] = {
    "pretrain": Pretrain,
    "retrieval": Retrieval,
    "uniter_pretrain": UniterPretrain,
    "uniter_retrieval": UniterRetrieval,
    "oscar_caption": OscarCaption,
    "oscar_scst": OscarScst,
    "oscar_retrieval": OscarRetrieval,
    "mabsa_pretrain": MabsaPretrain,
    "mabsa_finetune": MabsaFinetune,
    "clip4mc": Clip4mcRecipe,
    "affection": AffectionRecipe,
}
# The first that matches a file is its kind, and BERT matches most.
KINDS = (LIGHTNINGDOT, UNITER, OSCAR, MABSA, CLIP4MC, AFFECTION, CLIP, BART, BERT)
EXPORTERS = (
    *(LIGHTNINGDOT_EXPORTER, UNITER_EXPORTER, OSCAR_EXPORTER, MABSA_EXPORTER, CLIP4MC_EXPORTER, AFFECTION_EXPORTER),
    *(CLIP_EXPORTER, BART_EXPORTER, BERT_EXPORTER),
)
