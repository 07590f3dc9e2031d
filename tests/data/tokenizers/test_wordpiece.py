"""BERT's tokeniser and its files."""

import pytest

from vlp_jax.data.tokenizers.wordpiece import WordPiece, learn_word_pieces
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
    assert pieces(learn_word_pieces(["a dog", "the dog"], most_words=1), "Dog the") == ["dog", "t", "##h", "##e"]


@pytest.mark.hub
@pytest.mark.torch
@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "sentence-transformers/all-MiniLM-L6-v2"])
def test_real_vocabularies_give_the_ids_of_transformers(name, hub_model):
    import transformers

    texts = ["A naïve Dog's frisbee-catching, 3.5m up!", "北京 的 狗\truns\u00a0fast", ""]
    expected = transformers.AutoTokenizer.from_pretrained(hub_model(name))(texts, add_special_tokens=False)
    assert load_tokenizer(name).encoder()(texts) == expected["input_ids"]
