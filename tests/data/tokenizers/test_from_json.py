"""Any tokenizer.json is taken as it is."""

import json
import pickle
import random

import pytest
import tokenizers

from tests.made_up_encoders import byte_level, saved, unigram
from vlp_jax.data.idioms.idiom import Context, tokenised
from vlp_jax.data.tokenizers.from_json import JsonTokenizer
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import ModelCard, read_card

TEXTS = ["A dog runs through the snow .", "It made me see red.", "Ein Mädchen läuft.", "Собака бежит", "一只狗在跑。"]
BERTS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "!", "[", "]", "a", "A", "dog", "##s", "hot", "狗", "猫", "##猫")
KINDS = pytest.mark.parametrize("make", [byte_level, unigram])


def berts(**options):
    engine = tokenizers.Tokenizer(tokenizers.models.WordPiece({p: n for n, p in enumerate(BERTS)}, unk_token="[UNK]"))
    engine.normalizer = tokenizers.normalizers.BertNormalizer(**options)
    engine.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    engine.add_special_tokens(list(BERTS[:5]))
    return engine


def ids_of(engine, texts):
    return [engine.encode(text, add_special_tokens=False).ids for text in texts]


@KINDS
def test_it_gives_the_librarys_ids_without_padding_or_truncation(make, tmp_path):
    engine = make(TEXTS)
    expected = ids_of(engine, TEXTS)
    engine.enable_truncation(3)
    engine.enable_padding(length=40)
    tokenizer = saved(engine, tmp_path)
    assert tokenizer.encoder()(TEXTS) == expected
    assert list(map(tokenizer.decode, expected)) == TEXTS
    assert (tokenizer.cls_id, tokenizer.pad_id, tokenizer.sep_id, tokenizer.mask_id) == (0, 1, 2, len(tokenizer) - 1)
    assert tokenizer.ordinary_ids == range(4, len(tokenizer) - 1)


@KINDS
def test_special_tokens_in_a_text_stay_text(make, tmp_path):
    tokenizer, text = saved(make(TEXTS), tmp_path), "<s> a <mask> dog</s><pad> <unk>"
    (ids,) = tokenizer.encoder()([text])
    assert tokenizer.special_ids.isdisjoint(ids)
    assert tokenizer.decode(ids) == text


@KINDS
def test_a_models_card_and_a_pickle_keep_it(make, tmp_path):
    tokenizer = saved(make(TEXTS), tmp_path / "hub")
    ModelCard("bert", {}, tokenizer, None).save(tmp_path)
    for again in (read_card(tmp_path).word_pieces, pickle.loads(pickle.dumps(tokenizer))):
        assert again.fingerprint == tokenizer.fingerprint
        assert again.encoder()(TEXTS) == tokenizer.encoder()(TEXTS)
    assert saved(make(TEXTS[1:]), tmp_path / "other").fingerprint != tokenizer.fingerprint


@pytest.mark.parametrize("make", [byte_level, unigram, lambda _: berts(handle_chinese_chars=False)])
def test_trimming_keeps_the_pieces_of_the_texts_that_it_was_for(make, tmp_path):
    rng = random.Random(0)
    texts = [" ".join("".join(rng.choices("adogs狗猫", k=rng.randint(1, 6))) for _ in range(4)) for _ in range(60)]
    tokenizer = saved(make(texts), tmp_path)
    for _ in range(10):
        some = rng.sample(texts, 3)
        before = tokenizer.encoder()(some)
        smaller, former_ids = tokenizer.trimmed({number for ids in before for number in ids})
        assert len(smaller) == len(former_ids) < len(tokenizer)
        assert [[former_ids[number] for number in ids] for ids in smaller.encoder()(some)] == before
        assert former_ids[smaller.mask_id] == tokenizer.mask_id
        library = tokenizers.Tokenizer.from_str(smaller.definition)
        assert library.encode("a").ids == [smaller.cls_id, *smaller.encoder()(["a"])[0], smaller.sep_id]


def test_robertas_older_files_give_the_same_ids(tmp_path):
    engine = byte_level(TEXTS)
    engine.model.save(str(tmp_path))
    (tmp_path / "vocab.json").write_text(json.dumps(engine.get_vocab()))
    assert load_tokenizer(str(tmp_path)).encoder()(TEXTS) == ids_of(engine, TEXTS)


@pytest.mark.parametrize("lowercase", [True, False])
def test_plain_berts_file_is_the_wordpiece_that_it_always_was(lowercase, tmp_path):
    assert saved(berts(lowercase=lowercase), tmp_path).fingerprint == WordPiece(BERTS, lowercase).fingerprint


def test_a_file_that_departs_from_bert_wins_over_the_vocabulary_beside_it(tmp_path):
    WordPiece(BERTS, lowercase=True).save(tmp_path)
    engine, texts = berts(handle_chinese_chars=False), ["狗猫", "a hotdog"]
    engine.add_tokens(["hotdog"])
    assert saved(engine, tmp_path).encoder()(texts) == ids_of(engine, texts) == [[13, 15], [8, 16]]
    assert isinstance(load_tokenizer(str(tmp_path / "vocab.txt")), WordPiece)
    (tmp_path / "tokenizer.json").rename(tmp_path / "mine.json")
    assert isinstance(load_tokenizer(str(tmp_path / "mine.json")), JsonTokenizer)


def test_a_damaged_file_and_one_without_a_mask_are_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(UserError, match=r"tokenizer\.json is damaged"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text(unigram(TEXTS).to_str().replace("<mask>", "<blank>"))
    with pytest.raises(UserError, match=r"has no mask token.*mask_token in tokenizer_config"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"mask_token": {"content": "<blank>"}}')
    assert load_tokenizer(str(tmp_path)).specials.mask == "<blank>"


@KINDS
def test_an_idiom_in_its_passage_has_the_pieces_of_the_whole_text(make, tmp_path):
    tokenizer = saved(make(TEXTS), tmp_path)
    (use,) = tokenised([(0, Context("key", "It made me ", "see red", "."))], tokenizer)
    assert [[*use.left, *use.span, *use.right]] == tokenizer.encoder()(["It made me see red."])
    assert list(map(tokenizer.piece_text, use.span)) == ["see", "red"]
