"""A corpus's tokenised captions, and their masking."""

import pickle

import numpy as np
import pytest

from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.store import Dataset
from vlp_jax.data.texts import mask_words
from vlp_jax.data.tokenizers.wordpiece import WordPiece, learn_word_pieces
from vlp_jax.regiontext.packs import mask_regions

VOCAB = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "!", "[", "]", "mask", "cafe", "dog", "##s")
TOKENIZER = WordPiece(VOCAB, lowercase=True)


def test_the_index_holds_each_caption_for_each_tokeniser(make_dataset):
    corpus = open_corpus(make_dataset())
    split = Dataset(corpus.root).split("train")
    listings = list(split.listings())
    texts = [text for listing in listings for text in listing.captions.values()]
    assert list(corpus.texts("train")) == texts
    for tokenizer in (learn_word_pieces(texts), learn_word_pieces(texts, most_words=2)):
        pairs = pickle.loads(pickle.dumps(corpus.pairs("train", tokenizer, max_regions=4)))
        assert pairs.image_names() == [listing.name for listing in listings]
        assert list(pairs.captions()) == [caption for listing in listings for caption in listing.captions.items()]
        assert [pairs.pieces(i).tolist() for i in range(len(texts))] == tokenizer.encoder()(texts)
        assert pairs.caption_images.tolist() == [i // 2 for i in range(len(texts))]
        counts = [min(4, listing.payload_length) for listing in listings]
        assert pairs.region_counts.tolist() == [len(pairs.regions(i)) for i in range(len(split))] == counts


def test_chosen_words_are_masked_replaced_or_kept_80_10_10():
    original = np.full(40_000, -1)
    corrupted, positions = mask_words(original, 20_000, TOKENIZER, np.random.default_rng(0))
    assert len(set(positions)) == 20_000
    assert (np.delete(corrupted, positions) == -1).all()
    chosen = corrupted[positions]
    assert [np.mean(chosen == 4), np.mean(chosen > 4), np.mean(chosen == -1)] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.01
    )
    assert set(chosen) == {-1, 4, *range(5, len(VOCAB))}


def test_something_is_always_masked():
    rng = np.random.default_rng(0)
    corrupted, positions = mask_words(np.array([10, 11]), 0, TOKENIZER, rng)
    assert (corrupted.tolist(), positions.tolist()) == ([4, 11], [0])
    assert {tuple(mask_regions(3, 0, rng)) for _ in range(50)} == {(0,), (1,), (2,)}
