"""Exports a model as the original's PyTorch files, by the key table that import uses.

`pytorch_model.bin` has the format from before PyTorch 1.6, which later releases read too, also with
`weights_only=True`. `model.safetensors` repeats tied tensors. Importing applies `vlp_jax.json` only if the names
and shapes still match. A family's `write` hook folds into the weights what its original lacks.
"""

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from vlp_jax import files, outputs
from vlp_jax.console import log
from vlp_jax.data.regions import ORIGINAL_DETECTOR
from vlp_jax.data.tokenizers.from_json import JsonTokenizer
from vlp_jax.errors import UserError, closest, some
from vlp_jax.nn.parameters import parts_of
from vlp_jax.weights.family import Backbone, ConfigFiles, ExportPlan, ModelFamily, UnfitError, family_named
from vlp_jax.weights.folder import COMPANION, Model, ModelCard, write_companion
from vlp_jax.weights.sizes import warn_of_assumed_heads
from vlp_jax.weights.sources import CONFIG, SAFETENSORS, TORCH_FILE, modern_name
from vlp_jax.weights.tables import Tensors, Weights, export_tensors
from vlp_jax.weights.torch_files import write_safetensors, write_torch_file

TRANSFORMERS = "transformers"  # The layout that every family with a backbone has.


@dataclasses.dataclass(frozen=True)
class _Export:
    """The contents of an exported folder."""

    family: ModelFamily
    card: ModelCard
    tensors: Tensors
    wrapper: str | None
    config_files: ConfigFiles


def export_to_folder(
    name: str,
    model: Model,
    out: Path,
    families: Sequence[ModelFamily],
    layout: str | None,
    *,
    partial: bool = False,
    add_files: Callable[[Path], None] = lambda folder: None,
) -> None:
    """Write a model as PyTorch files. Only a `partial` export may give other vectors than the model does.

    Without a `layout`, a model that was converted and not trained since gives its source's tensors back.
    `add_files` may write further ones into the folder before it appears.
    """
    outputs.require_vacant(out)
    family = family_named(model.card.kind, families)
    config = family.config_of(model.card)
    as_source = model.origin is not None and not layout
    if layout:
        _require_layout(name, family, config, layout)
    if as_source:
        export = _as_source(model, family, config)
    elif layout == TRANSFORMERS:
        export = _backbone_alone(name, model, family.backbones(config)[0], partial=partial)
    else:
        export = _by_key_table(name, model, family, config, layout)
    _warn_of_gaps(name, export)
    with outputs.staged(out) as draft:
        _write_folder(draft, export)
        add_files(draft)
    manner = ", as its source had them" if as_source else ""
    log.info(f"{name}: {len(export.tensors)} tensors of the kind {export.card.kind}{manner}")
    log.info(f"Wrote {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")


def _require_layout(name: str, family: ModelFamily, config: Any, layout: str) -> None:
    offered = [TRANSFORMERS, *family.layouts] if family.backbones(config) else family.layouts
    if layout in offered:
        return
    if layout == TRANSFORMERS:
        remedy = f"It has no backbone that {TRANSFORMERS} could load. Omit --layout for the whole model."
    elif offered:
        remedy = closest(layout, offered)
    else:
        remedy = "It has only one layout. Omit --layout."
    raise UserError(f"--layout {layout} does not fit {name}, of the kind {family.name}. {remedy}")


def _as_source(model: Model, family: ModelFamily, config: Any) -> _Export:
    """Export a converted model with the names, order and number types of its source."""
    assert model.origin
    export = _described(family, config, model.card, model.origin.tensors(model.weights), model.origin.record.wrapper)
    if CONFIG in export.config_files:  # The source's config also has what we do not read, such as its dropout.
        export.config_files[CONFIG] = model.origin.config | export.config_files[CONFIG]
    return export


def _backbone_alone(name: str, model: Model, backbone: Backbone, *, partial: bool) -> _Export:
    """Export a model's backbone as a model of the backbone's own family."""
    if backbone.lacks:
        fault = f"{name} has {' and '.join(backbone.lacks)}, which {TRANSFORMERS} lacks"
        if not partial:
            raise UserError(
                f"{fault}, so the export would not give the model's vectors. Omit --layout for the whole model. "
                "To write its backbone alone, as a start for further training, add --partial."
            )
        log.warning(f"{fault}, so this partial export does not give the model's vectors.")
    if backbone.caveat:
        log.warning(backbone.caveat)
    weights = backbone.weights(model.weights)
    if left_out := parts_of(model.weights.keys() - {backbone.prefix + path for path in weights}):
        log.info(f"Left out, since transformers has no place for them: {some(left_out, 12)}")
    card = dataclasses.replace(model.card, kind=backbone.family.name, features=None)
    export = _by_key_table(name, Model(card, weights), backbone.family, backbone.config, layout=None)
    return dataclasses.replace(export, config_files=export.config_files | backbone.config_files)


def _by_key_table(name: str, model: Model, family: ModelFamily, config: Any, layout: str | None) -> _Export:
    """Export a model as its family plans it."""
    try:
        plan = family.plan_export(config, model.weights, layout)
    except UnfitError as error:
        remedy = "Train it without that"
        if family.backbones(config):
            remedy += f", or export its trunk alone with --layout {TRANSFORMERS} --partial"
        raise UserError(f"The original cannot run {name}: {error}. {remedy}.") from error
    return _described(family, plan.config, model.card, _planned_tensors(name, plan), plan.wrapper)


def _planned_tensors(name: str, plan: ExportPlan) -> Weights:
    paths = {entry.ours for entry in plan.table}
    if unnamed := sorted(plan.weights.keys() - paths):
        raise UserError(f"The original has no place for {some(unnamed)} of {name}. Use the model with vlp_jax.")
    not_finite = [path for path, weight in plan.weights.items() if not np.isfinite(weight).all()]
    if not_finite:
        raise UserError(
            f"{name} holds NaN or infinity in {some(not_finite)}. Export an earlier checkpoint of that run."
        )
    if absent := parts_of(paths - plan.weights.keys()):
        log.warning(f"{name} has no {some(absent, 12)}, so neither have the files.")
    table = [entry for entry in plan.table if entry.ours in plan.weights]
    return export_tensors(plan.weights, table) | dict(plan.buffers)


def _described(family: ModelFamily, config: Any, card: ModelCard, tensors: Tensors, wrapper: str | None) -> _Export:
    """Return the export of these tensors, with the card and the config files for `config`."""
    card = dataclasses.replace(card, config=dataclasses.asdict(config))
    return _Export(family, card, tensors, wrapper, family.describe(config, card, set(map(modern_name, tensors))))


def _warn_of_gaps(name: str, export: _Export) -> None:
    """Warn of what the exported files do not give their user."""
    card = export.card
    warn_of_assumed_heads(name, card)
    if export.family.tokenizer_type and card.tokenizer is None:
        log.warning(f"{name} has no tokeniser, so none is written.")
    if isinstance(card.tokenizer, JsonTokenizer) and export.family.tokenizer_type and not export.family.counterpart:
        log.warning(
            f"{name} has a tokenizer.json, and the original reads only BERT's vocab.txt. "
            "Tokenise its texts there with `transformers.AutoTokenizer`."
        )
    if card.features and card.features.kind != ORIGINAL_DETECTOR:
        log.warning(
            f"{name} reads features from {card.features}, {card.features.width} wide, and not the original's "
            f"{ORIGINAL_DETECTOR}. Give it the same there. {COMPANION} says how they were made."
        )


def _write_folder(folder: Path, export: _Export) -> None:
    folder.mkdir()
    write_safetensors(folder / SAFETENSORS, export.tensors, {"format": "pt"})
    write_torch_file(folder / TORCH_FILE, {export.wrapper: export.tensors} if export.wrapper else export.tensors)
    for filename, content in export.config_files.items():
        if filename.endswith(".json"):
            files.write_json(folder / filename, content)
        elif filename.endswith(".yaml"):
            files.write_text(folder / filename, yaml.safe_dump(content, sort_keys=False))
        elif filename.endswith(".pkl"):
            (folder / filename).write_bytes(pickle.dumps(content, protocol=2))
        else:
            write_torch_file(folder / filename, content)
    if export.card.tokenizer:
        export.card.tokenizer.save(folder)
    write_companion(folder, export.card, export.tensors)
