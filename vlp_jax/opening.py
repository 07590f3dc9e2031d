"""Opens a trained model as the predictor that suits it, whichever system it is of."""

import contextlib
from pathlib import Path
from typing import Any

from vlp_jax import catalogue, hub
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.gpus import require_given_gpus
from vlp_jax.heads.head import Head
from vlp_jax.heads.predictor import HeadModel
from vlp_jax.inference import storage
from vlp_jax.inference.index import Index
from vlp_jax.inference.indexing import DualEncoder
from vlp_jax.inference.predictor import Predictor
from vlp_jax.inference.regions import Reranker
from vlp_jax.train.checkpoint.loading import load_model, split_checkpoint
from vlp_jax.weights.family import family_named


def load(name: str) -> Predictor | Index:
    """Open an index, or a model as the first predictor in the catalogue that suits it."""
    if (Path(name).expanduser() / storage.MANIFEST).is_file():
        return Index(name)
    return _load_predictor(name, Predictor)


def load_with_head(name: str, head: type[Head]) -> HeadModel:
    """Open a run that trained a user's own head, whose class the caller supplies."""
    require_given_gpus()
    return HeadModel(name, head, catalogue.trunks())


def load_dual_encoder(name: str, *, lazy: bool = False, kind: str = "") -> DualEncoder:
    """Open a model that can make and search an index, and refuse any other. `load_model` explains `lazy`.

    `kind` is a hint at the model's family. If it is right, the catalogue's later systems are not imported.
    """
    if kind:
        with contextlib.suppress(UserError):
            return _load_predictor(name, DualEncoder, lazy=lazy, kind=kind)
    return _load_predictor(name, DualEncoder, lazy=lazy)


def load_reranker(name: str, tokenizer: TextTokenizer) -> Reranker:
    """Open a model that can re-rank, and refuse any other. `tokenizer` serves if it comes without one."""
    return _load_predictor(name, Reranker, tokenizer)


def _load_predictor(name: str, base: type, *arguments: Any, lazy: bool = False, kind: str = "") -> Any:
    """Open a model as a subclass of `base`, whose constructor also gets `arguments`."""
    require_given_gpus()
    known = catalogue.predictors_of(kind) if kind else []
    families = [family_named(kind, known[0].families)] if known else catalogue.families()
    model = load_model(name, families, lazy=lazy)
    candidates: list[type[Predictor]] = [cls for cls in known or catalogue.predictors() if issubclass(cls, base)]
    for candidate in candidates:
        if candidate.suits(model.card):
            predictor = candidate(name, model, *arguments)
            if isinstance(predictor, DualEncoder):
                predictor.hub_model = _hub_model(name)
            return predictor
    if base is Predictor:
        raise UserError(
            f"{name} is a pre-trained {model.card.kind} model, which training can only start from. Train with it first."
        )
    if any(family.name == model.card.kind for candidate in candidates for family in candidate.families):
        raise UserError(f"{name} was not trained for retrieval, and a model that was is needed here. Name one.")
    needed = " or ".join(family.name for candidate in candidates for family in candidate.families)
    raise UserError(f"{name} is of the kind {model.card.kind}, and a {needed} model is needed here. Name one.")


def _hub_model(name: str) -> str | None:
    """Return a model that has just been loaded as NAME@COMMIT, or None if it is not from the hub."""
    path, _ = split_checkpoint(name)
    return None if path.exists() else hub.Repository(name).pinned_name()
