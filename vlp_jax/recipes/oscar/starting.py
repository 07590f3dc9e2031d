"""Assembles a new run's model from Oscar, from BERT or from nothing."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.data.cached import spread
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import TextPurpose, coverage_fault, sampled_texts
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.spacing import learn_spacing
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError, some
from vlp_jax.recipes.oscar.model import ClassifierConfig, Oscar, OscarConfig
from vlp_jax.recipes.oscar.settings import (
    CaptioningSettings,
    CaptionSettings,
    MatchSettings,
    OscarSettings,
    ScstSettings,
)
from vlp_jax.recipes.oscar.views import Lengths
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.regiontext.recipe import open_mixture, regions_to_read
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.starting import choose_tokenizer, fitted_trunk, fitted_weights
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

FAMILIES = (OSCAR, BERT)
_WORDS, _MEAN, _DEVIATION = "trunk/embeddings/words", "trunk/regions/fixed_mean", "trunk/regions/fixed_deviation"
_IMAGES_TO_MEASURE = 1000
_PATHS = {  # of the parts that `model.reinit` names
    "mlm_head": ("mlm_head/", "decoder"),
    "match_head": ("match_head/",),
    "feature_projection": ("trunk/regions/",),
}


def starting_model(settings: OscarSettings, unused: tuple[str, ...]) -> Model:
    corpora = open_mixture(settings)
    corpus, wanted = corpora[settings.data.name], settings.model
    start = load_model(settings.init, FAMILIES) if settings.init else None
    earlier = OSCAR.config_of(start.card) if start and start.card.kind == OSCAR.name else None
    if isinstance(settings, ScstSettings) and settings.init and not (earlier and earlier.task == "captioning"):
        raise UserError(f"{settings.init} is not a caption model. Train oscar_caption, and give that as config.init.")
    tokenizer = choose_tokenizer(settings.tokenizer, (settings.init, start.card) if start else None, None, corpus)
    trunk = fitted_trunk(wanted, settings.init, start.card if start else None, len(tokenizer))
    weights = dict(start.weights) if start else {}
    if isinstance(settings, CaptionSettings) or (isinstance(settings, ScstSettings) and not start):
        texts = [text for one in corpora.values() for text in sampled_texts(one, "train")]
        tokenizer = _for_writing(tokenizer, texts, getattr(settings, "spacing", "learnt"))
    if wanted.trim_vocabulary:
        tokenizer, kept = trimmed(tokenizer, list(corpora.values()))
        trunk = dataclasses.replace(trunk, vocab_size=len(kept))
        weights |= {path: weights[path][kept] for path in (_WORDS, "decoder", "mlm_head/bias") if path in weights}

    task: Any = "captioning" if isinstance(settings, CaptioningSettings) else "retrieval"
    trained = earlier if earlier and earlier.task == task else None
    config = OscarConfig(
        trunk,
        corpus.features.width,
        task,
        *_heads(settings, trained),
        _region_norm_eps(settings, earlier),
        trained.lengths if trained else Lengths(),
        regions_to_read(settings.data.max_bb, trained.max_regions if trained else None, usual=50),
    )
    config = as_asked(config, settings, trained is not None)
    training = corpus.pairs("train", tokenizer, config.max_regions)
    if isinstance(settings, CaptioningSettings) and not settings.max_gen_length:
        config = with_length(config, _generated_length(training, config.lengths))
    if earlier and "feature_projection" not in wanted.reinit:
        config = dataclasses.replace(config, standardised=earlier.standardised)
    elif wanted.standardise_features:
        config = dataclasses.replace(config, standardised=True)
    if config.head and _WORDS in weights and "mlm_head" not in wanted.reinit:
        weights |= _head_weights(weights, config.head == "tied", settings.init)
    model, trained_on = Oscar(config), start.card.features if start else None
    weights = fitted_weights(weights, model, _PATHS, wanted.reinit, corpus.root, corpus.features, trained_on, unused)
    if config.standardised and _MEAN not in weights:
        weights |= _feature_statistics(training)
    features = corpus.features
    if config.lengths.tags and mostly_tagged(training):
        features = features.with_tags()
    return Model(ModelCard(OSCAR.name, dataclasses.asdict(config), tokenizer, features), weights)


def _for_writing(tokenizer: WordPiece, texts: Sequence[str], spacing: str) -> WordPiece:
    """Return the tokeniser with the characters and the spacing of a captioner's training captions."""
    tokenizer = with_lacking_characters(tokenizer, texts)
    learnt = learn_spacing(texts, tokenizer.words) if texts and spacing == "learnt" else None
    return dataclasses.replace(tokenizer, spacing=learnt)


def _generated_length(training: Pairs, lengths: Lengths) -> int:
    """The usual length suits English sentences. If a quarter of the captions exceed it, make room for all."""
    slots_N = np.minimum(training.caption_lengths + 2, lengths.caption)
    if 4 * (slots_N > lengths.generated).sum() <= len(slots_N):
        return lengths.generated
    log.info(f"The captions are long, so the model writes up to {slots_N.max() - 2} word pieces (max_gen_length).")
    return int(slots_N.max())


def _heads(settings: OscarSettings, trained: OscarConfig | None) -> tuple[Any, ClassifierConfig | None]:
    if isinstance(settings, CaptioningSettings):
        tied = settings.model.tie_weights
        return "tied" if (trained and trained.head == "tied" if tied is None else tied) else "untied", None
    assert isinstance(settings, MatchSettings)
    wanted, classifier = settings.model, (trained and trained.classifier) or ClassifierConfig()
    return None, changed(classifier, labels=wanted.num_labels, hidden_scale=wanted.cls_hidden_scale)


def _region_norm_eps(settings: OscarSettings, earlier: OscarConfig | None) -> float | None:
    wanted = settings.model.use_img_layernorm
    if earlier is None:
        return None if wanted is False else 1e-12
    if wanted is not None and wanted != bool(earlier.region_norm_eps):
        log.warning(
            f"{settings.init} was trained {'without' if wanted else 'with'} a norm on its regions, so this run changes "
            "what its first layer reads. To keep that as it is, set --config.model.use_img_layernorm=None."
        )
        return 1e-12 if wanted else None
    return earlier.region_norm_eps


def _feature_statistics(pairs: Pairs) -> Weights:
    """A detector's features are all positive, and Adam then mostly moves what their projections have in common."""
    images = spread(len(pairs.region_counts), _IMAGES_TO_MEASURE)
    features_RF = np.concatenate([pairs.regions(i, class_probs=False).features_RD for i in images], dtype=np.float32)
    if len(features_RF) < 2 or not (deviation_F := features_RF.std(0)).any():
        raise UserError("The training images' features do not vary. Set --config.model.standardise_features=False.")
    return {_MEAN: features_RF.mean(0), _DEVIATION: np.maximum(deviation_F, deviation_F.mean() / 10)}


def _head_weights(weights: Weights, tied: bool, name: str) -> Weights:
    """An untied matrix starts as the word table."""
    matrix = weights.get("decoder", weights[_WORDS])
    if tied and not np.array_equal(matrix, weights[_WORDS]):
        raise UserError(
            f"{name} has learnt a head matrix apart from its word table, and tying them would lose one. "
            "Set --config.model.tie_weights=None, or --config.model.reinit=mlm_head to start the head afresh."
        )
    bias = weights.get("mlm_head/bias", np.zeros(len(matrix), np.float32))
    return {"mlm_head/bias": bias} | ({} if tied else {"decoder": matrix.copy()})


def with_lacking_characters(tokenizer: WordPiece, texts: Sequence[str]) -> WordPiece:
    """Put the few characters that the vocabulary lacks into BERT's unused places, so that a captioner can write them.

    Multilingual BERT, for one, has no curly apostrophe. A vocabulary of another script stays as it is, and is refused.
    """
    if coverage_fault(tokenizer, texts, TextPurpose.TRAINING, writes=True):
        return tokenizer
    counts = collections.Counter(word for text in texts for word in tokenizer.words(text))
    lacking: collections.Counter[str] = collections.Counter()
    for word, ids in zip(counts, tokenizer.encoder()(list(counts)), strict=True):
        if tokenizer.ids["[UNK]"] in ids:
            letters = [word[0], *(f"##{char}" for char in word[1:])]
            lacking.update({piece: counts[word] for piece in letters if piece not in tokenizer.ids})
    unused = [number for number, piece in enumerate(tokenizer.vocab) if piece.startswith("[unused")]
    added = dict(zip(unused, (piece for piece, count in lacking.most_common() if count > 1), strict=False))
    if not added:
        return tokenizer
    log.info(f"Adding {len(added):,} characters of the captions to the vocabulary: {some(list(added.values()))}.")
    return dataclasses.replace(tokenizer, vocab=tuple(added.get(n, piece) for n, piece in enumerate(tokenizer.vocab)))


def trimmed(tokenizer: WordPiece, corpora: Sequence[Corpus]) -> tuple[WordPiece, np.ndarray]:
    """The new tokeniser, which cuts the training texts as the old one does, and the old ids of its pieces."""
    kept_V = np.zeros(len(tokenizer), bool)
    kept_V[list(tokenizer.special_ids)] = True
    for corpus in corpora:
        if corpus.tokenizer_name is not None:
            raise UserError(f"{corpus.root} holds word pieces, not text. Set --config.model.trim_vocabulary=False.")
        pairs = corpus.pairs("train", tokenizer, 1)
        for read, lengths in ((pairs.pieces, pairs.caption_lengths), (pairs.tags, pairs.tag_lengths)):
            for number in range(len(lengths)):
                kept_V[read(number)] = True
    # With ASCII and the data's own characters, it can spell words that training never saw.
    characters = {*map(chr, range(128)), *"".join(itertools.compress(tokenizer.vocab, kept_V))}
    kept_V |= [piece.removeprefix("##") in characters for piece in tokenizer.vocab]
    kept = np.flatnonzero(kept_V)
    log.info(f"Keeping {len(kept):,} of {len(tokenizer):,} word pieces (config.model.trim_vocabulary).")
    return dataclasses.replace(tokenizer, vocab=tuple(tokenizer.vocab[number] for number in kept)), kept


D = TypeVar("D", Lengths, ClassifierConfig)
_FIELDS = {"max_seq_length": "text", "max_seq_a_length": "caption", "add_od_labels": "tags", "att_mask_type": "mask"}


def as_asked(config: OscarConfig, settings: OscarSettings, trained: bool) -> OscarConfig:
    """`trained` says that the weights have learnt the inputs of `config`."""

    def followed(earlier: D) -> D:
        for key, field in _FIELDS.items():
            wanted, own = getattr(settings.model, key, None), getattr(earlier, field, None)
            if None not in (wanted, own) and wanted != own:
                if trained:
                    log.warning(
                        f"The model was trained with {key}={own}, and config.model.{key} gives it {wanted}. "
                        f"To keep its own, set --config.model.{key}=None."
                    )
                earlier = changed(earlier, **{field: wanted})
        return earlier

    classifier = config.classifier and followed(config.classifier)
    config = dataclasses.replace(config, lengths=followed(config.lengths), classifier=classifier)
    return with_length(config, settings.max_gen_length if isinstance(settings, CaptioningSettings) else None)


def mostly_tagged(pairs: Pairs) -> bool:
    return 2 * int((pairs.tag_lengths > 0).sum()) > len(pairs.tag_lengths)


def needs_tags(config: OscarConfig, trained_on: FeatureInfo | None) -> bool:
    """Whether the model reads tags, and is known to have had them in training."""
    return config.lengths.tags and trained_on is not None and trained_on.has_tags


def changed(earlier: D, **wanted: Any) -> D:
    return dataclasses.replace(earlier, **{name: value for name, value in wanted.items() if value is not None})


def with_length(config: OscarConfig, generated: int | None) -> OscarConfig:
    """Also checks that the lengths agree with each other and with the position table."""
    lengths = dataclasses.replace(config.lengths, generated=generated or config.lengths.generated)
    captions = config.task == "captioning"
    if captions and lengths.tags and lengths.tag_slots < 2:
        raise UserError(
            f"max_seq_a_length={lengths.caption} leaves no room for tags in max_seq_length={lengths.text}. "
            "Raise config.model.max_seq_length, or set config.model.add_od_labels=False."
        )
    needed = max(lengths.caption, lengths.generated) + lengths.tag_slots if captions else lengths.text
    if needed > config.trunk.positions:
        raise UserError(
            f"The caption and the tags need {needed} positions, and the model has {config.trunk.positions}. "
            f"Lower max_seq_length{' or max_gen_length' if captions else ''}."
        )
    return dataclasses.replace(config, lengths=lengths)
