"""Fits a pretrained vocabulary to the data: with the characters and spacing that a captioner needs, or smaller."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import TextPurpose, coverage_fault, sampled_texts
from vlp_jax.data.tokenizers.spacing import learn_spacing
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError, some


def for_writing(tokenizer: WordPiece, corpora: Sequence[Corpus], *, learnt_spacing: bool) -> WordPiece:
    """Return the tokeniser with the characters of a captioner's training captions, and optionally their spacing."""
    texts = [text for corpus in corpora for text in sampled_texts(corpus, "train")]
    tokenizer = with_lacking_characters(tokenizer, texts)
    spacing = learn_spacing(texts, tokenizer.words) if texts and learnt_spacing else None
    return dataclasses.replace(tokenizer, spacing=spacing)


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
    repeated = [piece for piece, count in lacking.most_common() if count > 1]
    added = dict(zip(unused, repeated, strict=False))
    if not added:
        return tokenizer
    log.info(f"Adding {len(added):,} characters of the captions to the vocabulary: {some(list(added.values()))}.")
    return dataclasses.replace(tokenizer, vocab=tuple(added.get(n, piece) for n, piece in enumerate(tokenizer.vocab)))


def trimmed(tokenizer: WordPiece, corpora: Sequence[Corpus]) -> tuple[WordPiece, np.ndarray]:
    """Return a smaller tokeniser that cuts the training texts as this one does, and the former ids of its pieces."""
    needed_V = np.zeros(len(tokenizer), bool)
    needed_V[list(tokenizer.special_ids)] = True
    for corpus in corpora:
        if corpus.tokenizer_name is not None:
            raise UserError(f"{corpus.root} holds word pieces, not text. Set --config.model.trim_vocabulary=False.")
        pairs = corpus.pairs("train", tokenizer, 1)
        for caption in range(len(pairs.caption_lengths)):
            needed_V[pairs.pieces(caption)] = True
        for image in range(len(pairs.tag_lengths)):
            needed_V[pairs.tags(image)] = True
    # With ASCII and the data's own characters, it can spell words that training never saw.
    characters = {*map(chr, range(128)), *"".join(itertools.compress(tokenizer.vocab, needed_V))}
    needed_V |= [piece.removeprefix("##") in characters for piece in tokenizer.vocab]
    ids = np.flatnonzero(needed_V)
    log.info(f"Keeping {len(ids):,} of {len(tokenizer):,} word pieces (config.model.trim_vocabulary).")
    return dataclasses.replace(tokenizer, vocab=tuple(tokenizer.vocab[number] for number in ids)), ids
