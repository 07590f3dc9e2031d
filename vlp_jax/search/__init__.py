"""Trained models in use: embedding, scoring, captioning, aspects, idioms, rewards, indexing and searching."""

from pathlib import Path

from vlp_jax import catalogue
from vlp_jax.errors import UserError
from vlp_jax.gpus import require_given_gpus
from vlp_jax.inference import storage
from vlp_jax.inference.index import Hit, Index
from vlp_jax.recipes.affection.predictor import Feeling, IdiomModel
from vlp_jax.recipes.clip4mc.plot import Timeline
from vlp_jax.recipes.clip4mc.predictor import VideoModel
from vlp_jax.recipes.clip4mc.reward import Reward
from vlp_jax.recipes.lightningdot.predictor import Retriever
from vlp_jax.recipes.mabsa.predictor import Aspect, AspectModel
from vlp_jax.recipes.oscar.predictor import Caption, Captioner, Matcher
from vlp_jax.recipes.uniter.predictor import CrossEncoder
from vlp_jax.train.checkpoint.loading import load_model

__all__ = [
    "Aspect",
    "AspectModel",
    "Caption",
    "Captioner",
    "CrossEncoder",
    "Feeling",
    "Hit",
    "IdiomModel",
    "Index",
    "Matcher",
    "Retriever",
    "Reward",
    "Timeline",
    "VideoModel",
]


def load(name: str) -> Retriever | CrossEncoder | Captioner | Matcher | AspectModel | IdiomModel | VideoModel | Index:
    require_given_gpus()
    if (Path(name).expanduser() / storage.MANIFEST).is_file():
        return Index(name)
    model = load_model(name, catalogue.families())
    for user in (Retriever, CrossEncoder, Captioner, Matcher, AspectModel, IdiomModel, VideoModel):
        if user.suits(model.card):
            return user(name, model)
    raise UserError(
        f"{name} is a pre-trained {model.card.kind} model, which training can only start from. Train with it first."
    )
