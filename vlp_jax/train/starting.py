"""The steps from `config.init` to a new run's model, which a recipe's `starting_model` takes in this order.

Most recipes need no more than this:

    start = open_start(settings.init, cls.families)                  # Open a model of one of the recipe's families.
    tokenizer = choose_word_pieces(start, settings.tokenizer, data)  # Choose the tokeniser.
    trunk = fit_bert(start, settings.model, len(tokenizer))          # Fit the backbone's sizes.
    config = MyConfig(trunk, ...)
    weights = matching_weights(start, MyModel(config))               # Keep what fits, and say what starts afresh.
    return new_model(MY_FAMILY, config, weights, tokenizer)
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, TypeVar

import flax.linen as nn

from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.bert.relatives import as_plain_bert
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.data.coverage import TEXTS_TO_READ, HasTexts, TextPurpose, coverage_fault, language_fault, sampled_texts
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import parts_of, shapes_of
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.settings import EncoderSettings, Section
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.family import ModelFamily
from vlp_jax.weights.folder import Model, ModelCard, Tokenizer
from vlp_jax.weights.tables import Weights

T = TypeVar("T", bound=Tokenizer)

_CHOICE = "Starting from {}, since "  # Model cards read this from the logs of earlier runs, so it must stay.
AUTO = "auto"  # As a start, it stands for one of these two sentence encoders, which are equally wide.
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@dataclasses.dataclass(frozen=True)
class Start:
    """The model that a new run starts from. For a run from scratch it has no card and no weights."""

    name: str = ""  # As the user gave it, for messages.
    card: ModelCard | None = None
    weights: Weights = dataclasses.field(default_factory=dict)

    def config_as(self, family: ModelFamily) -> Any:
        """Return the model's config if it is of `family`, or else None."""
        if self.card is None or self.card.kind != family.name:
            return None
        return family.config_of(self.card)

    def with_weights(self, weights: Weights) -> "Start":
        """Return a copy in which these weights are added, or replace those at the same paths."""
        return dataclasses.replace(self, weights=self.weights | weights)


def open_start(
    name: str, families: Sequence[ModelFamily], data: Collection[HasTexts] = (), *, writes: bool = False
) -> Start:
    """Open the model `name`, which must be of one of the `families`. An empty name starts from scratch.

    A recipe that gives its `data` also takes the name "auto", and says whether its model `writes` text.
    RoBERTa and BERT's other relatives come as a plain BERT that computes the same.
    """
    if not name:
        return Start()
    if name == AUTO and data:
        name = default_encoder(data, writes=writes)
    model = load_model(name, families)
    if model.card.kind != BERT.name:
        return Start(name, model.card, model.weights)
    config, weights = as_plain_bert(BERT.config_of(model.card), model.weights)
    return Start(name, dataclasses.replace(model.card, config=dataclasses.asdict(config)), weights)


def default_encoder(data: Collection[HasTexts], *, writes: bool = False) -> str:
    """Name the English sentence encoder, or the multilingual one if the training texts of any data set need it."""
    english = load_tokenizer(ENGLISH_ENCODER)
    for texts in (sampled_texts(one, "train") for one in data):
        fault = coverage_fault(english, texts, TextPurpose.TRAINING, writes=writes) or language_fault(english, texts)
        if fault:
            log.info(_CHOICE.format(MULTILINGUAL_ENCODER) + f"the English encoder does not suit the texts: {fault}.")
            return MULTILINGUAL_ENCODER
    log.info(_CHOICE.format(ENGLISH_ENCODER) + "the texts look English.")
    return ENGLISH_ENCODER


def automatic_encoders(run_log: str) -> list[str]:
    """Return the encoder that `default_encoder` chose for a run, by its log, or both if that does not say."""
    encoders = [ENGLISH_ENCODER, MULTILINGUAL_ENCODER]
    return [name for name in encoders if _CHOICE.format(name) in run_log] or encoders


def new_model(
    family: ModelFamily,
    config: Any,
    weights: Weights,
    tokenizer: Tokenizer | None = None,
    features: FeatureInfo | None = None,
) -> Model:
    """Return what `starting_model` returns, given an instance of the family's config dataclass."""
    return Model(ModelCard(family.name, dataclasses.asdict(config), tokenizer, features), weights)


# The tokeniser


def choose_word_pieces(
    start: Start, named: str, data: HasTexts, *, fallback: TextTokenizer | None = None, alphabet: str = ""
) -> TextTokenizer:
    """Return a new run's tokeniser: the start's own, or the one `named`, or `fallback`, or a learnt one.

    The start's comes first because no other suits its weights. A learnt one knows the data's training texts, and
    the characters in `alphabet`.
    """
    if start.card:
        if named and start.card.word_pieces:
            log.info(f"Using the tokeniser of {start.name}, not config.tokenizer.")
        tokenizer = word_pieces_of(start.name, start.card, named)
    elif named:
        tokenizer = load_tokenizer(named)
    elif fallback:
        tokenizer = fallback
    else:
        texts = itertools.islice(data.texts("train"), TEXTS_TO_READ)
        tokenizer = learn_word_pieces(itertools.chain(texts, alphabet))
    return tokenizer.suited_to(sampled_texts(data, "train"))


def word_pieces_of(name: str, card: ModelCard, named: str) -> TextTokenizer:
    """Return the tokeniser of the model `name`, or else the one that is `named` in config.tokenizer."""
    return card.word_pieces or named_tokenizer(name, named, TextTokenizer)  # type: ignore[type-abstract]


def named_tokenizer(name: str, named: str, tokenizer_type: type[T]) -> T:
    """Load the tokeniser that is `named` in config.tokenizer, for the model `name`, which has none."""
    if not named:
        raise UserError(f"{name} comes without a tokeniser. Name it with --config.tokenizer.")
    return load_tokenizer(named, tokenizer_type)


def require_vocabulary_size(name: str, pieces: int, tokenizer: Sized) -> None:
    """Refuse a tokeniser that has not exactly the `pieces` of the model `name`."""
    if len(tokenizer) != pieces:
        raise UserError(f"{name} knows {pieces:,} pieces, not {len(tokenizer):,}. Give its own tokeniser.")


# The backbone's sizes


def fit_bert(start: Start, settings: EncoderSettings, pieces: int) -> BertConfig:
    """Return the sizes of a new run's BERT trunk, for a vocabulary of so many `pieces`.

    They are the settings' for a run from scratch. Otherwise they are those of the start, which is BERT or has a
    `trunk` in its config, and the settings can only leave out its upper blocks.
    """
    if start.card is None:
        width = settings.width or 768
        heads = heads_for(width, settings.heads)
        trunk = BertConfig(pieces, width, settings.layers or 12, heads, settings.ffn_width or 4 * width)
    else:
        trunk = _pretrained_bert(start.name, start.card, settings)
        if trunk.vocab_size < pieces:
            raise UserError(
                f"{start.name} knows {trunk.vocab_size:,} word pieces, not {pieces:,}. Give its own tokeniser."
            )
    return dataclasses.replace(trunk, init_std=settings.init_std or trunk.init_std)


def _pretrained_bert(name: str, card: ModelCard, settings: EncoderSettings) -> BertConfig:
    trunk = BERT.config_of(dataclasses.replace(card, config=card.config.get("trunk", card.config)))
    if card.heads_assumed and settings.heads:
        trunk = dataclasses.replace(trunk, heads=heads_for(trunk.width, settings.heads))
    elif card.heads_assumed:
        log.warning(f"{name} does not state its attention heads: taking {trunk.heads}. See config.model.heads.")
    warn_of_other_sizes(settings, name, {"width": trunk.width, "heads": trunk.heads, "ffn_width": trunk.ffn_width})
    return dataclasses.replace(trunk, layers=layers_to_keep(settings.layers, name, trunk.layers))


def heads_for(width: int, asked: int | None, section: str = "model") -> int:
    """Return the number of attention heads: the one `asked` for in config.SECTION, or else one for each 64 of width."""
    heads = asked or max(1, width // 64)
    if width % heads:
        raise UserError(f"config.{section}.heads={heads} does not divide the width {width}. Change it.")
    return heads


def layers_to_keep(asked: int | None, name: str, depth: int) -> int:
    """Return how many blocks a run keeps of the model `name`, which has `depth`. It keeps the first ones."""
    layers = asked or depth
    if layers > depth:
        raise UserError(f"config.model.layers={layers}, but {name} has {depth}. Lower it, or unset it.")
    if layers < depth:
        log.warning(f"Keeping the first {layers} of the {depth} blocks of {name} (config.model.layers).")
    return layers


def warn_of_other_sizes(settings: Section, name: str, sizes: Mapping[str, int], section: str = "model") -> None:
    """Warn if config.SECTION asks for other sizes than those of the model `name`, which a run keeps."""
    defaults = type(settings)()
    ignored = [key for key, size in sizes.items() if getattr(settings, key) not in (getattr(defaults, key), size)]
    if ignored:
        listed = ", ".join(f"{key}={sizes[key]}" for key in ignored)
        log.warning(f"Keeping the sizes of {name} ({listed}), not those of config.{section}.")


# The weights


def matching_weights(start: Start, model: nn.Module) -> Weights:
    """Return the start's weights that `model` has a place for. A layer with a weight of another shape starts afresh."""
    shapes = shapes_of(model)
    weights = {path: weight for path, weight in start.weights.items() if path in shapes}
    misfits = {_module_of(path) for path, weight in weights.items() if weight.shape != shapes[path].shape}
    weights = {path: weight for path, weight in weights.items() if _module_of(path) not in misfits}
    _report_fresh_parts(weights, shapes)
    return weights


def checked_weights(
    start: Start,
    model: nn.Module,
    data: Path,
    features: FeatureInfo | None,
    *,
    parts: Mapping[str, tuple[str, ...]],
    reinit: Sequence[str],
    unused: tuple[str, ...],
) -> Weights:
    """Return the start's weights that `model` has a place for, and refuse any of another shape.

    This is for a model that reads region features: a misfit then means other features, and the user must decide.

    Args:
        start: The weights, and the card that says which features they have learnt.
        model: The new run's network.
        data: Where the run's data set is, for messages.
        features: That data set's features, if the run reads them.
        parts: The path prefixes of each part that config.model.reinit can name.
        reinit: The parts that it does name, which start afresh.
        unused: The path prefixes of the parameters whose lack is not worth a message.
    """
    shapes = shapes_of(model)
    dropped = tuple(prefix for part in reinit for prefix in parts[part])
    weights = {path: weight for path, weight in start.weights.items() if path in shapes}
    weights = {path: weight for path, weight in weights.items() if not path.startswith(dropped)}
    if misfits := [path for path, weight in weights.items() if weight.shape != shapes[path].shape]:
        remedy = [*reinit, *sorted({_part_of(path, parts) for path in misfits})]
        contents = f"{features.width}-wide features and {features.classes} classes" if features else "no images"
        raise UserError(
            f"The starting weights do not fit this run ({data} has {contents}): {misfits[0]} is "
            f"{list(weights[misfits[0]].shape)}, not {list(shapes[misfits[0]].shape)}. To start those parts afresh, "
            f"set --config.model.reinit={','.join(remedy)}."
        )
    _report_fresh_parts(weights, [path for path in shapes if not path.startswith(unused)])
    trained_on = start.card.features if start.card else None
    if trained_on and features and "feature_projection" not in reinit and not trained_on.is_like(features):
        log.warning(
            f"The starting model was trained on features from {trained_on}, and is fine-tuned on others, from "
            f"{features}. To learn their projection afresh, add feature_projection to config.model.reinit."
        )
    return weights


def _report_fresh_parts(loaded: Collection[str], paths: Iterable[str]) -> None:
    """Name the parts of a model that start afresh, unless all of it does."""
    parts = parts_of(path for path in paths if path not in loaded)
    names = {part.removesuffix("/kernel").removesuffix("/bias") for part in parts}
    if loaded and names:
        log.info(f"Starting afresh: {', '.join(sorted(names))}")


def _module_of(path: str) -> str:
    return path.rpartition("/")[0]


def _part_of(path: str, parts: Mapping[str, tuple[str, ...]]) -> str:
    """Return the part that a parameter belongs to. If it is in several, the last one counts."""
    return [part for part, prefixes in parts.items() if path.startswith(prefixes)][-1]
