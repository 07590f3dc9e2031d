"""From a PyTorch source to one of our models: detects the kind, applies its key table, and reports."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vlp_jax import files, hub
from vlp_jax.console import log
from vlp_jax.data.tokenizers.byte_pairs import BytePairs, read_byte_pairs
from vlp_jax.data.tokenizers.clip_pairs import CLIP_PIECES, OPENAI_MERGES, ClipPairs, read_clip_pairs
from vlp_jax.data.tokenizers.wordpiece import WordPiece, read_tokenizer
from vlp_jax.errors import UserError, some
from vlp_jax.nn import parameters
from vlp_jax.weights.family import ImportPlan, ModelFamily, family_named
from vlp_jax.weights.folder import COMPANION, Model, ModelCard, Tokenizer, has_card, read_companion, save_model
from vlp_jax.weights.origin import Origin
from vlp_jax.weights.sources import TorchCheckpoint, file_finder, open_source
from vlp_jax.weights.tables import import_tensors

BART_PIECES = 50265
# Bare checkpoints do not carry their tokeniser; the originals used these.
_TOKENIZER_BY_VOCAB_SIZE = {
    28996: "google-bert/bert-base-cased",
    BART_PIECES: "facebook/bart-base",
    CLIP_PIECES: "openai/clip-vit-base-patch16",
}
_IN_A_LAYER = re.compile(r"(.*(?:layers?|blocks)\.\d+\.).*(?:weight|bias)")
# Most published models have heads 64 wide. Those of these widths often do not: TinyBERT, MiniLM, and ViT-H, g and G.
_AMBIGUOUS_WIDTHS = (312, 384, 1280, 1408, 1664)


@dataclasses.dataclass(frozen=True)
class Hints:
    """What a user may tell the converter."""

    kind: str | None = None
    model_config: Path | None = None
    heads: tuple[int, ...] = ()
    tokenizer: str | None = None


def convert(name: str, families: Sequence[ModelFamily], hints: Hints) -> Model:
    source = open_source(name)
    if hints.model_config:
        source = dataclasses.replace(source, config=files.read_options(hints.model_config))
    kind = family_named(hints.kind, families) if hints.kind else _detect(source, families)
    reading = kind.read(source, hints.heads)
    if exported := read_companion(source, kind.name, outranked=bool(hints.model_config or hints.heads)):
        reading = _as_exported(reading, kind, exported, source.shards[0].with_name(COMPANION))
    shapes = {path: leaf.shape for path, leaf in parameters.shapes_of(kind.build(reading.config)).items()}
    imported = import_tensors(source.tensors, reading.table, shapes, source.origin, reading.optional)
    _require_plain_layers(source, imported.ignored)

    log.info(f"{source.origin}: a model of the kind {kind.name}")
    log.info(f"  loaded: {len(imported.weights)} tensors, {sum(w.size for w in imported.weights.values()):,} values")
    log.info(f"  newly initialised: {_counted(imported.absent, parameters.parts_of(imported.absent))}")
    ignored = [name for name in imported.ignored if name not in reading.in_config]
    log.info(f"  ignored: {_counted(ignored, ignored)}")
    log.debug(f"  all ignored: {', '.join(ignored)}")
    tokenizer = _find_tokenizer(source, kind, reading, hints.tokenizer)
    if isinstance(tokenizer, WordPiece) and reading.lowercase is not None:
        tokenizer = dataclasses.replace(tokenizer, lowercase=reading.lowercase)
    card = ModelCard(kind.name, dataclasses.asdict(reading.config), tokenizer, reading.features, reading.heads_assumed)
    return Model(card, imported.weights, origin=Origin.of(source, reading.table))


def convert_to_folder(
    name: str, out: Path, families: Sequence[ModelFamily], hints: Hints, check: Callable[[Model], None] | None = None
) -> None:
    files.require_vacant(out)
    if has_card(Path(name)):
        raise UserError(f"{name} is already a vlp_jax model. Use it as it is, with --config.init={name}.")
    model = convert(name, families, hints)
    _require_known_heads(name, model.card)
    warn_of_assumed_heads(name, model.card)
    if model.card.tokenizer is None:
        log.warning(f"No tokeniser was found for {name}. Give one with --tokenizer, or to train, --config.tokenizer.")

    kind = family_named(model.card.kind, families)
    module = kind.build(kind.config_of(model.card))
    params = parameters.complete(module, model.weights, seed=0)
    outputs = jax.jit(lambda params: module.apply(parameters.variables(params), method="probe"))(params)
    if not all(np.isfinite(output).all() for output in jax.tree.leaves(outputs)):
        raise UserError(f"{name} gives NaN or infinity in a forward pass. Use an earlier checkpoint of that run.")
    log.info(f"  forward pass on {jax.devices()[0].platform}: finite")
    if check:
        check(model)
    save_model(model, out)
    log.info(f"Wrote {out}. Start from it with --config.init={out}")


def warn_of_assumed_heads(name: str, card: ModelCard) -> None:
    """Says so if the attention heads are a guess. A doubtful guess about a PyTorch file is refused."""
    if Path(name).expanduser().is_file():
        _require_known_heads(name, card)
    if card.heads_assumed:
        log.warning(
            f"{name} has no config, so attention heads are taken to be 64 wide, as in every released model, or to be "
            "one if 64 does not divide its width. If that is wrong, convert it with --heads or --model-config."
        )


def load_tokenizer(name: str) -> WordPiece:
    """From a vocabulary file, a folder or a hub name."""
    path = Path(name).expanduser()
    tokenizer = read_tokenizer(file_finder(name), path if path.is_file() and path.suffix != ".json" else None)
    if tokenizer is None:
        raise UserError(f"{name} has no vocab.txt or tokenizer.json. Give a BERT tokeniser's file, folder or hub name.")
    return tokenizer


def load_byte_pairs(name: str) -> BytePairs:
    """From a folder, a file in it, or a hub name."""
    tokenizer = read_byte_pairs(file_finder(name))
    if tokenizer is None:
        raise UserError(f"{name} has no vocab.json with merges.txt. Give a BART tokeniser's folder or hub name.")
    return tokenizer


def load_clip_pairs(name: str) -> ClipPairs:
    """From a folder, a file in it, or a hub name."""
    tokenizer = read_clip_pairs(file_finder(name))
    if tokenizer is None:
        raise UserError(
            f"{name} has no vocab.json with merges.txt, tokenizer.json or {OPENAI_MERGES}. "
            "Give a CLIP tokeniser's folder or hub name."
        )
    return tokenizer


_LOADERS: dict[Any, Callable[[str], Tokenizer]] = {read_byte_pairs: load_byte_pairs, read_clip_pairs: load_clip_pairs}


def _detect(source: TorchCheckpoint, families: Sequence[ModelFamily]) -> ModelFamily:
    for kind in families:
        if kind.matches(source.tensors):
            return kind
    raise UserError(
        f"{source.origin} is not a model of a known kind ({', '.join(kind.name for kind in families)}): "
        "its tensors are "
        f"{some(sorted(source.tensors), 3)}. If it should be one, converting with --kind lists what it lacks."
    )


def _require_plain_layers(source: TorchCheckpoint, ignored: Sequence[str]) -> None:
    """Refuses further parameters inside a layer that we read, since it would compute something else without them."""
    used = source.tensors.keys() - set(ignored)
    layers = {found[1] for found in map(_IN_A_LAYER.fullmatch, used) if found}
    extra = [name for name in ignored if (found := _IN_A_LAYER.fullmatch(name)) and found[1] in layers]
    if extra:
        raise UserError(
            f"The layers of {source.origin} also hold {some(extra, 3)}, which ours lack, so they would compute "
            "something else here. Merge any adapters into the weights, or choose a plain model."
        )


def _require_known_heads(name: str, card: ModelCard) -> None:
    """Refuses to guess the attention heads of a model whose width does not imply them."""
    ambiguous = [width for width in _widths(card.config) if width in _AMBIGUOUS_WIDTHS]
    if card.heads_assumed and ambiguous:
        raise UserError(
            f"{name} has no config that gives its attention heads, and a width of {ambiguous[0]} does not imply them. "
            "Put its config.json beside it, or run `vlp-jax convert` with --heads or --model-config."
        )


def _widths(config: Mapping[str, Any]) -> Iterator[int]:
    for key, value in config.items():
        if key == "width":
            yield value
        elif isinstance(value, Mapping):
            yield from _widths(value)


def _as_exported(reading: ImportPlan, kind: ModelFamily, card: ModelCard, file: Path) -> ImportPlan:
    """Tensors that only the original needs, and that export therefore made up, drop out of the table."""
    config = kind.config_of(card, file)
    paths = parameters.shapes_of(kind.build(config))
    table = [entry for entry in reading.table if entry.ours in paths]
    if len(table) != len(paths):
        raise UserError(f"{file} describes a larger model than the weights beside it. Restore it, or move it away.")
    return dataclasses.replace(
        reading, config=config, table=table, features=card.features, heads_assumed=card.heads_assumed
    )


def _find_tokenizer(
    source: TorchCheckpoint, kind: ModelFamily, reading: ImportPlan, named: str | None
) -> Tokenizer | None:
    load, vocab_size = _LOADERS.get(kind.read_tokenizer, load_tokenizer), reading.vocab_size
    tokenizer = load(named) if named else kind.read_tokenizer(source.find)
    for usual in () if tokenizer else filter(None, (*reading.tokenizers, _TOKENIZER_BY_VOCAB_SIZE.get(vocab_size))):
        try:
            tokenizer = load(usual)
            log.info(f"  tokeniser: {usual}, going by the run's options or the size of the vocabulary")
            break
        except hub.UnreachableError as error:  # The next one is not a stand-in for a tokeniser that may exist.
            log.warning(error)
            break
        except UserError as error:
            log.warning(error)
    if tokenizer and len(tokenizer) > vocab_size:
        raise UserError(
            f"The tokeniser of {named or source.origin} has {len(tokenizer):,} pieces, but the model has only "
            f"{vocab_size:,}. Give the model's own tokeniser with --tokenizer."
        )
    return tokenizer


def _counted(tensors: Sequence[str], names: Sequence[str]) -> str:
    return f"{len(tensors)} tensors" + (f" ({some(names, 12)})" if names else "")
