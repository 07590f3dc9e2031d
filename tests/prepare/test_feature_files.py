"""`vlp-jax prepare --features`."""

import csv
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from vlp_jax import cli
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import Dataset, DatasetWriter
from vlp_jax.errors import UserError
from vlp_jax.prepare import build
from vlp_jax.prepare.feature_files import match_files, read_features
from vlp_jax.prepare.options import RegionSettings

FEATURES = np.arange(15, dtype=np.float32).reshape(3, 5)
BOXES = np.array([[0, 0, 1, 1], [0.25, 0.5, 0.5, 0.75], [0.5, 0, 1, 0.5]], np.float32)
PIXELS = (BOXES * [200, 100, 200, 100]).astype(int)
PROBS = np.eye(4)[:3]


def save(path, **changes):
    arrays = {"features": FEATURES, "boxes": BOXES} | changes
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return path


@pytest.mark.parametrize(
    "spelling",
    [
        {"class_probs": PROBS},
        {"features": None, "x": FEATURES, "boxes": PIXELS, "image_w": 200, "image_h": 100, "cls_prob": PROBS},
        {"features": FEATURES.T, "boxes": None, "bbox": BOXES, "image_w": 200, "image_h": 100, "cls_prob": PROBS},
        {"boxes": None, "norm_bb": np.hstack([BOXES, BOXES[:, 2:] - BOXES[:, :2]]), "soft_labels": PROBS},
        {"class_probs": PROBS, "info": np.array({"unread": print})},
    ],
)
def test_each_spelling_gives_the_same_regions(tmp_path, spelling):
    regions = read_features(save(tmp_path / "a.npz", **spelling))
    np.testing.assert_array_equal(regions.features_RD, FEATURES.astype(np.float16), strict=True)
    np.testing.assert_array_equal(regions.geometry_R7[1], [0.25, 0.5, 0.5, 0.75, 0.25, 0.25, 0.0625])
    np.testing.assert_array_equal(regions.class_probs_RC, PROBS)


@pytest.mark.parametrize(("min_bb", "max_bb", "rows"), [(0, 9, [2, 0]), (0, 1, [2]), (5, 9, [2, 0, 1])])
def test_confidences_choose_and_order_the_boxes(tmp_path, min_bb, max_bb, rows):
    settings, tags = RegionSettings(conf_th=0.3, min_bb=min_bb, max_bb=max_bb), np.array(["犬", "cat", "ball"])
    regions = read_features(save(tmp_path / "a.npz", scores=[0.5, 0.1, 0.9], tags=tags, cls_prob=PROBS), settings)
    expected = FEATURES[rows], BOXES[rows], PROBS[rows], tuple(tags[rows]), None
    np.testing.assert_equal(tuple(vars(regions).values()), expected)
    assert len(read_features(save(tmp_path / "b.npz"), settings)) == 3


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"features": None, "vectors": FEATURES}, "none of features, x, feat, feats, only boxes, vectors"),
        ({"features": FEATURES[:2]}, r"shape \[2, 5\], but there are 3 boxes"),
        ({"features": FEATURES * np.nan}, "NaN"),
        ({"features": FEATURES * -1e4}, "beyond float16"),
        ({"boxes": PIXELS}, "needs a positive image_w and image_h"),
        ({"boxes": PIXELS, "image_w": 100, "image_h": 200}, "far outside"),
        ({"boxes": BOXES[:, ::-1]}, "ends before it starts"),
        ({"boxes": BOXES[:0]}, "no boxes"),
        ({"cls_prob": PROBS * 7}, "not logits"),
        ({"tags": np.array(["a", "b", None])}, "tags holds pickled objects"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, changes, reason):
    with pytest.raises(UserError, match=rf"a\.npz cannot be used: .*{reason}"):
        read_features(save(tmp_path / "a.npz", **changes))


def test_files_are_matched_to_images_and_never_shared():
    expected = {
        "a.jpg": ["a.npz"],
        "B.JPG": ["b.jpg.npz"],
        "7765.jpg": ["flickr/flickr30k_000000007765.npz"],
        "val2014/COCO_val2014_000000000042.jpg": ["coco_val/coco_val2014_000000000042.npz"],
        "train2014/COCO_train2014_000000000009.jpg": ["9.npz"],
        "cats/1.jpg": ["cats/1.npz"],
        "dogs/1.jpg": [],
        "cats/2.jpg": [],
        "dogs/2.jpg": [],
        "5.jpg": ["gcc_000000000005.npz", "vg_000000000005.npz"],
    }
    assert match_files(expected, ["2.npz", *(file for files in expected.values() for file in files)]) == expected


@pytest.fixture
def command(tmp_path):
    """Writes that many files, and returns the command that prepares them."""

    def write(count):
        for number in range(count):
            save(tmp_path / "npz" / f"{number}.npz", features=FEATURES + number, tags=["a", "b", "c"])
        (tmp_path / "captions.csv").write_text("image,caption\n" + "".join(f"{n}.jpg,a {n}\n" for n in range(count)))
        return ["prepare", f"{tmp_path}/captions.csv", f"--features={tmp_path}/npz", f"--out={tmp_path}/out"]

    return write


def test_good_files_become_a_data_set_and_the_others_are_listed(command, tmp_path, capsys):
    arguments = command(8)
    save(tmp_path / "npz" / "0.npz", features=FEATURES[:, :4])
    (tmp_path / "npz" / "1.npz").unlink()
    (tmp_path / "npz" / "2.npz").write_bytes((tmp_path / "npz" / "2.npz").read_bytes()[:300])
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "3.jpg").touch()
    assert cli.main([*arguments, "--features-name", "vinvl", "--images", str(tmp_path / "pictures")]) == 0

    corpus = open_corpus(str(tmp_path / "out"))
    assert corpus.features == FeatureInfo("vinvl", 5, 0, {"conf_th": 0.2, "min_bb": 10, "max_bb": 100})
    assert corpus.pictures == tmp_path.resolve() / "pictures"
    stored = {
        listing.name: Regions.decode(split.payload(number))
        for split in Dataset(tmp_path / "out").splits.values()
        for number, listing in enumerate(split.listings())
    }
    found = {name: (regions.features_RD[0, 0], regions.tags) for name, regions in stored.items()}
    assert found == {f"{number}.jpg": (number, ("a", "b", "c")) for number in range(3, 8)}
    with (tmp_path / "out" / "skipped.csv").open(encoding="utf-8-sig") as file:
        assert [row["reason"][:14] for row in csv.DictReader(file)] == [
            "0.npz: 4 wide ",
            "file not found",
            "2.npz: damaged",
        ]
    assert "Left out: 3" in capsys.readouterr().err


def test_an_interrupted_run_resumes(command, tmp_path, capsys, monkeypatch):
    arguments, write_shard = [*command(60), "--val-fraction=0", "--test-fraction=0"], DatasetWriter.write_shard

    def interrupt(writer, *shard):
        write_shard(writer, *shard)
        raise KeyboardInterrupt

    monkeypatch.setattr(build, "_MIN_SHARD_IMAGES", 32)
    with monkeypatch.context() as patch:
        patch.setattr(DatasetWriter, "write_shard", interrupt)
        assert cli.main(arguments) == 130
    assert cli.main(arguments) == 0
    assert "Resuming: 32 of 60" in capsys.readouterr().out
    dataset = Dataset(tmp_path / "out")
    train = dataset.split("train")
    assert sorted(Regions.decode(train.payload(n)).features_RD[0, 0] for n in range(60)) == list(range(60))
    assert dataset.pictures is None


def test_parts_in_any_order_give_the_same_data_set(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(build, "_MIN_SHARD_IMAGES", 8)
    arguments = command(60)
    (tmp_path / "npz" / "7.npz").write_text("damaged")
    assert cli.main([*arguments, f"--out={tmp_path}/whole"]) == 0
    for part, waiting in (("2/3", "0/3, 1/3."), ("0/3", "1/3.")):
        assert cli.main([*arguments, f"--part={part}"]) == 0
        assert capsys.readouterr().out.rstrip().endswith(f"too: {waiting}") and not (tmp_path / "out").exists()
    assert cli.main([*arguments, "--part=1/3", "--seed=1"]) == 2
    assert cli.main([*arguments, "--part=3/3"]) == 2
    assert [cli.main([*arguments, "--part=98/99", f"--seed={seed}"]) for seed in (0, 1)] == [0, 2]
    assert cli.main([*arguments, "--part=1/3"]) == 0
    assert cli.main([*arguments, "--part=98/99"]) == 0 and "nothing to write" in capsys.readouterr().out
    for flags in (["--part=1/3"], ["--part=98/99", "--seed=1"], ["--part=98/99", f"--out={tmp_path}/npz"]):
        assert cli.main([*arguments, *flags]) == 2 and "already exists" in capsys.readouterr().err
    for name in ("dataset.json", "skipped.csv"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["captions.csv", "npz", "out", "whole"]


def test_parts_that_run_at_once_finish_the_data_set_once(command, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_MIN_SHARD_IMAGES", 8)
    arguments, finish, finished, ready = command(60), DatasetWriter.finish, [], threading.Barrier(4, timeout=60)
    monkeypatch.setattr(DatasetWriter, "finish", lambda *given: finished.append(finish(*given)))
    monkeypatch.setattr(build, "_write_shards", lambda *given, real=build._write_shards: (real(*given), ready.wait()))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cli.main, ([*arguments, f"--part={n}/4"] for n in range(4)))) == [0] * 4
    assert len(finished) == 1 and sum(map(len, Dataset(tmp_path / "out").splits.values())) == 60


def test_the_wrong_folder_or_options_are_refused(command, tmp_path, capsys):
    arguments = command(2)
    save(tmp_path / "other" / "x.npz")
    for option, message in [
        (f"--features={tmp_path}/other", "which holds x.npz; the first is 0.jpg (file not found)"),
        (f"--features={tmp_path}/absent", "is not a folder"),
        ("--size=64", "no effect with --features"),
    ]:
        assert cli.main([*arguments, option]) == 2
        assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))
