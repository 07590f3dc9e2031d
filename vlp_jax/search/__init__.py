"""Trained models in use: embedding, scoring, indexing and searching. docs/search.md is the manual."""

from pathlib import Path

from vlp_jax.catalogue import KINDS
from vlp_jax.errors import UserError
from vlp_jax.search import storage
from vlp_jax.search.index import Hit, Index
from vlp_jax.search.models import CrossEncoder
from vlp_jax.search.retriever import Retriever
from vlp_jax.train.loading import load_model

__all__ = ["CrossEncoder", "Hit", "Index", "Retriever"]


def load(name: str) -> Retriever | CrossEncoder | Index:
    if (Path(name).expanduser() / storage.MANIFEST).is_file():
        return Index(name)
    model = load_model(name, KINDS)
    for user in (Retriever, CrossEncoder):
        if model.card.kind == user.kind.name:
            return user(name, model)
    raise UserError(f"{name} is a {model.card.kind} model, which training can only start from. Train with it first.")
