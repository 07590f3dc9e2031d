"""Steps that all recipes take between loading starting weights and having a new run's model."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import flax.linen as nn

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.idioms.idiom import IdiomSet
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizer import WordPiece, learn_tokenizer
from vlp_jax.errors import UserError
from vlp_jax.imagetext.settings import EncoderSettings
from vlp_jax.models.bert import BertConfig
from vlp_jax.models.parameters import parts_of, shapes_of
from vlp_jax.weights.bert import BERT
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights

_CAPTIONS_TO_LEARN_FROM = 200_000


def choose_tokenizer(
    named: str, reader: tuple[str, ModelCard] | None, fallback: WordPiece | None, corpus: Corpus | IdiomSet
) -> WordPiece:
    """`reader` is the starting model that will read the text. Only its own tokeniser suits it, so that comes first."""
    if reader and reader[1].word_pieces:
        if named:
            log.info(f"Using the tokeniser of {reader[0]}, not config.tokenizer.")
        return reader[1].word_pieces
    if named:
        return load_tokenizer(named)
    if reader:
        raise UserError(f"{reader[0]} comes without a tokeniser. Name it with --config.tokenizer.")
    return fallback or learn_tokenizer(itertools.islice(corpus.texts("train"), _CAPTIONS_TO_LEARN_FROM))


def fitted_trunk(wanted: EncoderSettings, name: str, card: ModelCard | None, pieces: int) -> BertConfig:
    """`card` is that of the starting model `name`: BERT, or a kind whose config has a `trunk`."""
    if card is None:
        width = wanted.width or 768
        trunk = BertConfig(pieces, width, 12, wanted.heads or max(1, width // 64), wanted.ffn_width or 4 * width)
    else:
        trunk = BERT.config_of(dataclasses.replace(card, config=card.config.get("trunk", card.config)))
        if card.heads_assumed and wanted.heads:
            trunk = dataclasses.replace(trunk, heads=wanted.heads)
        elif card.heads_assumed:
            log.warning(f"{name} does not state its attention heads: taking {trunk.heads}. See config.model.heads.")
        if ignored := [
            k for k in ("width", "heads", "ffn_width") if getattr(wanted, k) not in (None, getattr(trunk, k))
        ]:
            theirs = ", ".join(f"{key}={getattr(trunk, key)}" for key in ignored)
            log.warning(f"The model has the sizes of {name} ({theirs}), not those of config.model.")
        if wanted.layers and wanted.layers > trunk.layers:
            raise UserError(
                f"config.model.layers={wanted.layers}, but {name} has {trunk.layers}. Lower it, or unset it."
            )
        if wanted.layers and wanted.layers < trunk.layers:
            log.warning(
                f"Keeping the first {wanted.layers} of the {trunk.layers} blocks of {name} (config.model.layers)."
            )
        if trunk.vocab_size < pieces:
            raise UserError(f"{name} knows {trunk.vocab_size:,} word pieces, not {pieces:,}. Give its own tokeniser.")
    if trunk.width % trunk.heads:
        raise UserError(f"config.model.heads={trunk.heads} does not divide the width {trunk.width}. Change it.")
    return dataclasses.replace(trunk, layers=wanted.layers or trunk.layers, init_std=wanted.init_std or trunk.init_std)


def fitted_weights(
    weights: Weights,
    model: nn.Module,
    parts: Mapping[str, tuple[str, ...]],
    reinit: Sequence[str],
    data: Path,
    features: FeatureInfo | None,
    unused: tuple[str, ...] = (),
) -> Weights:
    """Those of `weights` that `model` starts from. `parts` has the path prefixes of each name in `reinit`."""
    shapes, fresh = shapes_of(model), tuple(path for part in reinit for path in parts[part])
    weights = {path: weight for path, weight in weights.items() if path in shapes and not path.startswith(fresh)}
    if misfits := [path for path, weight in weights.items() if weight.shape != shapes[path].shape]:
        names = sorted({[part for part in parts if path.startswith(parts[part])][-1] for path in misfits})
        held = f"{features.width}-wide features and {features.classes} classes" if features else "no images"
        raise UserError(
            f"The starting weights do not fit this run ({data} has {held}): {misfits[0]} is "
            f"{list(weights[misfits[0]].shape)}, not {list(shapes[misfits[0]].shape)}. To start those parts afresh, "
            f"set --config.model.reinit={','.join([*reinit, *names])}."
        )
    if weights and (new := parts_of(path for path in shapes if path not in weights and not path.startswith(unused))):
        log.info(f"Starting afresh: {', '.join(new)}")
    return weights


def regions_to_read(wanted: int | None, trained: int | None, usual: int = 100) -> int:
    if wanted and trained and wanted != trained:
        log.warning(
            f"The model was trained on up to {trained} regions of an image, and config.data.max_bb gives it {wanted}. "
            "To keep its own number, set --config.data.max_bb=None."
        )
    return wanted or trained or usual


def warn_of_unused_options(wanted: object, **own: object) -> None:
    """Only training applies these options of config.model. Evaluation scores a model with its `own`."""
    for key, value in own.items():
        if (asked := getattr(wanted, key, None)) not in (None, value):
            log.warning(
                f"config.model.{key}={asked} is not used: the model is scored as it was trained, with {key}={value}. "
                "To change that, train from it."
            )
