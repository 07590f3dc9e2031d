import random

import pytest

from vlp_jax.metrics.words import scored_words, tokenize


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("A dog 's ball .", "a dog 's ball"),
        ("a t - shirt", "a t shirt"),
        ("it is n't -LRB- here -RRB-", "it is n't -lrb- here -rrb-"),
        ("THE CAT'S PAW DOESN'T MOVE", "the cat 's paw does n't move"),
        ("she shouldn't've", "she should n't 've"),
        ("a 'small' 'red' 'net'", "a small red net"),
        ("Cannot, a wannabe, a gotta-have", "can not a wannabe a gotta-have"),
        ("He said no. Bus No. 7 came first.", "he said no bus no. 7 came first"),
        ("John F. Kennedy at gate C. The end", "john f. kennedy at gate c the end"),
        ("AT&T or b&w", "at&t or b & w"),
        ("O'Hare's hors d'oeuvres", "o'hare 's hors d'oeuvres"),
        ("2 3/4 cups, 2¾ cups", "2\xa03/4 cups 2 3/4 cups"),
        ("Crème BRÛLÉE, cafe\u0301s.", "crème brûlée cafe\u0301s"),
        ("一只猫。 बिल्ली", "一只猫 。 बिल्ली"),
        ("dog🐶cat 👩\u200d🚀\ufe0f", "dog cat"),
        ("a\x00b\ud800c\xa0d\r\nskate\xadboard", "a b c d skateboard"),
        (" \t", ""),
        ("", ""),
    ],
)
def test_tokens(text, tokens):
    assert tokenize(text) == tokens


def test_any_text_gives_spaced_lower_case_tokens_and_keeps_its_letters():
    rng = random.Random(0)
    letters = [*"aAdnostyÉ猫07", "n't", "'s", "can", "not", "Mr", "http://"]
    pieces = letters + list("   ..''--,:;!?/&@<>_`\"“\u2019—…\n\t\x00\u0301🐱\udc00")
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        tokens = tokenize(text)
        assert tokens == " ".join(tokens.lower().split())
        assert not {".", "?", "!", ",", ":", ";", "-", "--", "...", "'", "''", "`", '"'} & set(tokens.split())
        assert list(filter(str.isalnum, tokens)) == list(filter(str.isalnum, text.lower()))


@pytest.mark.parametrize("unit", ["a", " ", ".", "a.", "a+", "a--", "1,", "<a", "o'", "n't", "http://.", "a@", "canno"])
def test_a_long_repetition_is_read_to_its_end(unit):
    assert tokenize(unit * (20_000 // len(unit)) + "zz").endswith("zz")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("一 只狗\uff0c跑。", "一 只 狗 跑"),
        ("犬がジャンプ、2回", "犬 が ジ ャ ン プ 2 回"),
        ("วิ่งอยู่", "วิ่ ง อ ยู่"),
        ("कुत्ता है।", "कुत्ता है"),
        ("¿Que\u0301 pasa?", "qué pasa"),
        ("می\u200cدود\u060c", "میدود"),
    ],
)
def test_the_words_that_are_scored(text, words):
    assert scored_words(text) == words


def test_english_is_tokenised_as_coco_does():
    rng, parts = random.Random(0), [*"abé19 .,'\"-!?(&“”\u2019—…°•£½🐶", "n't", "  "]
    for _ in range(2000):
        text = "".join(rng.choices(parts, k=rng.randint(0, 12)))
        assert scored_words(text) == tokenize(text)
