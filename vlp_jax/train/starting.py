"""Steps that all recipes take between loading starting weights and having a new run's model."""

import dataclasses
import itertools
import string
from collections.abc import Mapping, Sequence
from pathlib import Path

import flax.linen as nn

from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import TEXTS_TO_READ, sampled_texts
from vlp_jax.data.idioms.idiom import IdiomSet
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.wordpiece import WordPiece, learn_tokenizer
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import parts_of, shapes_of
from vlp_jax.train.settings import EncoderSettings, Section
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights


def choose_tokenizer(
    named: str, reader: tuple[str, ModelCard] | None, fallback: WordPiece | None, corpus: Corpus | IdiomSet
) -> WordPiece:
    """`reader` is the starting model that will read the text. Only its own tokeniser suits it, so that comes first."""
    if reader:
        if named and reader[1].word_pieces:
            log.info(f"Using the tokeniser of {reader[0]}, not config.tokenizer.")
        tokenizer = word_pieces_of(*reader, named)
    elif named:
        tokenizer = load_tokenizer(named)
    elif fallback:
        tokenizer = fallback
    else:
        texts = itertools.islice(corpus.texts("train"), TEXTS_TO_READ)
        # Idioms are few and short, and are scored on others, whose letters the training ones may lack.
        letters = string.ascii_lowercase if isinstance(corpus, IdiomSet) else ""
        tokenizer = learn_tokenizer(itertools.chain(texts, letters))
    return tokenizer.suited_to(sampled_texts(corpus, "train"))


def word_pieces_of(name: str, card: ModelCard, named: str) -> WordPiece:
    """The model's own, or else the tokeniser that is `named`."""
    if not card.word_pieces and not named:
        raise UserError(f"{name} comes without a tokeniser. Name it with --config.tokenizer.")
    return card.word_pieces or load_tokenizer(named)


def heads_for(width: int, wanted: int | None, section: str = "model") -> int:
    """Unless a number is wanted, heads are 64 wide."""
    if width % (heads := wanted or max(1, width // 64)):
        raise UserError(f"config.{section}.heads={heads} does not divide the width {width}. Change it.")
    return heads


def warn_of_other_sizes(wanted: Section, name: str, sizes: Mapping[str, int], section: str = "model") -> None:
    """`sizes` are those of the starting model `name`, which a run keeps whatever is `wanted`."""
    defaults = type(wanted)()
    if ignored := [key for key, size in sizes.items() if getattr(wanted, key) not in (getattr(defaults, key), size)]:
        theirs = ", ".join(f"{key}={sizes[key]}" for key in ignored)
        log.warning(f"Keeping the sizes of {name} ({theirs}), not those of config.{section}.")


def kept_layers(wanted: int | None, name: str, depth: int) -> int:
    """How many of the first blocks of the starting model `name` a run keeps."""
    if (layers := wanted or depth) > depth:
        raise UserError(f"config.model.layers={layers}, but {name} has {depth}. Lower it, or unset it.")
    if layers < depth:
        log.warning(f"Keeping the first {layers} of the {depth} blocks of {name} (config.model.layers).")
    return layers


def fitted_trunk(wanted: EncoderSettings, name: str, card: ModelCard | None, pieces: int) -> BertConfig:
    """`card` is that of the starting model `name`: BERT, or a kind whose config has a `trunk`."""
    if card is None:
        width = wanted.width or 768
        heads, ffn_width = heads_for(width, wanted.heads), wanted.ffn_width or 4 * width
        trunk = BertConfig(pieces, width, wanted.layers or 12, heads, ffn_width)
    else:
        trunk = BERT.config_of(dataclasses.replace(card, config=card.config.get("trunk", card.config)))
        if card.heads_assumed and wanted.heads:
            trunk = dataclasses.replace(trunk, heads=heads_for(trunk.width, wanted.heads))
        elif card.heads_assumed:
            log.warning(f"{name} does not state its attention heads: taking {trunk.heads}. See config.model.heads.")
        warn_of_other_sizes(wanted, name, {key: getattr(trunk, key) for key in ("width", "heads", "ffn_width")})
        trunk = dataclasses.replace(trunk, layers=kept_layers(wanted.layers, name, trunk.layers))
        if trunk.vocab_size < pieces:
            raise UserError(f"{name} knows {trunk.vocab_size:,} word pieces, not {pieces:,}. Give its own tokeniser.")
    return dataclasses.replace(trunk, init_std=wanted.init_std or trunk.init_std)


def fitted_weights(
    weights: Weights,
    model: nn.Module,
    parts: Mapping[str, tuple[str, ...]],
    reinit: Sequence[str],
    data: Path,
    features: FeatureInfo | None,
    trained_on: FeatureInfo | None,
    unused: tuple[str, ...],
) -> Weights:
    """Those of `weights` that `model` starts from. `parts` has the path prefixes of each name in `reinit`.

    `features` are those of `data`, and `trained_on` those that the weights' feature projection has learnt.
    """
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
    if trained_on and features and "feature_projection" not in reinit and not trained_on.is_like(features):
        log.warning(
            f"The starting model was trained on features from {trained_on}, and is fine-tuned on others, from "
            f"{features}. To learn their projection afresh, add feature_projection to config.model.reinit."
        )
    return weights


def require_split(data: Path, split: str, splits: Sequence[str]) -> None:
    if split not in splits:
        remedy = "Add one" if split == "train" else f"Set config.eval_split to one of {', '.join(splits)}"
        raise UserError(f"{data} has no split {split!r}. {remedy}.")


def warn_of_unused_options(wanted: object, **own: object) -> None:
    """Only training applies these options of config.model. Evaluation scores a model with its `own`."""
    for key, value in own.items():
        if (asked := getattr(wanted, key, None)) not in (None, value):
            log.warning(
                f"config.model.{key}={asked} is not used: the model is scored as it was trained, with {key}={value}. "
                "To change that, train from it."
            )
