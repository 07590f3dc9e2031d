"""The tokeniser, the index made with it, and masking."""

import pickle

import numpy as np
import pytest

from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.masking import mask_regions, mask_words
from vlp_jax.data.store import Dataset
from vlp_jax.data.tokenizers.wordpiece import WordPiece, learn_tokenizer
from vlp_jax.errors import UserError
from vlp_jax.weights.convert import load_tokenizer

VOCAB = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "!", "[", "]", "mask", "cafe", "dog", "##s", "\u2028")
TOKENIZER = WordPiece(VOCAB, lowercase=True)


def pieces(tokenizer, text):
    return [tokenizer.vocab[i] for i in tokenizer.encoder()([text])[0]]


def test_word_pieces_and_literal_special_tokens():
    assert pieces(TOKENIZER, "Dogs!  CAFÉ [MASK] cow") == ["dog", "##s", "!", "cafe", "[", "mask", "]", "[UNK]"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_vocabulary_reads_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "words.txt").write_bytes((newline.join(VOCAB) + 2 * newline).encode(encoding))
    assert load_tokenizer(str(tmp_path / "words.txt")) == TOKENIZER


def test_case_comes_from_the_options_and_else_from_the_vocabulary(tmp_path):
    WordPiece((*VOCAB, "Dog"), lowercase=True).save(tmp_path)
    assert pieces(load_tokenizer(str(tmp_path)), "Dog") == ["dog"]
    (tmp_path / "tokenizer_config.json").unlink()
    assert pieces(load_tokenizer(str(tmp_path)), "Dog") == ["Dog"]


def test_another_kind_of_vocabulary_is_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("<s>\n</s>\ndog\n")
    with pytest.raises(UserError, match=r"vocab.txt is not a BERT vocabulary: it lacks \[PAD\]"):
        load_tokenizer(str(tmp_path))


def test_a_learnt_vocabulary_spells_out_rare_words():
    assert pieces(learn_tokenizer(["a dog", "the dog"], most_words=1), "Dog the") == ["dog", "t", "##h", "##e"]


@pytest.mark.hub
@pytest.mark.torch
@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "sentence-transformers/all-MiniLM-L6-v2"])
def test_real_vocabularies_give_the_ids_of_transformers(name, hub_model):
    import transformers

    texts = ["A naïve Dog's frisbee-catching, 3.5m up!", "北京 的 狗\truns\u00a0fast", ""]
    expected = transformers.AutoTokenizer.from_pretrained(hub_model(name))(texts, add_special_tokens=False)
    assert load_tokenizer(name).encoder()(texts) == expected["input_ids"]


def test_the_index_holds_each_caption_for_each_tokeniser(make_dataset):
    corpus = open_corpus(make_dataset())
    split = Dataset(corpus.root).split("train")
    listings = list(split.listings())
    texts = [text for listing in listings for text in listing.captions.values()]
    assert list(corpus.texts("train")) == texts
    for tokenizer in (learn_tokenizer(texts), learn_tokenizer(texts, most_words=2)):
        pairs = pickle.loads(pickle.dumps(corpus.pairs("train", tokenizer, max_regions=4)))
        assert pairs.image_names() == [listing.name for listing in listings]
        assert list(pairs.captions()) == [caption for listing in listings for caption in listing.captions.items()]
        assert [pairs.pieces(i).tolist() for i in range(len(texts))] == tokenizer.encoder()(texts)
        assert pairs.caption_images.tolist() == [i // 2 for i in range(len(texts))]
        counts = [min(4, listing.region_count) for listing in listings]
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
