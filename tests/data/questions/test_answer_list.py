"""The files that say which answer each logit stands for."""

import json
import pickle
import random

import pytest

from vlp_jax.data.questions.answer_list import read_answer_list
from vlp_jax.errors import UserError

ANSWERS = ["yes", "2", "", "0", "Black and white", "café, 黑"]


@pytest.mark.parametrize("seed", range(5))
def test_every_form_gives_the_answers_in_the_order_of_their_numbers(tmp_path, seed):
    rng = random.Random(seed)
    answers = [*rng.sample(ANSWERS, len(ANSWERS)), "no"]
    numbered = rng.sample(list(enumerate(answers)), len(answers))
    contents = {"lines.txt": "\r\n".join([*answers, "", ""]).encode("utf-8-sig")}
    for name, value in (("list", answers), ("label2ans", dict(numbered)), ("ans2label", {a: n for n, a in numbered})):
        contents |= {f"{name}.json": json.dumps(value).encode(), f"{name}.pkl": pickle.dumps(value)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        assert read_answer_list(tmp_path / name) == tuple(answers), name


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"yes": 1, "no": 2}', "no answer with the number 0"),
        ("a.json", b'{"yes": 0, "no": 0}', "no answer with the number 1"),
        ("a.json", b'["yes", ["no"]]', "answer 1 is neither"),
        ("a.json", b"3", "holds no answers"),
        ("a.txt", b"\n", "holds no answers"),
        ("a.txt", b"yes\nno\nyes", "'yes' as answer 0 and as 2"),
        ("a.pkl", pickle.dumps(random.Random), "nothing was run"),
    ],
)
def test_a_faulty_list_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_answer_list(tmp_path / name)
