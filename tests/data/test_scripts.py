"""Text in any script is held, written back and scored rightly, or else refused."""

import dataclasses
import random
import string

import pytest

from vlp_jax.data.coverage import CHINESE, MULTILINGUAL, TextPurpose, coverage_fault, encoder_for, require_readable
from vlp_jax.data.tokenizers.spacing import learn_spacing, spaced_text
from vlp_jax.data.tokenizers.wordpiece import WordPiece, learn_word_pieces
from vlp_jax.errors import UserError
from vlp_jax.metrics.captions import caption_scores
from vlp_jax.recipes.oscar.inputs import with_lacking_characters
from vlp_jax.recipes.oscar.rewards import cider_rewards, frequencies_of
from vlp_jax.weights.convert import load_tokenizer

CAPTIONS = {
    "german": ["ein mädchen läuft über die straße.", "zwei vögel im „grünen“ u-bahn-hof, ganz müde."],
    "french": ["l\u2019enfant mange une crêpe à l\u2019école !", "qu'est-ce que c'est ? un « œuf » doré, déjà cuit."],
    "hindi": ["कुत्ता बर्फ में दौड़ता है।", "बिल्ली पेड़ पर बैठी थी।"],
    "korean": ["개가 눈 위를 달린다.", "고양이가 나무 밑에 있다."],
    "chinese": ["一只红色的狗\uff0c在雪地里跑。", "穿着t恤的2个男孩说“你好”。"],
    "japanese": ["犬が雪の中をジャンプしている。", "赤いバスが、駅の前に止まった。"],
    "thai": ["สุนัขสีน้ำตาลกำลังวิ่งอยู่บนหิมะ และเด็กกำลังเล่น", "แมวนั่งอยู่ใต้ต้นไม้" * 6],
    "english": ['a boy\'s t-shirt says "go home" (in red).', "they do not run 3.5 miles, or 1,000 feet."],
}
FOREIGN = [language for language in CAPTIONS if language != "english"]
SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
LETTERS = (*string.punctuation, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase))
ENGLISH = WordPiece((*SPECIALS, "[unused0]", "[unused1]", *LETTERS, "一", "的"), lowercase=True)


def written(tokenizer, texts):
    tokenizer = dataclasses.replace(tokenizer, spacing=learn_spacing(texts, tokenizer.words))
    return [tokenizer.decode(ids) for ids in tokenizer.encoder()(texts)]


@pytest.mark.parametrize("most_words", [0, 8000])
@pytest.mark.parametrize("language", CAPTIONS)
def test_a_learnt_vocabulary_writes_its_captions_back(language, most_words):
    texts = CAPTIONS[language]
    tokenizer = learn_word_pieces(texts, most_words)
    assert written(tokenizer, texts) == texts
    assert coverage_fault(tokenizer, texts * 9, TextPurpose.TRAINING, writes=True) is None


@pytest.mark.hub
@pytest.mark.parametrize("language", FOREIGN)
def test_the_encoder_that_is_named_writes_the_captions_back(language, hub_model):
    texts = CAPTIONS[language] * 3
    encoder = encoder_for(ENGLISH, texts)
    tokenizer = with_lacking_characters(load_tokenizer(hub_model(encoder)).suited_to(texts), texts)
    assert written(tokenizer, texts) == texts


def test_phrases_without_spaces_are_learnt_in_parts():
    animals, acts = ["สุนัข", "แมว", "ม้า"], ["กำลังวิ่ง", "กำลังนอน", "กำลังกิน"]
    unseen, *seen = [animal + act for animal in animals for act in acts]
    tokenizer = learn_word_pieces(seen)
    (ids,) = tokenizer.encoder()([unseen])
    assert tokenizer.decode(ids) == unseen
    assert len(ids) <= 4
    assert tokenizer == learn_word_pieces(seen[::-1])


def test_spacing_and_long_phrases_are_saved_and_change_no_older_tokeniser(tmp_path):
    texts = CAPTIONS["thai"] + CAPTIONS["french"]
    tokenizer = learn_word_pieces(texts)
    dataclasses.replace(tokenizer, spacing=learn_spacing(texts, tokenizer.words)).save(tmp_path)
    again = load_tokenizer(str(tmp_path))
    assert [again.decode(ids) for ids in again.encoder()(texts)] == texts
    older = dataclasses.replace(tokenizer, longest_word=100)
    assert older.encoder()([texts[1]]) == [[older.ids["[UNK]"]]]
    assert older.fingerprint != again.fingerprint == tokenizer.fingerprint


def test_spacing_never_changes_the_words():
    rng, parts = random.Random(0), [*"ab1狗の。,'\"-(    "]
    for _ in range(300):
        texts = ["".join(rng.choices(parts, k=rng.randint(0, 12))) for _ in range(3)]
        spacing = learn_spacing(texts[:2], ENGLISH.words)
        for words in map(ENGLISH.words, texts):
            assert ENGLISH.words(spaced_text(words, spacing)) == words


@pytest.mark.parametrize("language", FOREIGN)
def test_an_english_vocabulary_cannot_caption_another_language(language):
    assert coverage_fault(ENGLISH, CAPTIONS[language] * 3, TextPurpose.TRAINING, writes=True)


def test_lost_accents_matter_only_to_a_model_that_writes():
    texts = ["ein Mädchen läuft über die Brücke"] * 2
    assert "mädchen as madchen" in coverage_fault(ENGLISH, texts, TextPurpose.SCORING, writes=True)
    assert coverage_fault(ENGLISH, texts, TextPurpose.TRAINING) is None


def test_stray_emoji_and_loanwords_are_no_fault():
    texts = ["a dog in a café 🐶"] * 20 + ["josé eats 寿 at home", "a cat"]
    assert coverage_fault(ENGLISH, texts, TextPurpose.TRAINING, writes=True) is None


@pytest.mark.parametrize(
    ("text", "encoder"),
    [("一只红色的狗", CHINESE), ("犬が走る", MULTILINGUAL), ("über", MULTILINGUAL), ("ውሻ ይሮጣል", "")],
)
def test_the_encoder_follows_the_script(text, encoder):
    assert encoder_for(ENGLISH, [text]) == encoder


def test_only_a_vocabulary_of_the_right_script_gains_characters():
    curly = ["a dog\u2019s ball"] * 2
    assert written(with_lacking_characters(ENGLISH, curly), curly) == curly
    assert with_lacking_characters(ENGLISH, ["狗猫"] * 9) == ENGLISH


def test_unreadable_queries_are_refused_unless_they_are_strays(messages):
    def check(texts):
        require_readable(ENGLISH, texts, ENGLISH.encoder()(texts), "MODEL")

    check(["a dog 🐶", "a 狗 in the snow", ""])
    assert not messages.text
    with pytest.raises(UserError, match=f"MODEL cannot read '一只红色的狗'.*{CHINESE}"):
        check(["一只红色的狗"])
    with pytest.raises(UserError, match="cannot read '🐶'"):
        check(["a dog", "🐶"])
    check(["a dog"] * 20 + ["狗"])
    assert "cannot read '狗'" in messages.text


@pytest.mark.parametrize("language", CAPTIONS)
def test_right_captions_score_in_full_and_others_do_not(language):
    texts = CAPTIONS[language]
    references = [[text] for text in texts]
    scores = caption_scores(texts, references)
    assert scores.pop("chance_CIDEr") == 0
    assert list(scores.values()) == pytest.approx([1, 1, 1, 1, 1, 10])
    for style in ("normalised", "2021", "2020"):
        found = cider_rewards(
            [texts, texts], references, style, None if style == "2020" else frequencies_of(references)
        )
        assert found.diagonal() == pytest.approx([10, 10])
