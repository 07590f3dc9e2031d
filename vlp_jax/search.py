"""The public names of trained models and indexes in use. `vlp_jax.load` opens one."""

from vlp_jax.heads.predictor import HeadModel
from vlp_jax.inference.answering import Answer, Answerer
from vlp_jax.inference.index import Hit, Index
from vlp_jax.inference.reward import Reward
from vlp_jax.inference.timeline import Timeline
from vlp_jax.inference.video import VideoModel
from vlp_jax.recipes.affection.predictor import Feeling, IdiomModel
from vlp_jax.recipes.clip.predictor import ClipModel
from vlp_jax.recipes.lightningdot.predictor import Retriever
from vlp_jax.recipes.mabsa.predictor import Aspect, AspectModel
from vlp_jax.recipes.oscar.predictor import Caption, Captioner, Matcher
from vlp_jax.recipes.uniter.predictor import CrossEncoder

__all__ = [
    "Answer",
    "Answerer",
    "Aspect",
    "AspectModel",
    "Caption",
    "Captioner",
    "ClipModel",
    "CrossEncoder",
    "Feeling",
    "HeadModel",
    "Hit",
    "IdiomModel",
    "Index",
    "Matcher",
    "Retriever",
    "Reward",
    "Timeline",
    "VideoModel",
]
