"""Fits a vocabulary to a data set: to what a captioner has to write, and down to the pieces that it uses."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import Use, coverage_fault
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.errors import UserError, some


def with_lacking_characters(tokenizer: WordPiece, texts: Sequence[str]) -> WordPiece:
    """Put the few characters that the vocabulary lacks into BERT's unused places, so that a captioner can write them.

    Multilingual BERT, for one, has no curly apostrophe. A vocabulary of another script stays as it is, and is refused.
    """
    if coverage_fault(tokenizer, texts, Use.TRAINING, writes=True):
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
