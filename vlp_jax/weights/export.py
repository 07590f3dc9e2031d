"""From one of our models to the original's files, by the key tables that import uses."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.regions import ORIGINAL_DETECTOR
from vlp_jax.errors import UserError, closest, some
from vlp_jax.nn.parameters import parts_of
from vlp_jax.weights.convert import warn_of_assumed_heads
from vlp_jax.weights.family import (
    CONFIG,
    SAFETENSORS,
    SAVED,
    Documents,
    ExportPlan,
    ModelFamily,
    UnfitError,
    family_named,
)
from vlp_jax.weights.folder import COMPANION, Model, ModelCard, write_companion
from vlp_jax.weights.origin import with_floats
from vlp_jax.weights.sources import modern_name
from vlp_jax.weights.tables import Weights, export_tensors
from vlp_jax.weights.torch_files import write_safetensors, write_saved

TRANSFORMERS = "transformers"  # the layout that every kind has


def export_to_folder(
    name: str, model: Model, out: Path, families: Sequence[ModelFamily], layout: str | None, *, partial: bool = False
) -> None:
    """Writes a model as PyTorch files. Only a `partial` export may give other vectors than the model does."""
    files.require_vacant(out)
    family, card = family_named(model.card.kind, families), model.card
    extra: Documents = {}
    config, origin = family.config_of(card), None if layout else model.origin
    if layout and layout not in (offered := (TRANSFORMERS, *family.layouts)):
        raise UserError(f"--layout {layout} does not fit {name}, of the kind {card.kind}. {closest(layout, offered)}")
    if layout == TRANSFORMERS:
        trunk = family.backbones(config)[0]
        _require_own_vectors(name, trunk.lacks, partial=partial)
        if trunk.caveat:
            log.warning(trunk.caveat)
        weights = trunk.weights(model.weights)
        kept = {trunk.within + path for path in weights}
        if left_out := parts_of(model.weights.keys() - kept):
            log.info(f"Left out, since transformers has no place for them: {some(left_out, 12)}")
        card = dataclasses.replace(card, kind=trunk.family.name, features=None)
        model, extra = Model(card, weights), trunk.documents
        family, config, layout = trunk.family, trunk.config, None

    if origin:
        tensors, wrapper = origin.tensors(model.weights), origin.record.wrapper
    else:
        writing = _writing(name, family, config, model.weights, layout)
        tensors, wrapper, config = _tensors(name, writing), writing.wrapper, writing.config
    card = dataclasses.replace(card, config=dataclasses.asdict(config))
    documents = family.describe(config, card, set(map(modern_name, tensors))) | extra
    if origin and CONFIG in documents:  # The source's config also has what we do not read, such as its dropout.
        documents[CONFIG] = with_floats(origin.record.config) | documents[CONFIG]
    _warn(name, card)

    with files.staged(out) as draft:
        draft.mkdir()
        write_safetensors(draft / SAFETENSORS, tensors, {"format": "pt"})
        write_saved(draft / SAVED, {wrapper: tensors} if wrapper else tensors)
        for file, content in documents.items():
            _write_document(draft / file, content)
        if card.tokenizer:
            card.tokenizer.save(draft)
        write_companion(draft, card, tensors)
    log.info(f"{name}: {len(tensors)} tensors of the kind {card.kind}" + (", as its source had them" if origin else ""))
    log.info(f"Wrote {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")


def _require_own_vectors(name: str, lacks: Sequence[str], *, partial: bool) -> None:
    if not lacks:
        return
    fault = f"{name} has {' and '.join(lacks)}, which {TRANSFORMERS} lacks"
    if not partial:
        raise UserError(
            f"{fault}, so the export would not give the model's vectors. Omit --layout for the whole model. "
            "To write its backbone alone, as a start for further training, add --partial."
        )
    log.warning(f"{fault}, so this partial export does not give the model's vectors.")


def _writing(name: str, family: ModelFamily, config: Any, weights: Weights, layout: str | None) -> ExportPlan:
    try:
        return family.write(config, weights, layout)
    except UnfitError as error:
        raise UserError(
            f"The original cannot run {name}: {error}. Train it without that, or export its trunk alone with "
            f"--layout {TRANSFORMERS} --partial."
        ) from error


def _tensors(name: str, writing: ExportPlan) -> dict[str, np.ndarray]:
    weights, paths = writing.weights, {entry.ours for entry in writing.table}
    if unnamed := sorted(weights.keys() - paths):
        raise UserError(f"The original has no place for {some(unnamed)} of {name}. Use the model with vlp_jax.")
    if spoilt := [path for path, weight in weights.items() if not np.isfinite(weight).all()]:
        raise UserError(f"{name} holds NaN or infinity in {some(spoilt)}. Export an earlier checkpoint of that run.")
    if absent := parts_of(paths - weights.keys()):
        log.warning(f"{name} has no {some(absent, 12)}, so neither have the files.")
    return export_tensors(weights, [entry for entry in writing.table if entry.ours in weights]) | dict(writing.buffers)


def _warn(name: str, card: ModelCard) -> None:
    warn_of_assumed_heads(name, card)
    if card.tokenizer is None:
        log.warning(f"{name} has no tokeniser, so none is written.")
    if card.features and card.features.kind != ORIGINAL_DETECTOR:
        log.warning(
            f"{name} reads features from {card.features}, {card.features.width} wide, and not the original's "
            f"{ORIGINAL_DETECTOR}. Give it the same there. {COMPANION} says how they were made."
        )


def _write_document(path: Path, content: Any) -> None:
    if path.suffix == ".json":
        files.write_json(path, content)
    elif path.suffix == ".yaml":
        files.write_text(path, yaml.safe_dump(content, sort_keys=False))
    else:
        write_saved(path, content)
