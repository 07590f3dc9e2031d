"""The table of data kinds, and what a further kind costs."""

import subprocess
import sys
import types

import numpy as np
import pytest

import vlp_jax
from vlp_jax.data import store
from vlp_jax.data.data_kind import RegionKind
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.paths import MediaFolder
from vlp_jax.data.kinds import KINDS, data_kinds, kind_named, stored_kind
from vlp_jax.data.store import Dataset, StoredExample
from vlp_jax.errors import UserError
from vlp_jax.prepare.options import Options


def test_each_kind_has_its_name_and_its_format_version():
    versions = {kind.name: kind.version for kind in data_kinds()}
    assert versions == {"captions": 1, "posts": 2, "clips": 3, "idioms": 4, "questions": 6}
    assert kind_named("captions").version_without_regions == 5 and store.NEWEST_VERSION == 6


@pytest.mark.parametrize("name", KINDS)
def test_a_demo_is_known_as_its_own_kind(name):
    kind = kind_named(name)
    dataset = Dataset(kind.locate(kind.demo))
    assert stored_kind(dataset) is kind and list(dataset.splits) == ["train", "val", "test"]


def test_the_options_can_be_listed_without_numpy():
    code = "import sys, vlp_jax.prepare.options; sys.exit('numpy' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("idioms", {"part": "0/2"}, "in one piece"),
        ("idioms", {"images": "photos"}, "has no images or clips"),
        ("idioms", {"frames": 3}, "has no images or clips"),
        ("clips", {"max_bb": 3}, "kept as frames"),
        ("clips", {"contexts": "a.txt"}, "Omit it, or --kind clips"),
        ("posts", {"no_images": True, "images": "photos"}, "--no-images does not go with"),
        ("captions", {"split_by": "clips"}, "does not seem to be about videos"),
    ],
)
def test_a_kind_refuses_the_options_of_others(kind, options, message):
    with pytest.raises(UserError, match=message):
        Options(**options).check(kind_named(kind))


class RiddleKind(RegionKind):
    """A picture with one question, whose answer is its only detail."""

    name = contents = "riddles"
    noun = "image"
    text_noun = "question"
    version = 7
    config = "vqa"

    def read(self, source, images):
        rows = [record.values for record in source.records]
        entries = [ImageEntry(row["image"], None, {row["image"]: row["question"]}, [row]) for row in rows]
        return Annotations(entries, MediaFolder(images))

    def example(self, entry, payload):
        return StoredExample(entry.name, payload, entry.captions, details=[entry.posts[0]["answer"]])

    def write_demo(self, out, path):
        raise NotImplementedError


def test_a_further_kind_is_a_class_a_row_and_a_version(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "riddles.kind", types.SimpleNamespace(KIND=RiddleKind()))
    monkeypatch.setitem(KINDS, "riddles", "riddles")
    monkeypatch.setattr(store, "NEWEST_VERSION", 7)
    for number in range(10):
        np.savez(tmp_path / str(number), features=np.full((1, 2), number), boxes=[[0, 0, 1.0, 1]])
    rows = [{"image": f"{number}.jpg", "question": "Which?", "answer": f"No. {number}"} for number in range(10)]
    dataset = Dataset(vlp_jax.prepare(rows, tmp_path / "out", kind="riddles", images=tmp_path, features=tmp_path))

    assert stored_kind(dataset).name == "riddles"
    answers = {listing.name: listing.details for split in dataset.splits.values() for listing in split.listings()}
    assert answers == {row["image"]: [row["answer"]] for row in rows}
    printed = " ".join(capsys.readouterr().out.split())
    assert "train 8 images 8 questions" in printed and "--config=vqa:small" in printed
