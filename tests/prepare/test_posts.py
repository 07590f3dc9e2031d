import csv
import json
import pickle

import numpy as np
import pytest

from vlp_jax import cli
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.data.posts.post import Span
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare import regions
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.images import read_image


@pytest.fixture
def prepare(tmp_path, tiny_detr):
    def run(source, *options, out="out", detector=tiny_detr):
        detecting = ["--detector", str(detector), "--size", "64"] if detector else []
        return cli.main(["prepare", str(tmp_path / source), "--out", str(tmp_path / out), *detecting, *options])

    return run


@pytest.fixture
def photos(tmp_path, picture):
    def write(*names):
        (tmp_path / "images").mkdir()
        for seed, name in enumerate(names):
            picture(seed).save(tmp_path / "images" / name)
        return tmp_path / "images"

    return write


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_mvsa_single_gets_regions_by_id_and_keeps_posts_without_a_photo(prepare, photos, tmp_path, capsys):
    images = photos("1.jpg", "3.jpg", "4.jpg", "5.jpg")
    (images / "3.jpg").write_text("<html>")
    for split, ids in {"train": [1, 2, 3], "dev": [4], "test": [5]}.items():
        records = [{"id": str(n), "text": f"Day #{n}", "emotion_label": (n - 1) % 3} for n in ids]
        (tmp_path / f"{split}.json").write_text(json.dumps(records))
    assert prepare(".") == 0

    posts = open_posts(str(tmp_path / "out"))
    train = pickle.loads(pickle.dumps(posts.split("train")))
    assert posts.splits == ["train", "val", "test"]
    assert [(post.name, post.sentiment) for post in train] == [("1", 2), ("2", 1), ("3", 0)]
    assert train.region_counts.tolist() == [10, 0, 0]  # all that the tiny detector has
    assert (posts.features.settings["min_bb"], posts.features.settings["max_bb"]) == (35, 35)
    (expected,) = Detector.from_features(posts.features).regions([read_image(images / "1.jpg", 64)])
    np.testing.assert_allclose(train.regions(0).features_RD, expected.features_RD, rtol=2**-10)
    np.testing.assert_allclose(train.regions(0).class_probs_RC, expected.class_probs_RC, rtol=2**-10)
    with (tmp_path / "out" / "skipped.csv").open(encoding="utf-8-sig") as file:
        assert [row["image"] for row in csv.DictReader(file)] == ["2", "3"]
    printed = " ".join(capsys.readouterr().out.split())
    assert "train 3 posts, 2 without an image" in printed and "mabsa_pretrain" in printed


def test_twitter_json_keeps_every_label_and_may_share_a_photo(prepare, photos, tmp_path, capsys):
    photos("a.jpg", "b.jpg")
    post = {
        "words": ["Oslo", "is", "lovely"],
        "aspects": [{"from": 0, "to": 1, "polarity": "POS", "term": ["Oslo"]}],
        "opinions": [{"from": 2, "to": 3}],
        "anp": "calm_sea",
    }
    (tmp_path / "train.json").write_text(json.dumps([post | {"image_id": name} for name in ("a.jpg", "", "a.jpg")]))
    (tmp_path / "dev.json").write_text(json.dumps([post | {"image_id": name} for name in ("b.jpg", "a.jpg")]))
    assert prepare(".", "--max-bb", "3") == 0

    posts = open_posts(str(tmp_path / "out"))
    train, val = posts.split("train"), posts.split("val")
    assert (train.region_counts.tolist(), val.region_counts.tolist()) == ([4, 4, 0], [4, 4])
    assert {(p.aspects, p.opinions, p.pair) for p in train} == {((Span(0, 1, "POS"),), (Span(2, 3),), "calm sea")}
    np.testing.assert_allclose(train.regions(1).features_RD, val.regions(1).features_RD, rtol=2**-10)
    assert not np.allclose(val.regions(0).features_RD, val.regions(1).features_RD)
    assert "mabsa_finetune" in capsys.readouterr().out


def test_a_photo_found_damaged_during_detection_costs_no_post(prepare, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "_TINY_SET", 0)
    (photos("a.png", "b.png", "c.png") / "b.png").write_text("")
    names = ["a.png", None, "b.png", "c.png"]
    write_lines(tmp_path / "posts.jsonl", [{"tweet": "Hi", "image": name, "split": "test"} for name in names])
    assert prepare("posts.jsonl", "--max-bb", "1") == 0
    assert open_posts(str(tmp_path / "out")).split("test").region_counts.tolist() == [2, 0, 0, 2]


def test_a_table_without_images_needs_no_detector_and_gets_splits(prepare, tmp_path):
    rows = "".join(f"{n};Tea number {n};Positive\r\n" for n in range(10))
    (tmp_path / "posts.csv").write_text("My posts\r\nID;Text;Sentiment\r\n" + rows, encoding="utf-8-sig")
    assert prepare("posts.csv", detector=tmp_path / "absent") == 0
    posts = open_posts(str(tmp_path / "out"))
    assert posts.features is None
    assert {name: len(posts.split(name)) for name in posts.splits} == {"train": 8, "val": 1, "test": 1}
    assert {post.name for name in posts.splits for post in posts.split(name)} == set(map(str, range(10)))


def test_own_features_give_at_most_36_regions(prepare, tmp_path):
    (tmp_path / "npz").mkdir()
    for name, count in {"a": 50, "b": 5}.items():
        arrays = {"features": np.ones((count, 7)), "boxes": np.tile([0, 0, 1, 1.0], (count, 1))}
        np.savez(tmp_path / "npz" / name, **arrays)
    names = ["a.jpg", "b.jpg", "c.jpg", None]
    write_lines(tmp_path / "posts.jsonl", [{"tweet": "Hi", "image": name, "split": "test"} for name in names])
    assert prepare("posts.jsonl", "--features", str(tmp_path / "npz"), detector=None) == 0
    test = open_posts(str(tmp_path / "out")).split("test")
    assert test.region_counts.tolist() == [36, 5, 0, 0]
    assert test.regions(0).features_RD.shape == (36, 7)


def test_few_boxes_may_be_asked_for_with_no_other_option_for_the_detector(prepare, photos, tmp_path, capsys):
    photos("a.jpg")
    write_lines(tmp_path / "posts.jsonl", [{"tweet": "Hi", "image": "a.jpg"}])
    assert prepare("posts.jsonl", "--max-bb", "3", "--dry-run", detector=None) == 0
    assert "1 posts in train" in capsys.readouterr().out


def test_posts_whose_photos_are_all_absent_need_no_images(prepare, tmp_path, capsys):
    write_lines(tmp_path / "posts.jsonl", [{"tweet": "No photo"}, {"tweet": "Hi", "image": "a.jpg"}])
    assert prepare("posts.jsonl") == 2
    error = capsys.readouterr().err
    assert "the first is a.jpg (file not found)" in error and "--no-images" in error
    assert [path.name for path in tmp_path.iterdir()] == ["posts.jsonl"]
    assert prepare("posts.jsonl", "--no-images") == 0
    assert open_posts(str(tmp_path / "out")).features is None


def test_kind_decides_where_the_fields_do_not(prepare, photos, tmp_path):
    photos("a.jpg")
    (tmp_path / "table.csv").write_text("image,text\na.jpg,A dog\n")
    assert prepare("table.csv", "--max-bb", "1", "--min-bb", "1", out="captions") == 0
    with pytest.raises(UserError, match="--kind posts"):
        open_posts(str(tmp_path / "captions"))
    assert prepare("table.csv", "--kind", "posts") == 0
    assert open_posts(str(tmp_path / "out")).split("train").post(0).words == ("A", "dog")
    assert list(Dataset(tmp_path / "out").split("train").captions()) == [("a.jpg#0", "A dog")]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"words": ["Hi"], "id": 7, "aspects": [{"from": 0, "to": 2}]}, [], "posts.jsonl, line 1: post 7: aspects"),
        ({"tweet": "Hi", "split": "fold1"}, [], "line 1: the split is 'fold1'"),
        ({"tweet": "Hi", "snap": "a.jpg"}, ["--images", "."], "--image-column"),
        ({"tweet": "Hi"}, ["--no-images", "--kind", "captions"], "--no-images does not go with"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(prepare, tmp_path, capsys, record, options, message):
    write_lines(tmp_path / "posts.jsonl", [record])
    assert prepare("posts.jsonl", *options) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["posts.jsonl"]
