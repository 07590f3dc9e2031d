"""Plans of data sets: copies stay together, validation is drawn, and a resumed run notices changed inputs."""

import collections
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

import vlp_jax
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.paths import MediaFolder
from vlp_jax.data.kinds import kind_named
from vlp_jax.data.posts.post import Post, encode_posts
from vlp_jax.data.regions import Regions
from vlp_jax.data.splits import random_splits, validation_split
from vlp_jax.errors import UserError
from vlp_jax.prepare import build
from vlp_jax.prepare.input_files import file_copies
from vlp_jax.prepare.options import Options, Part, SplitSettings
from vlp_jax.prepare.plan import draw_entries, has_splits
from vlp_jax.prepare.regions import plan_annotations

FRACTIONS = {"val": 0.2, "test": 0.2}


def names_of(plan):
    return {split: sorted(entry.name for entry in entries) for split, entries in plan.splits.items()}


def split_of(plan):
    return {entry.name: split for split, entries in plan.splits.items() for entry in entries}


def save_features(path, value, save=np.savez):
    save(path, features=np.full((1, 2), float(value)), boxes=[[0, 0, 1.0, 1]])


@pytest.fixture
def planned(tmp_path):
    """Plans images 0.jpg, 1.jpg and so on, whose features have the given values and whose captions are all equal."""
    (tmp_path / "npz").mkdir()

    def plan(values, splits=None, **splitting):
        for number, value in enumerate(values):
            save_features(tmp_path / "npz" / f"{number}.npz", value, np.savez_compressed if number % 2 else np.savez)
        entries = [ImageEntry(f"{n}.jpg", splits and splits[n], {str(n): "a shirt"}) for n in range(len(values))]
        annotations = Annotations(entries, MediaFolder(tmp_path))
        return plan_annotations(kind_named("captions"), annotations, Options(features=tmp_path / "npz", **splitting))

    return plan


def bare_entries(count, split=None):
    return [ImageEntry(f"{number}.jpg", split, {}) for number in range(count)]


@pytest.mark.parametrize(
    ("count", "settings", "sizes"),
    [
        (1, SplitSettings(), {"train": 1}),
        (2, SplitSettings(), {"train": 1, "val": 1}),
        (3, SplitSettings(), {"train": 1, "val": 1, "test": 1}),
        (200, SplitSettings(), {"train": 160, "val": 20, "test": 20}),
        (200, SplitSettings(val_fraction=0.25, test_fraction=0), {"train": 150, "val": 50}),
    ],
)
def test_each_image_is_in_one_split(count, settings, sizes):
    splits = draw_entries(bare_entries(count), settings)
    assert {name: len(members) for name, members in splits.items()} == sizes
    assert len({entry.name for members in splits.values() for entry in members}) == count


def test_the_draw_follows_the_seed_and_not_the_order():
    drawn = draw_entries(bare_entries(50), SplitSettings(seed=1))
    assert drawn == draw_entries(bare_entries(50)[::-1], SplitSettings(seed=1))
    assert drawn["val"] != draw_entries(bare_entries(50), SplitSettings(seed=2))["val"]


def test_a_source_that_holds_nothing_out_has_no_splits():
    assert [has_splits(bare_entries(2, split)) for split in (None, "train", "test")] == [False, False, True]


@pytest.mark.parametrize("seed", range(40))
def test_a_draw_keeps_copies_together_whatever_the_order(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 60)
    contents = {f"{n}.jpg": [rng.randrange(3 * count) for _ in range(rng.randint(0, 2))] for n in range(count)}

    def drawn(names):
        splits = random_splits(names, FRACTIONS, seed, [contents[name] for name in names])
        return {split: [names[position] for position in positions] for split, positions in splits.items()}

    splits = drawn(list(contents))
    assert splits == drawn(rng.sample(list(contents), count))
    assert sorted(name for names in splits.values() for name in names) == sorted(contents) and all(splits.values())
    holders = collections.Counter(key for names in splits.values() for key in {k for n in names for k in contents[n]})
    assert set(holders.values()) <= {1}


def test_without_copies_the_draw_is_by_the_hash_of_seed_and_name():
    names = [f"{number}.jpg" for number in range(50)]
    order = sorted(range(50), key=lambda number: hashlib.sha256(f"7/{number}.jpg".encode()).digest())
    expected = {"train": order[20:], "val": order[:10], "test": order[10:20]}
    assert random_splits(names, FRACTIONS, 7, [[name] for name in names]) == expected


def test_a_placeholder_that_many_share_stays_in_train():
    for seed in range(20):
        splits = random_splits([str(n) for n in range(100)], FRACTIONS, seed, [[max(n, 39)] for n in range(100)])
        assert [len(positions) for positions in splits.values()] == [60, 20, 20]


def test_files_are_copies_only_if_every_byte_is_equal():
    data = {"a": b"x" * 20_000, "b": b"x" * 20_000, "c": b"y" + b"x" * 19_999, "d": b"", "e": b""}
    keys = file_copies(data, data.get)
    assert keys["a"] == keys["b"] and len(set(keys.values())) == 4


def test_equal_features_stay_together_and_equal_captions_do_not(planned):
    plan = planned([number // 2 for number in range(40)])
    splits = split_of(plan)
    assert all(splits[f"{number}.jpg"] == splits[f"{number + 1}.jpg"] for number in range(0, 40, 2))
    assert [len(entries) for entries in plan.splits.values()] == [32, 4, 4]


def test_posts_stay_together_through_a_picture_and_then_a_text(tmp_path, picture):
    entries = []
    for number in range(30):
        chain, link = divmod(number, 3)
        picture(2 * chain + (link == 2)).save(tmp_path / (name := f"{number}.png"))
        post = Post(name, (("first", "same", "SAME")[link], str(chain)), name)
        entries.append(ImageEntry(name, None, *encode_posts(name, [post])))
    plan = plan_annotations(kind_named("posts"), Annotations(entries, MediaFolder(tmp_path)), Options(detector="none"))
    splits = split_of(plan)
    assert [len(members) for members in plan.splits.values()] == [24, 3, 3]
    assert all(splits[f"{number}.png"] == splits[f"{number // 3 * 3}.png"] for number in range(30))


@pytest.mark.parametrize("by", ["videos", "clips", "captions"])
def test_copies_of_a_video_stay_together(tmp_path, write_video, by):
    rows = []
    for number in range(4):
        write_video(tmp_path / f"{number}a.mp4", np.full((20, 32, 48, 3), 40 * number, np.uint8))
        shutil.copy(tmp_path / f"{number}a.mp4", tmp_path / f"{number}b.mp4")
        for copy, start, text in ((c, s, t) for c in "ab" for s in (0, 1) for t in ("cow", "pig", "hen")):
            rows.append({"video": f"{number}{copy}.mp4", "text": text, "start": start, "end": start + 1})
    preview = vlp_jax.prepare(rows, videos=tmp_path, split_by=by, dry_run=True)
    held = {"videos": 1, "clips": 2, "captions": 3}[by]
    units = {((row["name"][0], row["start"], row["text"])[:held], row["split"]) for row in preview["rows"]}
    assert len(preview["splits"]) == 3 and len(units) == len(dict(units)) and len(preview["rows"]) == 48


def test_overlap_in_given_splits_is_counted_and_kept_out_of_a_drawn_validation(planned, messages):
    plan = planned([*range(10), *range(8), 99], ["train"] * 10 + ["test"] * 9, val_fraction=0.5)
    assert "8 of the 9 images in test share their contents with train" in messages.text
    assert "10.jpg (as 0.jpg)" in messages.text
    names = names_of(plan)
    assert names["test"] == [f"{number}.jpg" for number in range(10, 19)] and names["val"] in (["8.jpg"], ["9.jpg"])


@pytest.mark.parametrize(
    ("other", "fraction", "sizes"),
    [
        ("test", 0.1, {"train": 18, "val": 2, "test": 2}),
        ("test", 0, {"train": 20, "test": 2}),
        ("val", 0.1, {"train": 20, "val": 2}),
        ("val_seen", 0.1, {"train": 20, "val_seen": 2}),
        ("test-dev", 0.1, {"train": 18, "val": 2, "test-dev": 2}),
    ],
)
def test_validation_is_drawn_from_train_only_if_there_is_none(planned, other, fraction, sizes):
    names = names_of(planned(range(22), ["train"] * 20 + [other] * 2, val_fraction=fraction))
    assert {split: len(own) for split, own in names.items()} == sizes and names[other] == ["20.jpg", "21.jpg"]


def test_a_validation_split_is_known_by_its_name():
    assert validation_split(["train", "val2014", "val"]) == "val"
    assert validation_split(["devices", "values", "dev-test", "test"]) is None


def test_planning_imports_no_jax():
    code = "import sys, vlp_jax.prepare.job as job; job.data_kinds(); sys.exit('jax' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


@pytest.fixture
def half_written(planned, tmp_path, monkeypatch):
    """A plan of four shards, of which part 0/2 has written the first and the third."""
    monkeypatch.setattr(build, "_MIN_SHARD_IMAGES", 2)
    plan = planned(range(8), ["test"] * 8)
    assert plan.write(tmp_path / "out", Part(0, 2)) is None
    return plan


def values(dataset):
    return [Regions.decode(dataset.split("test").payload(number)).features_RD[0, 0] for number in range(8)]


@pytest.mark.parametrize("recorded", [True, False])
def test_a_resumed_run_redoes_the_shards_whose_files_changed(half_written, tmp_path, messages, recorded):
    for path in [] if recorded else tmp_path.glob("out.partial/test/*/shard.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "inputs"}))
        os.utime(path, (max(file.stat().st_ctime for file in tmp_path.glob("npz/*")) + 1e-4,) * 2)
    save_features(tmp_path / "npz" / "4.npz", 44)
    assert values(half_written.write(tmp_path / "out")) == [0, 1, 2, 3, 44, 5, 6, 7]
    assert "Resuming: 2 of 8" in messages.text


def test_files_that_were_only_copied_cost_no_work(half_written, tmp_path, messages):
    shutil.copytree((tmp_path / "npz").rename(tmp_path / "old"), tmp_path / "npz")
    assert values(half_written.write(tmp_path / "out")) == list(range(8))
    assert "Resuming: 4 of 8" in messages.text


def test_the_last_part_names_another_whose_files_changed(half_written, tmp_path):
    save_features(tmp_path / "npz" / "0.npz", 50)
    with pytest.raises(UserError, match=r"in 1 of the 4 shards; the first holds 0\.jpg.*Run --part 0/2 again"):
        half_written.write(tmp_path / "out", Part(1, 2))
    assert values(half_written.write(tmp_path / "out", Part(0, 2))) == [50, *range(1, 8)]


def test_parts_fill_an_existing_folder_and_write_nothing_beside_it(half_written, tmp_path):
    (out := tmp_path / "volume").mkdir()
    before = out.stat().st_ino, tmp_path.stat().st_mtime_ns
    plan = half_written.leaving_out([("line 7", "no caption")])
    assert plan.write(out, Part(0, 2)) is None
    assert values(plan.write(out, Part(1, 2))) == list(range(8))
    assert sorted(path.name for path in out.iterdir()) == ["dataset.json", "skipped.csv", "test"]
    assert "line 7,no caption" in (out / "skipped.csv").read_text()
    assert (out.stat().st_ino, tmp_path.stat().st_mtime_ns) == before
