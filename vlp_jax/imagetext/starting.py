"""Steps that all recipes take between loading starting weights and having a new run's model."""

import itertools
from collections.abc import Mapping, Sequence

import flax.linen as nn

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.tokenizer import WordPiece, learn_tokenizer
from vlp_jax.errors import UserError
from vlp_jax.models.parameters import parts_of, shapes_of
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights

_CAPTIONS_TO_LEARN_FROM = 200_000


def choose_tokenizer(
    named: str, reader: tuple[str, ModelCard] | None, fallback: WordPiece | None, corpus: Corpus
) -> WordPiece:
    """`reader` is the starting model that will read the text. Only its own tokeniser suits it, so that comes first."""
    if reader and reader[1].tokenizer:
        if named:
            log.info(f"Using the tokeniser of {reader[0]}, not config.tokenizer.")
        return reader[1].tokenizer
    if named:
        return load_tokenizer(named)
    if reader:
        raise UserError(f"{reader[0]} comes without a tokeniser. Name it with --config.tokenizer.")
    return fallback or learn_tokenizer(itertools.islice(corpus.texts("train"), _CAPTIONS_TO_LEARN_FROM))


def fitted_weights(
    weights: Weights,
    model: nn.Module,
    parts: Mapping[str, tuple[str, ...]],
    reinit: Sequence[str],
    corpus: Corpus,
    unused: tuple[str, ...] = (),
) -> Weights:
    """Those of `weights` that `model` starts from. `parts` has the path prefixes of each name in `reinit`."""
    shapes, fresh = shapes_of(model), tuple(path for part in reinit for path in parts[part])
    weights = {path: weight for path, weight in weights.items() if path in shapes and not path.startswith(fresh)}
    if misfits := [path for path, weight in weights.items() if weight.shape != shapes[path].shape]:
        names = sorted({[part for part in parts if path.startswith(parts[part])][-1] for path in misfits})
        raise UserError(
            f"The starting weights do not fit this run ({corpus.root} has {corpus.features.width}-wide features and "
            f"{corpus.features.classes} classes): {misfits[0]} is {list(weights[misfits[0]].shape)}, not "
            f"{list(shapes[misfits[0]].shape)}. To start those parts afresh, set "
            f"--config.model.reinit={','.join([*reinit, *names])}."
        )
    if weights and (new := parts_of(path for path in shapes if path not in weights and not path.startswith(unused))):
        log.info(f"Starting afresh: {', '.join(new)}")
    return weights


def regions_to_read(wanted: int | None, trained: int | None) -> int:
    if wanted and trained and wanted != trained:
        log.warning(
            f"The model was trained on up to {trained} regions of an image, and config.data.max_bb gives it {wanted}. "
            "To keep its own number, set --config.data.max_bb=None."
        )
    return wanted or trained or 100
