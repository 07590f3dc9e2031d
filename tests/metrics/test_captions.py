import itertools
import math
import random
from collections import defaultdict

import pytest

from vlp_jax.metrics.captions import METRICS, Frequencies, bleu, caption_scores, cider, rouge_l


def sentences(rng, count, shortest=0, longest=8):
    return [" ".join(rng.choices("abcdefg", k=rng.randint(shortest, longest))) for _ in range(count)]


def test_bleu_clips_to_the_count_in_any_one_reference():
    assert bleu(["a a a b"], [["a a c d", "a b c d"]])[:2] == pytest.approx([3 / 4, math.sqrt(3 / 4 * 2 / 3)])


def test_bleu_takes_the_closest_length_and_the_shorter_of_two():
    assert bleu(["a b c"], [["a b c d", "a"]])[0] == pytest.approx(math.exp(1 - 4 / 3))
    assert bleu(["a b c"], [["a b c d", "a b"]])[0] == pytest.approx(1)


def test_bleu_pools_counts_over_images():
    assert bleu(["a b c", "x"], [["a b c"], ["y"]])[0] == pytest.approx(3 / 4)


def test_rouge_takes_precision_and_recall_from_different_references():
    assert rouge_l("a b c", ["a x b x c", "b"]) == pytest.approx(1)
    assert rouge_l("a b", ["a x b x"]) == pytest.approx(2.44 * 0.5 / (0.5 + 1.44))
    assert rouge_l("a b", ["x"]) == rouge_l("", ["x"]) == 0


def test_rouge_equals_a_search_of_all_subsequences():
    def subsequences(words):
        return {part for size in range(len(words) + 1) for part in itertools.combinations(words, size)}

    rng = random.Random(0)
    for _ in range(100):
        first, second = (text.split() for text in sentences(rng, 2, shortest=1))
        common = max(map(len, subsequences(first) & subsequences(second)))
        expected = 2.44 * common / (len(first) + 1.44 * len(second))
        assert rouge_l(" ".join(first), [" ".join(second)]) == pytest.approx(expected)


def test_frequencies_count_images_not_occurrences():
    frequencies = Frequencies.of(iter([["a a", "a b"], ["a"], [""]]))
    assert frequencies == Frequencies({("a",): 2, ("b",): 1, ("a", "a"): 1, ("a", "b"): 1}, 3)


def test_cider_by_hand():
    penalty = math.exp(-1 / 72)
    scores = cider(["a b", "a", "a a", "c", ""], ["a b"], Frequencies({}, 2))
    assert scores == pytest.approx([5, 2.5 * penalty / math.sqrt(2), 2.5 / math.sqrt(8), 0, 0])


def test_cider_ignores_a_word_that_every_image_has():
    assert cider(["a", "b"], ["a b"], Frequencies({("a",): 2}, 2)) == pytest.approx([0, 2.5 * math.exp(-1 / 72)])


def test_cider_leaves_the_counts_alone():
    counts = defaultdict(float, {("a",): 2.0})
    cider(["a b c"], ["a d"], Frequencies(counts, 3))
    assert counts == {("a",): 2.0}


@pytest.mark.parametrize("seed", range(5))
def test_cider_of_many_is_the_mean_over_references_of_each_alone(seed):
    rng = random.Random(seed)
    frequencies = Frequencies.of(sentences(rng, 2) for _ in range(20))
    candidates, references = sentences(rng, 6), sentences(rng, 3)
    alone = [[cider([text], [other], frequencies)[0] for other in references] for text in candidates]
    assert cider(candidates, references, frequencies) == pytest.approx([sum(row) / len(row) for row in alone])
    assert all(0 <= score <= 10 + 1e-9 for row in alone for score in row)


def test_captions_that_differ_only_in_case_and_punctuation_score_in_full():
    scores = caption_scores(["A dog runs, fast.", "Two cats sit here!"], [["a dog runs fast"], ["two cats sit here ."]])
    assert list(scores) == ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr", "chance_CIDEr"]
    assert list(scores.values()) == pytest.approx([1, 1, 1, 1, 1, 10, 0])


@pytest.mark.parametrize("seed", range(5))
def test_scores_ignore_the_order_of_images_and_references(seed):
    rng = random.Random(seed)
    candidates, references = sentences(rng, 10), [sentences(rng, rng.randint(1, 4)) for _ in range(10)]
    backwards = caption_scores(candidates[::-1], [texts[::-1] for texts in references[::-1]])
    forwards = caption_scores(candidates, references)
    assert [forwards[name] for name in METRICS] == pytest.approx([backwards[name] for name in METRICS])


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("candidate", ["", "...", "a dog"])
@pytest.mark.parametrize("references", [[""], ["", "a dog"], ["a dog"]])
def test_empty_text_and_a_single_image_score_finitely(candidate, references, images):
    scores = caption_scores([candidate] * images, [references] * images)
    assert all(0 <= score <= 1 for score in scores.values())
    assert scores["CIDEr"] == 0


def test_every_candidate_needs_its_references():
    with pytest.raises(ValueError, match="shorter"):
        caption_scores(["a", "b"], [["a"]])


def test_a_nearly_right_chinese_caption_scores_between():
    references = [["一只红色的狗在跑"], ["两个男孩踢足球"]]
    assert 2 < caption_scores(["一只蓝色的狗在跑", "两个女孩踢足球"], references)["CIDEr"] < 9


def test_one_caption_for_all_images_scores_its_chance_level():
    references = [["a dog runs"], ["a cat sits"], ["a dog sits"], ["two birds fly"]]
    captions = ["a dog sits"] * 4
    scores = caption_scores(captions, references)
    assert scores["chance_CIDEr"] == pytest.approx(scores["CIDEr"])
    assert scores["chance_CIDEr"] > 1
