"""The answers and class labels that a prepared data set gives for its texts."""

import pickle

import numpy as np
import pytest

from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.kinds import kind_named
from vlp_jax.data.posts.post import Post, encode_posts, stored_posts
from vlp_jax.data.questions import demo
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.questions.question import Question, stored_questions
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.errors import UserError

TOKENIZER = learn_word_pieces(["what is it"] * 2)


def regions(content):
    return Regions(np.full((2, 4), content), np.zeros((2, 4)))


def written(folder, examples, kind="questions"):
    return str(kind_named(kind).write(folder, FeatureInfo("mine", 4, 0), {"train": examples}).root)


def training_pairs(path):
    return open_corpus(path).pairs("train", TOKENIZER, 9)


def test_labels_come_back_as_they_were_stored(tmp_path):
    questions = [
        Question("7", "what", {"a": 0.3, "b": 1.0}, "other"),
        Question("8", "is it", None, second_image="b.jpg"),
        Question("9", "it", {}),
    ]
    path = written(
        tmp_path, [stored_questions("b.jpg", regions(0), []), stored_questions("a.jpg", regions(1), questions)]
    )
    pairs = pickle.loads(pickle.dumps(training_pairs(path)))
    assert open_corpus(path).has_labels and list(pairs.captions()) == [("7", "what"), ("8", "is it"), ("9", "it")]
    assert list(pairs.labels()) == [Label({"a": 0.3, "b": 1.0}, "other"), Label(None, "", 0), Label({})]
    assert pairs.caption_images.tolist() == [1, 1, 1]


def test_the_fingerprint_changes_with_an_answer(tmp_path):
    paths = [
        written(tmp_path / answer, [stored_questions("a", regions(0), [Question("1", "what", {answer: 1.0})])])
        for answer in ("yes", "no")
    ]
    assert len({training_pairs(path).fingerprint for path in paths}) == 2


def test_a_lost_second_picture_is_named(tmp_path):
    path = written(tmp_path, [stored_questions("a", regions(0), [Question("1", "what", {}, second_image="b.jpg")])])
    with pytest.raises(UserError, match=r"about a and b\.jpg"):
        list(training_pairs(path).labels())


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_validation_split_keeps_the_two_pictures_of_a_text_together(tmp_path, seed):
    rng = np.random.default_rng(seed)
    seconds = {str(first): str(rng.integers(60)) for first in rng.choice(60, 20)}
    examples = []
    for name in map(str, range(60)):
        questions = [Question(name, "what", {name: 1.0}, second_image=seconds.get(name))]
        examples.append(stored_questions(name, regions(int(name)), questions))
    corpus = open_corpus(written(tmp_path, examples), held_out=0.3)
    assert corpus.has_labels
    found = {}
    for split in ("train", "val"):
        pairs = corpus.pairs(split, TOKENIZER, 9)
        names = pairs.image_names()
        for image, label in zip(pairs.caption_images, pairs.labels(), strict=True):
            assert label.scores == {names[image]: 1.0}
            if label.second_image is not None:
                found[names[image]] = names[label.second_image]
    assert found == seconds


@pytest.mark.parametrize("sentiments", [(2, None, 0), (None, None, None)])
def test_the_sentiments_of_posts_are_labels(tmp_path, sentiments):
    posts = [Post(str(number), ("it",), "a", sentiment=sentiment) for number, sentiment in enumerate(sentiments)]
    path = written(tmp_path, [stored_posts("a", regions(0), *encode_posts("a", posts))], kind="posts")
    assert open_corpus(path).has_labels == any(sentiments)
    if any(sentiments):
        assert [label.scores for label in training_pairs(path).labels()] == [{"positive": 1}, None, {"negative": 1}]


@pytest.mark.parametrize(("path", "answer_count"), [(demo.QUESTIONS, 10), (demo.LABELS, 3), (demo.PAIRS, 2)])
def test_a_demo_s_answers_need_the_picture(path, answer_count):
    corpus = open_corpus(path)
    pairs = corpus.pairs("test", TOKENIZER, 9)
    answers_by_text = {}
    for (_, text), label in zip(pairs.captions(), pairs.labels(), strict=True):
        answers_by_text.setdefault(text, set()).update(label.scores)
        assert (label.second_image is not None) == (path == demo.PAIRS)
    assert corpus.splits == ["train", "val", "test"] and pairs.tag_lengths.all()
    assert len(set().union(*answers_by_text.values())) == answer_count
    assert all(len(answers) > 1 for answers in answers_by_text.values())
