"""What an Oscar reads: the settings that change its inputs and not its weights, and its vocabulary."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import TEXTS_TO_READ, TextPurpose, coverage_fault, sampled_texts
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.tokenizers.spacing import learn_spacing
from vlp_jax.data.tokenizers.spelling import learn_spelling
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError, some
from vlp_jax.recipes.oscar.guidance import Guidance
from vlp_jax.recipes.oscar.model import ClassifierConfig, OscarConfig
from vlp_jax.recipes.oscar.settings import CaptioningSettings, OscarSettings
from vlp_jax.recipes.oscar.tasks import Lengths

# The options of config.model, and the fields that they set.
_CLASSIFIER_OPTIONS = {"att_mask_type": "mask"}
_LENGTH_OPTIONS = {"max_seq_length": "text", "max_seq_a_length": "caption", "add_od_labels": "tags"}
_GUIDANCE_OPTIONS = {field.name: field.name for field in dataclasses.fields(Guidance)}

C = TypeVar("C", Lengths, ClassifierConfig, Guidance)


def with_input_options(config: OscarConfig, settings: OscarSettings, *, trained: bool) -> OscarConfig:
    """Return the config with the inputs that the settings ask for. A change warns if the model is `trained`."""

    def overridden(part: C, options: Mapping[str, str]) -> C:
        for option, field in options.items():
            asked = getattr(settings.model, option, None)
            current = getattr(part, field)
            if asked is None or asked == current:
                continue
            if trained:
                log.warning(
                    f"The model was trained with {option}={current}, and config.model.{option} gives it {asked}. "
                    f"To keep its own, set --config.model.{option}=None."
                )
            part = dataclasses.replace(part, **{field: asked})
        return part

    if config.classifier:
        config = dataclasses.replace(config, classifier=overridden(config.classifier, _CLASSIFIER_OPTIONS))
    config = dataclasses.replace(config, lengths=overridden(config.lengths, _LENGTH_OPTIONS))
    config = dataclasses.replace(config, guidance=overridden(config.guidance, _GUIDANCE_OPTIONS))
    return with_length(config, settings.max_gen_length if isinstance(settings, CaptioningSettings) else None)


def with_length(config: OscarConfig, generated: int | None) -> OscarConfig:
    """Return the config with this length of generated captions, or with None its own.

    It also refuses lengths that do not agree with each other or with the position table.
    """
    lengths = dataclasses.replace(config.lengths, generated=generated or config.lengths.generated)
    captioning = config.task == "captioning"
    if captioning and lengths.tags and lengths.tag_slots < 2:
        raise UserError(
            f"max_seq_a_length={lengths.caption} leaves no room for tags in max_seq_length={lengths.text}. "
            "Raise config.model.max_seq_length, or set config.model.add_od_labels=False."
        )
    needed = max(lengths.caption, lengths.generated) + lengths.tag_slots if captioning else lengths.text
    if needed > config.trunk.positions:
        options = "max_seq_length or max_gen_length" if captioning else "max_seq_length"
        raise UserError(
            f"The caption and the tags need {needed} positions, and the model has {config.trunk.positions}. "
            f"Lower {options}."
        )
    return dataclasses.replace(config, lengths=lengths)


def needs_tags(config: OscarConfig, trained_on: FeatureInfo | None) -> bool:
    """Return whether the model reads tags, and is known to have had them in training."""
    return config.lengths.tags and trained_on is not None and trained_on.has_tags


def for_writing(tokenizer: TextTokenizer, corpora: Sequence[Corpus], *, learnt_spacing: bool) -> TextTokenizer:
    """Return the tokeniser with the characters of a captioner's training captions.

    With `learnt_spacing`, it has their spacing and their spelling too.
    """
    texts = [text for corpus in corpora for text in sampled_texts(corpus, "train")]
    if isinstance(tokenizer, WordPiece):
        tokenizer = with_lacking_characters(tokenizer, texts)
    if not (texts and learnt_spacing):
        return dataclasses.replace(tokenizer, spacing=None, spelling=None)
    return with_spelling(dataclasses.replace(tokenizer, spacing=learn_spacing(texts, tokenizer.words)), corpora)


def with_spelling(tokenizer: TextTokenizer, corpora: Sequence[Corpus]) -> TextTokenizer:
    """Return the tokeniser with the capitals, accents and punctuation of the training captions."""

    def rewrite(words: list[str]) -> list[str]:
        return ["" if tokenizer.unk_id in ids else tokenizer.decode(ids) for ids in tokenizer.encoder()(words)]

    # A name may be rare, so this reads more captions than the other checks do.
    texts = [text for corpus in corpora for text in sampled_texts(corpus, "train", TEXTS_TO_READ // 2)]
    return dataclasses.replace(tokenizer, spelling=learn_spelling(texts, rewrite) if texts else None)


def with_lacking_characters(tokenizer: WordPiece, texts: Sequence[str]) -> WordPiece:
    """Put the few characters that the vocabulary lacks into BERT's unused places, so that a captioner can write them.

    Multilingual BERT, for one, has no curly apostrophe. A vocabulary of another script stays as it is, and is refused.
    """
    if coverage_fault(tokenizer, texts, TextPurpose.TRAINING, writes=True):
        return tokenizer
    counts = collections.Counter(word for text in texts for word in tokenizer.words(text))
    lacking: collections.Counter[str] = collections.Counter()
    for word, ids in zip(counts, tokenizer.encoder()(list(counts)), strict=True):
        if tokenizer.unk_id in ids:
            letters = [word[0], *(f"##{char}" for char in word[1:])]
            lacking.update({piece: counts[word] for piece in letters if piece not in tokenizer.ids})
    unused = [number for number, piece in enumerate(tokenizer.vocab) if piece.startswith("[unused")]
    repeated = [piece for piece, count in lacking.most_common() if count > 1]
    added = dict(zip(unused, repeated, strict=False))
    if not added:
        return tokenizer
    log.info(f"Adding {len(added):,} characters of the captions to the vocabulary: {some(list(added.values()))}.")
    return dataclasses.replace(tokenizer, vocab=tuple(added.get(n, piece) for n, piece in enumerate(tokenizer.vocab)))


def trimmed(tokenizer: TextTokenizer, corpora: Sequence[Corpus]) -> tuple[TextTokenizer, np.ndarray]:
    """Return a smaller tokeniser that cuts the training texts as this one does, and the former ids of its pieces."""
    needed_V = np.zeros(len(tokenizer), bool)
    for corpus in corpora:
        if corpus.tokenizer_name is not None:
            raise UserError(f"{corpus.root} holds word pieces, not text. Set --config.model.trim_vocabulary=False.")
        pairs = corpus.pairs("train", tokenizer, 1)
        for caption in range(len(pairs.caption_lengths)):
            needed_V[pairs.pieces(caption)] = True
            needed_V[pairs.second_text(caption)] = True
        for image in range(len(pairs.tag_lengths)):
            needed_V[pairs.tags(image)] = True
    smaller, ids = tokenizer.trimmed(np.flatnonzero(needed_V).tolist())
    log.info(f"Keeping {len(ids):,} of {len(tokenizer):,} word pieces (config.model.trim_vocabulary).")
    return smaller, np.array(ids)
