"""The splits of a data set of questions, and what is written of it."""

import random
import shutil

import numpy as np
import pytest

import vlp_jax
from tests.made_up_clip import write_siglip
from vlp_jax import cli
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.store import Dataset
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.prepare.grid import GridDetector

TOKENIZER = learn_word_pieces(["what is it"] * 2)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    """The features of the pictures 0 to 99 are their numbers, but 99 is a copy of 0."""
    folder = tmp_path_factory.mktemp("npz")
    for number in range(100):
        np.savez(folder / str(number), features=np.full((1, 2), number % 99), boxes=[[0, 0, 1.0, 1]])
    return folder


def printed(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def asked(picture, text, split=None, **fields):
    return {"image": f"{picture}.jpg", "question": text, "answer": "x", "split": split} | fields


def members(rows, features, key):
    """The keys of each split's questions."""
    found = vlp_jax.prepare(rows, dry_run=True, features=features, val_fraction=0.2)
    assert len(found["rows"]) == len(rows)
    return {split: {key(row) for row in found["rows"] if row["split"] == split} for split in found["splits"]}


def content(name):
    return int(name.removesuffix(".jpg")) % 99


@pytest.mark.parametrize("seed", range(3))
def test_a_source_without_splits_is_drawn_by_picture_in_any_order(features, seed):
    rng = random.Random(seed)
    pairs = [(0, 1), (99, 2), *((rng.randrange(100), rng.randrange(100)) for _ in range(30))]
    rows = [asked(first, text, image2=f"{second}.jpg") for first, second in pairs for text in ("A?", "B?")]

    def pictures(rows):
        return members(rows, features, lambda row: (content(row["name"]), content(row["second_image"])))

    splits = pictures(rows)
    shown = [{picture for pair in split for picture in pair} for split in splits.values()]
    assert len(shown) == 3 and sum(map(len, shown)) == len(set().union(*shown))
    assert pictures(rng.sample(rows, len(rows))) == splits


@pytest.mark.parametrize("apart", [0, 1])
def test_pairs_that_link_nearly_all_pictures_are_drawn_by_question(features, capsys, apart):
    pairs = [(number, number + 1) for number in range(40)] + [(70, 71)] * apart
    rows = [asked(a, "Alike?", image2=f"{b}.jpg") for pair in pairs for a, b in (pair, pair[::-1])]
    splits = members(rows, features, lambda row: frozenset((row["name"], row["second_image"])))
    assert len(splits) == 3 and len(splits["val"]) == 8 and sum(map(len, splits.values())) == len(pairs)
    assert "say little about new pictures" in printed(capsys)


@pytest.mark.parametrize(("text", "noun"), [("", "labelled pictures"), ("text", "texts")])
def test_what_has_labels_is_not_counted_as_questions(features, tmp_path, capsys, text, noun):
    table = tmp_path / "labels.csv"
    table.write_text(f"image,label,{text}\n" + "".join(f"{n}.jpg,{n % 2},{text and 'Hi'}\n" for n in range(1, 5)))
    command = ["prepare", str(table), "--features", str(features), "--val-fraction=0", "--test-fraction=0"]
    for flags, line in (["--dry-run"], f"4 {noun} in train"), (["--out", str(tmp_path / "out")], f"train 4 {noun}"):
        assert cli.main([*command, *flags]) == 0 and line in printed(capsys)


def test_validation_is_drawn_by_picture_if_the_test_split_is(features, capsys):
    rows = [asked(picture, text, "train" if picture < 40 else "test") for picture in range(50) for text in "ABC"]
    splits = members(rows, features, lambda row: row["name"])
    assert len(splits["val"]) == 8 and splits["val"].isdisjoint(splits["train"]) and "overlap" not in printed(capsys)


@pytest.mark.parametrize("repeats", [0, 2])
def test_validation_is_drawn_by_question_if_the_splits_share_pictures(features, capsys, repeats):
    rows = [asked(picture, text, "train") for picture in range(20) for text in ("A?", "a?", "B?", "C?", "D?")]
    rows += [asked(picture, "b?" if picture < repeats else "E?", "test") for picture in range(20)]
    splits = members(rows, features, lambda row: (row["name"], row["text"].lower()))
    assert splits["val"].isdisjoint(splits["train"] | splits["test"])
    assert {name for name, _ in splits["val"]} <= {name for name, _ in splits["train"]}
    output = printed(capsys)
    assert ("overlap" in output) == ("2 of the 20 questions in test" in output) == bool(repeats)


def test_a_text_goes_with_its_unreadable_second_picture(features, tmp_path, capsys):
    folder = shutil.copytree(features, tmp_path / "npz")
    (folder / "61.npz").write_bytes(b"damaged")
    rows = [{"left": f"{n}.jpg", "right": f"{n + 1}.jpg", "text": "Hi", "label": n} for n in range(0, 90, 2)]
    corpus = open_corpus(str(vlp_jax.prepare(rows, tmp_path / "out", features=folder)))
    found = []
    for split in corpus.splits:
        pairs = corpus.pairs(split, TOKENIZER, 9)
        for first, label in zip(pairs.caption_images, pairs.labels(), strict=True):
            numbers = [int(pairs.regions(image).features_RD[0, 0]) for image in (first, label.second_image)]
            found.append((*numbers, label.scores))
    assert sorted(found) == [(n, n + 1, {str(n): 1}) for n in range(0, 90, 2) if n != 60]
    assert "61.jpg" in (tmp_path / "out/skipped.csv").read_text() and "uniter_classify" in printed(capsys)


def test_a_picture_in_two_splits_is_read_once_and_no_answer_becomes_a_tag(tmp_path, picture, monkeypatch, capsys):
    for number in range(4):
        picture(number).save(tmp_path / f"{number}.jpg")
    rows = [asked(number, "Which square?", "train", answer="triangle") for number in range(3)]
    rows += [asked(number, "Which diamond?", "test", answer="dog") for number in (3, 1, 0)]
    streamed = []
    stream = GridDetector.stream

    def counted(self, images):
        for number, regions in stream(self, images):
            streamed.append(number)
            yield number, regions

    monkeypatch.setattr(GridDetector, "stream", counted)
    (tmp_path / "model").mkdir()
    options = {"images": tmp_path, "detector": write_siglip(tmp_path / "model"), "val_fraction": 0}
    dataset = Dataset(vlp_jax.prepare(rows, tmp_path / "out", **options))
    train, test = dataset.split("train"), dataset.split("test")
    assert len(streamed) == 4 and [test.payload(1), test.payload(2)] == [train.payload(1), train.payload(0)]
    assert test.payload(0) not in map(train.payload, range(3)) and test.picture(2) == train.picture(0) != b""
    assert dataset.features.words == ["square"] and "uniter_vqa" in printed(capsys)
