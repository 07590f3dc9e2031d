"""The official accuracy of VQA."""

import random

import pytest

from vlp_jax.metrics.vqa import accuracy, normalise, vote_scores


@pytest.mark.parametrize(
    ("answer", "normal"),
    [
        ("The Two Dogs.", "2 dogs"),
        ("none", "0"),
        ("eleven", "eleven"),
        ("t-shirt", "t shirt"),
        ("t-shirt - red", "tshirt red"),
        ("1,000 ft-lb", "1000 ftlb"),
        ("2.5", "2.5"),
        ("a.m.", "am"),
        ("10:30", "10:30"),
        ("dont know", "don't know"),
        ("couldnt've", "couldn't've"),
        ("its well", "its well"),
    ],
)
def test_answers_are_normalised(answer, normal):
    assert normalise(answer) == normal


def test_ten_voters_give_the_published_steps():
    assert [accuracy(agreeing, 10) for agreeing in range(11)] == [0, 0.3, 0.6, 0.9, *[1] * 7]


def official_accuracy(answer, votes):
    if len(set(votes)) > 1:
        answer, votes = normalise(answer), [normalise(vote) for vote in votes]
    others = [votes[:left_out] + votes[left_out + 1 :] for left_out in range(len(votes))]
    return sum(min(1, rest.count(answer) / 3) for rest in others) / len(votes)


@pytest.mark.parametrize("seed", range(5))
def test_any_answer_of_the_data_set_scores_its_official_accuracy(seed):
    rng = random.Random(seed)
    words = ["two", "2", "t-shirt", "t shirt", "the dog", "dog", "a", "none", "0", "cat"]
    questions = [rng.choices(rng.sample(words, rng.randint(1, 4)), k=rng.randint(10, 12)) for _ in range(40)]
    scores = vote_scores(questions)
    for answer in set().union(*scores):
        expected = [official_accuracy(answer, votes) for votes in questions]
        assert [known.get(answer, 0) for known in scores] == pytest.approx(expected)
