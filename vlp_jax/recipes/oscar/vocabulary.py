"""A vocabulary cut down to a data set, which makes the head and the word table of a small model much cheaper."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.errors import UserError


def trimmed(tokenizer: WordPiece, corpora: Sequence[Corpus]) -> tuple[WordPiece, np.ndarray]:
    """The new tokeniser, which cuts the training texts as the old one does, and the old ids of its pieces."""
    kept_V = np.array([piece.isascii() and len(piece.removeprefix("##")) == 1 for piece in tokenizer.vocab])
    kept_V[list(tokenizer.special_ids)] = True
    for corpus in corpora:
        if corpus.tokenizer_name is not None:
            raise UserError(f"{corpus.root} holds word pieces, not text. Set --config.model.trim_vocabulary=False.")
        pairs = corpus.pairs("train", tokenizer, 1)
        for read, lengths in ((pairs.pieces, pairs.caption_lengths), (pairs.tags, pairs.tag_lengths)):
            for number in range(len(lengths)):
                kept_V[read(number)] = True
    kept = np.flatnonzero(kept_V)
    log.info(f"Keeping {len(kept):,} of {len(tokenizer):,} word pieces (config.model.trim_vocabulary).")
    return dataclasses.replace(tokenizer, vocab=tuple(tokenizer.vocab[number] for number in kept)), kept
