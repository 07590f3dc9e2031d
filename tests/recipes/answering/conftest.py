import functools

import numpy as np
import pytest

from vlp_jax.data.questions.kind import KIND
from vlp_jax.data.questions.question import Question, stored_questions
from vlp_jax.data.regions import FeatureInfo, Regions


@pytest.fixture(scope="session")
def write_questions(tmp_path_factory):
    """Writes a data set from each split's questions by picture. A picture's random regions follow from its name."""

    def write(splits):
        def regions(name):
            rng = np.random.default_rng(list(name.encode()))
            count = rng.integers(1, 5)
            boxes = np.sort(rng.random((count, 2, 2)), axis=1).reshape(count, 4)
            return Regions(rng.normal(size=(count, 12)), boxes, None, ("dog", "ball")[: count % 3])

        out = tmp_path_factory.mktemp("questions") / "set"
        stored = {
            split: [stored_questions(name, regions(name), questions) for name, questions in pictures.items()]
            for split, pictures in splits.items()
        }
        KIND.write(out, FeatureInfo("random", 12, 0), stored)
        return str(out)

    return write


@pytest.fixture(scope="session")
def make_questions(write_questions):
    """Writes random texts with the labels x, y and z. With `pairs`, each is about two pictures."""

    @functools.cache
    def make(pairs=False):
        rng, words = np.random.default_rng(0), ["a", "dog", "cat", "runs", "red", "ball", "near"]

        def split(name, count):
            pictures = {f"{name}{number}": [] for number in range(count)}
            for number in range(2 * count):
                first, second = rng.choice(list(pictures), 2, replace=False).tolist()
                text = " ".join(rng.choice(words, rng.integers(1, 9)))
                pictures[first].append(
                    Question(str(number), text, {"xyz"[number % 3]: 1}, "", second if pairs else None)
                )
            return pictures

        return write_questions({"train": split("train", 12), "val": split("val", 7)})

    return make
