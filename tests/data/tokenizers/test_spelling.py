"""A captioner's words become a sentence, as its training captions are written."""

import dataclasses
import random
import types

import pytest

from tests.data.test_scripts import ENGLISH
from tests.made_up_encoders import byte_level, saved, unigram
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.errors import UserError
from vlp_jax.metrics.words import scored_words
from vlp_jax.recipes.oscar.inputs import for_writing
from vlp_jax.weights.convert import load_tokenizer

CAPTIONS = {
    "english": ["A dog in New York.", "Two men in new shoes hold an iPhone.", "Anna's dog barks. It is in St. Louis."],
    "french": ["Élodie mange une crêpe à Paris !", "L'enfant d'Élodie a un « œuf » doré.", "À la plage, il court."],
    "german": [
        "Ein Mädchen läuft über die Straße.",
        "Zwei Vögel essen Brot.",
        "Das Essen ist warm.",
        "Er mag das Essen.",
    ],
    "russian": ["Собака бежит по Москве.", "Ёжик и Юрий идут в ГУМ.", "Зимой ёжик спит."],
    "chinese": ["一只红色的狗\uff0c在雪地里跑。", "穿着T恤的2个男孩说“你好”。"],
    "hindi": ["कुत्ता बर्फ में दौड़ता है।", "बिल्ली पेड़ पर बैठी थी।"],
    "thai": ["สุนัขสีน้ำตาลกำลังวิ่ง และเด็กกำลังเล่น", "แมวนั่งอยู่ใต้ต้นไม้"],
    "georgian": ["ძაღლი დარბის.", "კატა ზის."],
}
FLICKR = [
    "A dog runs through the snow .",
    "a man in a red shirt is in the water",
    "A girl 's dog does n't swim in the water , but runs .",
    'A boy ( in blue ) holds a sign that says " Stop " !',
    "TWO DOGS IN THE SNOW .",
    "José sits in a café in Paris .",
]


def learnt(texts, tokenizer=ENGLISH):
    return for_writing(tokenizer, [types.SimpleNamespace(texts=lambda _: texts)], learnt_spacing=True)


def written(tokenizer, text, cut=False):
    return tokenizer.spelling.sentence(tokenizer.decode(tokenizer.encoder()([text])[0]), cut=cut)


@pytest.mark.parametrize("make", [None, byte_level, unigram])
@pytest.mark.parametrize("language", CAPTIONS)
def test_the_training_captions_are_written_back(language, make, tmp_path):
    texts = CAPTIONS[language]
    learnt(texts, saved(make(texts), tmp_path / "hub") if make else learn_word_pieces(texts)).save(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path))
    assert [written(tokenizer, text) for text in texts] == texts


@pytest.mark.parametrize("make", [None, byte_level, unigram])
def test_tokenised_captions_get_normal_punctuation(make, tmp_path):
    tokenizer = learnt(FLICKR, saved(make(FLICKR), tmp_path) if make else ENGLISH)
    assert [written(tokenizer, text) for text in FLICKR[:4]] == [
        "A dog runs through the snow.",
        "A man in a red shirt is in the water.",
        "A girl's dog doesn't swim in the water, but runs.",
        'A boy (in blue) holds a sign that says "Stop"!',
    ]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("two dogs in a cafe in paris ,", "Two dogs in a café in Paris."),
        ("jose runs . .", "José runs."),
        (". a dog", "A dog."),
        (".", ""),
    ],
)
def test_new_sentences_get_the_names_and_accents(words, expected):
    assert written(learnt(FLICKR), words) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("a dog runs through the snow with a red", "A dog runs through the snow."),
        ("a dog runs through the snow . a man in the water is", "A dog runs through the snow."),
        ("a man is in the water", "A man is in the water."),
        ("a man in a red shirt holds a", "A man in a red shirt holds a…"),
    ],
)
def test_a_caption_that_was_cut_loses_its_loose_end(words, expected):
    assert written(learnt(FLICKR), words, cut=True) == expected


def test_a_cased_model_keeps_a_name_that_only_ever_began_a_caption(tmp_path):
    texts = ["Anna läuft.", "Ein Hund sieht zu."]
    assert written(learnt(texts, saved(unigram(texts), tmp_path)), "Ein Hund sieht Anna") == "Ein Hund sieht Anna."


def test_captions_without_stops_get_none():
    assert written(learnt(["a red dog", "a blue cat"]), "a red cat") == "A red cat"


def test_spelling_changes_no_scored_word():
    rng, tokenizer = random.Random(0), learnt(FLICKR[:-1])
    words = [*" ".join(FLICKR[:2]).split(), ",", "!", "'s", "(", ")"]
    for _ in range(300):
        text = tokenizer.decode(tokenizer.encoder()([" ".join(["dog", *rng.choices(words, k=6), "snow"])])[0])
        sentence = tokenizer.spelling.sentence(text)
        assert [c for c in sentence.lower() if c.isalpha()] == [c for c in text if c.isalpha()]
    for text in FLICKR:
        plain = tokenizer.decode(tokenizer.encoder()([text])[0])
        assert scored_words(tokenizer.spelling.sentence(plain)) == scored_words(plain)


def test_it_leaves_the_fingerprint_and_is_checked_when_read(tmp_path):
    tokenizer = learnt(FLICKR)
    assert tokenizer.fingerprint == ENGLISH.fingerprint
    dataclasses.replace(tokenizer, spelling=dataclasses.replace(tokenizer.spelling, forms=3)).save(tmp_path)
    with pytest.raises(UserError, match="spelling is damaged"):
        load_tokenizer(str(tmp_path))
