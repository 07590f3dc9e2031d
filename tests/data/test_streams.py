import collections
import dataclasses

import pytest

from vlp_jax.data.packing import PackShape, Rows
from vlp_jax.data.streams import Mixture, PackStream, Position, Source, source_at


@dataclasses.dataclass
class Numbers:
    size: int
    shape = PackShape(3, {"text": Rows(1, 10)})

    def __len__(self):
        return self.size

    def draw(self, examples, rng):
        return {"example": examples, "text": rng.integers(1, 6, len(examples))}

    def load(self, plan, rng):
        return {"examples": plan.drawn["example"].tolist(), "noise": rng.random()}


SOURCES = [Source("a", "big", Numbers(500), 6), Source("a", "tiny", Numbers(2), 1), Source("b", "big", Numbers(500), 3)]


@pytest.mark.parametrize("size", [1, 2, 383, 384, 385, 1000])
def test_each_epoch_has_each_example_once_in_a_new_order(size):
    mixture = Mixture([Source("a", "set", Numbers(size), 1)], 0, 1, Position(), 2 * size)
    seen = [example for number in range(len(mixture)) for example in mixture[number][0]["examples"]]
    first, second = seen[:size], seen[size : 2 * size]
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 3 or first != second


def test_first_epoch_spans_windows():
    stream = PackStream(Numbers(1000), "name", 0)
    cursors = list(stream.first_epoch())
    assert {cursor.window for cursor in cursors} == {0, 1, 2}
    assert sum(stream.plan(cursor).examples for cursor in cursors) == 1000


def test_sources_get_their_share_of_steps_in_any_order():
    drawn = [source_at(step, 0, SOURCES).name for step in range(4000)]
    shares = {name: count / 4000 for name, count in collections.Counter(drawn).items()}
    assert shares == pytest.approx({"a/big": 0.6, "a/tiny": 0.1, "b/big": 0.3}, abs=0.025)
    assert drawn[:50] == [source_at(step, 0, SOURCES[::-1]).name for step in range(50)]
    assert drawn[:50] != [source_at(step, 1, SOURCES).name for step in range(50)]


def test_packs_are_the_same_from_any_position_and_in_any_order():
    mixture = Mixture(SOURCES, 0, 3, Position(), 200)
    whole = [mixture[number] for number in range(len(mixture))]
    assert all(len({contents.source for _, contents in whole[i : i + 3]}) == 1 for i in range(0, 600, 3))
    for number in (599, 17, 17, 300):
        assert mixture[number] == whole[number]
    for step in (1, 77, 199):
        resumed = Mixture(SOURCES, 0, 3, whole[3 * step - 1][1].after, 200)
        assert [resumed[number] for number in range(len(resumed))] == whole[3 * step :]


def test_a_step_never_crosses_the_end_of_a_mined_sources_epoch():
    mixture = Mixture([Source("a", "set", Numbers(23), 1, mined=True)], 0, 5, Position(), 9)
    steps = [[mixture[5 * step + place] for place in range(5)] for step in range(9)]
    ends = next(number for number, step in enumerate(steps, 1) if step[-1][1].after.cursors["a/set"].epoch)
    packs = [pack for step in steps[:ends] for pack, _ in step]
    assert sorted(n for pack in packs if pack["noise"] for n in pack["examples"]) == list(range(23))
    assert not packs[-1]["noise"] and sum(step[0][1].examples for step in steps[:ends]) == 23
    assert steps[ends][0][0]["noise"]


def test_a_process_loads_only_its_own_packs_and_knows_the_whole_step(monkeypatch):
    whole = Mixture(SOURCES[:1], 0, 5, Position(), 40)
    loaded, load = [], Numbers.load
    expected = [[whole[5 * step + place] for place in (3, 4)] for step in range(40)]
    monkeypatch.setattr(Numbers, "load", lambda *arguments: loaded.append(1) or load(*arguments))
    own = Mixture(SOURCES[:1], 0, 5, Position(), 40, range(3, 6))
    found = [[own[3 * step + place] for place in range(3)] for step in range(40)]
    assert [step[:2] for step in found] == expected and not any(step[2][0]["noise"] for step in found)
    assert len(loaded) == 2 * 40 + 1  # and one to learn what an empty pack looks like
