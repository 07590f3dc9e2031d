"""Imports a PyTorch checkpoint: detects its model family, applies the key table, and finds the tokeniser."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

import jax
import numpy as np

from vlp_jax import files, hub
from vlp_jax.console import log
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.tokenizers.from_json import JSON_FILE
from vlp_jax.data.tokenizers.wordpiece import VOCAB_FILE, WordPiece
from vlp_jax.errors import UserError, some
from vlp_jax.nn import parameters
from vlp_jax.nn.answering import AnswerConfig, numbered_answers
from vlp_jax.outputs import require_vacant
from vlp_jax.weights.family import ImportPlan, ModelFamily, family_named
from vlp_jax.weights.folder import (
    COMPANION,
    Model,
    ModelCard,
    Tokenizer,
    has_card,
    read_companion,
    read_tokenizer,
    save_model,
    tokenizer_type_of,
)
from vlp_jax.weights.origin import Origin
from vlp_jax.weights.sizes import require_known_heads, warn_of_assumed_heads
from vlp_jax.weights.sources import TorchCheckpoint, file_finder, open_checkpoint
from vlp_jax.weights.tables import Imported, import_tensors

_IN_A_LAYER = re.compile(r"(.*(?:layers?|blocks)\.\d+\.).*(?:weight|bias)")
_TokenizerT = TypeVar("_TokenizerT", bound=Tokenizer)


@dataclasses.dataclass(frozen=True)
class Hints:
    """What a user tells the converter that the checkpoint may not: the options of `vlp-jax convert`."""

    kind: str | None = None
    model_config: Path | None = None
    heads: tuple[int, ...] = ()
    tokenizer: str | None = None
    answers: Path | None = None


def convert(name: str, families: Sequence[ModelFamily], hints: Hints, *, lazy: bool = False) -> Model:
    """Return the model in a PyTorch file, a folder or a hub model, and log what was loaded.

    With `lazy`, the weights stay in their file until they are used, and are neither logged nor searched for NaN.
    """
    source = open_checkpoint(name)
    if hints.model_config:
        source = dataclasses.replace(source, config=files.read_options(hints.model_config))
    family = family_named(hints.kind, families) if hints.kind else _detect_family(source, families)
    plan = family.plan_import(source, hints.heads)
    overridden = bool(hints.model_config or hints.heads)
    exported_card = read_companion(source, family.name, plain=family.is_named_in(source.config), overridden=overridden)
    # A card that lacks the file's answer head is of a conversion that only carried those tensors along.
    if exported_card and (exported_card.config.get("answering") or not _answering(plan)):
        plan = _as_exported(plan, family, exported_card, source.shards[0].with_name(COMPANION))
    if hints.answers:
        plan = _with_answers(plan, hints.answers, source.origin)
    elif not exported_card:
        _warn_of_unnamed_answers(plan, source.origin)

    shapes = family.expected_shapes(plan.config, cached=lazy)
    imported = import_tensors(source.tensors, plan.table, shapes, source.origin, plan.optional, lazy=lazy)
    _require_plain_layers(source, imported.ignored)
    if not lazy:
        log.info(f"{source.origin}: a model of the kind {family.name}")
        _log_tensors(imported, plan)

    tokenizer = _find_tokenizer(source, family, plan, hints.tokenizer)
    card = ModelCard(family.name, dataclasses.asdict(plan.config), tokenizer, plan.features, plan.heads_assumed)
    return Model(card, imported.weights, origin=Origin.of(source, plan.table))


def convert_to_folder(
    name: str, out: Path, families: Sequence[ModelFamily], hints: Hints, check: Callable[[Model], None] | None = None
) -> None:
    """Convert a checkpoint, and write it as a model folder if a forward pass and `check` find no fault."""
    require_vacant(out)
    if has_card(Path(name)):
        raise UserError(f"{name} is already a vlp_jax model. Use it as it is, with --config.init={name}.")
    model = convert(name, families, hints)
    family = family_named(model.card.kind, families)
    require_known_heads(name, model.card)
    warn_of_assumed_heads(name, model.card)
    if family.tokenizer_type and model.card.tokenizer is None:
        log.warning(f"No tokeniser was found for {name}. Give one with --tokenizer, or to train, --config.tokenizer.")
    _require_finite_outputs(name, model, family)
    if check:
        check(model)
    save_model(model, out)
    log.info(f"Wrote {out}. Start from it with --config.init={out}")


@overload
def load_tokenizer(name: str) -> TextTokenizer: ...
@overload
def load_tokenizer(name: str, tokenizer_type: type[_TokenizerT]) -> _TokenizerT: ...
def load_tokenizer(name: str, tokenizer_type: Any = TextTokenizer) -> Any:
    """Load a tokeniser from a folder, a file in it, or a hub name. A text encoder's file may have any name."""
    path = Path(name).expanduser()
    find_beside = file_finder(name)

    def find(filename: str) -> Path | None:
        if filename in (VOCAB_FILE, JSON_FILE) and (own_name := _text_file_name(path, tokenizer_type)):
            return path if filename == own_name else None
        return find_beside(filename)

    tokenizer = read_tokenizer(find, tokenizer_type)
    if tokenizer is None:
        raise UserError(f"{name} has no {tokenizer_type.FILES}. Give {tokenizer_type.SOURCES}.")
    return tokenizer


def _text_file_name(path: Path, tokenizer_type: type) -> str | None:
    """Return which of a text encoder's two tokeniser files `path` is, or None if it only shows where they are."""
    if not (issubclass(tokenizer_type, TextTokenizer) and path.is_file()):
        return None
    if path.suffix != ".json":
        return VOCAB_FILE
    return JSON_FILE if "model" in files.read_json_object(path) else None


def _detect_family(source: TorchCheckpoint, families: Sequence[ModelFamily]) -> ModelFamily:
    for family in families:
        if family.recognises(source):
            return family
    raise UserError(
        f"{source.origin} is not a model of a known kind ({', '.join(family.name for family in families)}): its "
        f"tensors are {some(sorted(source.tensors), 3)}. If it should be one, converting with --kind lists what it "
        "lacks."
    )


def _as_exported(plan: ImportPlan, family: ModelFamily, card: ModelCard, file: Path) -> ImportPlan:
    """Return the plan with the settings that our own export recorded in `file`.

    Tensors that only the original needs, and that export therefore made up, drop out of the table.
    """
    config = family.config_of(card, file)
    paths = family.shapes(config)
    table = [entry for entry in plan.table if entry.ours in paths]
    if len(table) != len(paths):
        raise UserError(f"{file} describes a larger model than the weights beside it. Restore it, or move it away.")
    return dataclasses.replace(
        plan, config=config, table=table, features=card.features, heads_assumed=card.heads_assumed
    )


def _answering(plan: ImportPlan) -> AnswerConfig | None:
    """Return the answers of a model that picks one. Every family keeps them in its config's field `answering`."""
    return getattr(plan.config, "answering", None)


def _with_answers(plan: ImportPlan, file: Path, origin: str) -> ImportPlan:
    """Return the plan with the answers in `file` as the names of the model's logits."""
    answering = _answering(plan)
    if answering is None:
        raise UserError(f"{origin} has no head that picks answers. Omit --answers, or give a fine-tuned checkpoint.")
    answers = plan.read_answers(file)
    if len(answers) != len(answering.answers):
        raise UserError(
            f"{file} has {len(answers):,} answers, but {origin} picks from {len(answering.answers):,}. "
            "Give the list that the model was trained with."
        )
    answering = dataclasses.replace(answering, answers=answers)
    return dataclasses.replace(plan, config=dataclasses.replace(plan.config, answering=answering))


def _warn_of_unnamed_answers(plan: ImportPlan, origin: str) -> None:
    answering = _answering(plan)
    if answering and answering.answers == numbered_answers(len(answering.answers)):
        log.warning(
            f"{origin} comes without the names of its {len(answering.answers):,} answers, so they are numbered. "
            "To name them, run `vlp-jax convert` with --answers and the run's ans2label file."
        )


def _require_plain_layers(source: TorchCheckpoint, ignored: Sequence[str]) -> None:
    """Refuse further parameters inside a layer that we read, since it would compute something else without them."""
    layer_of = {match[0]: match[1] for match in map(_IN_A_LAYER.fullmatch, source.tensors) if match}
    loaded_layers = {layer_of[name] for name in layer_of.keys() - set(ignored)}
    extra = [name for name in ignored if layer_of.get(name) in loaded_layers]
    if extra:
        raise UserError(
            f"The layers of {source.origin} also hold {some(extra, 3)}, which ours lack, so they would compute "
            "something else here. Merge any adapters into the weights, or choose a plain model."
        )


def _log_tensors(imported: Imported, plan: ImportPlan) -> None:
    def listing(names: Sequence[str]) -> str:
        return f" ({some(names, 12)})" if names else ""

    values = sum(weight.size for weight in imported.weights.values())
    ignored = [name for name in imported.ignored if name not in plan.in_config]
    log.info(f"  loaded: {len(imported.weights)} tensors, {values:,} values")
    log.info(f"  newly initialised: {len(imported.absent)} tensors{listing(parameters.parts_of(imported.absent))}")
    log.info(f"  ignored: {len(ignored)} tensors{listing(ignored)}")
    log.debug(f"  all ignored: {', '.join(ignored)}")


def _find_tokenizer(
    source: TorchCheckpoint, family: ModelFamily, plan: ImportPlan, name: str | None
) -> Tokenizer | None:
    """Return the tokeniser that the user names, or else the checkpoint's own, or else the usual one for the model."""
    tokenizer_type = family.tokenizer_type or tokenizer_type_of(file_finder(name) if name else source.find)
    tokenizer = load_tokenizer(name, tokenizer_type) if name else read_tokenizer(source.find, tokenizer_type)
    if tokenizer is None:
        of_its_size = [usual for size, usual in family.usual_tokenizers.items() if size == plan.vocab_size]
        tokenizer = _first_tokenizer([*plan.tokenizers, *of_its_size], tokenizer_type)
    if tokenizer and plan.vocab_size and len(tokenizer) > plan.vocab_size:
        raise UserError(
            f"The tokeniser of {name or source.origin} has {len(tokenizer):,} pieces, but the model has only "
            f"{plan.vocab_size:,}. Give the model's own tokeniser with --tokenizer."
        )
    if isinstance(tokenizer, WordPiece) and plan.lowercase is not None:
        return dataclasses.replace(tokenizer, lowercase=plan.lowercase)
    return tokenizer


def _first_tokenizer(names: Iterable[str], tokenizer_type: type[Tokenizer]) -> Tokenizer | None:
    """Return the first of these tokenisers that loads, and warn of each that does not."""
    for name in names:
        try:
            tokenizer = load_tokenizer(name, tokenizer_type)
        except hub.UnreachableError as error:  # The next one is not a stand-in for a tokeniser that may exist.
            log.warning(error)
            break
        except UserError as error:
            log.warning(error)
        else:
            log.info(f"  tokeniser: {name}, going by the run's options or the size of the vocabulary")
            return tokenizer
    return None


def _require_finite_outputs(name: str, model: Model, family: ModelFamily) -> None:
    if unfit := [path for path, weight in model.weights.items() if not np.isfinite(weight).all()]:
        raise UserError(f"{name} holds NaN or infinity in {some(unfit)}. Use an earlier checkpoint of that run.")
    network = family.build(family.config_of(model.card))
    params = parameters.complete(network, model.weights, seed=0)
    outputs = jax.jit(lambda params: network.apply(parameters.variables(params), method="probe"))(params)
    if not all(np.isfinite(output).all() for output in jax.tree.leaves(outputs)):
        raise UserError(f"{name} gives NaN or infinity in a forward pass. Use an earlier checkpoint of that run.")
    log.info(f"  forward pass on {jax.devices()[0].platform}: finite")
