"""`vlp-jax prepare` from end to end, on photos with captions."""

import csv
import signal
import subprocess
import sys

import numpy as np
import pytest

from vlp_jax import cli
from vlp_jax.data.regions import Regions
from vlp_jax.data.store import Dataset
from vlp_jax.prepare import build
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.images import read_image

# Runs the command with small shards, and stops for good in the middle of writing the third.
STALLING = """
import signal, sys
from vlp_jax import cli, files
from vlp_jax.prepare import build

def write_json(path, value, write=files.write_json):
    if path.parent.name.startswith(".00002"):
        print("stalled", flush=True)
        signal.pause()
    write(path, value)

build._MIN_SHARD_IMAGES, files.write_json = 16, write_json
cli.main(sys.argv[1:])
"""


@pytest.fixture
def photos(tmp_path, picture):
    """Writes that many images with two captions each."""

    def write(count):
        (tmp_path / "мои фото").mkdir()
        for number in range(count):
            picture(number).save(tmp_path / "мои фото" / f"{number}.png")
        rows = "".join(f"{number}.png,{kind} {number}\n" for number in range(count) for kind in ("photo", "view"))
        (tmp_path / "captions.csv").write_text("image,caption\n" + rows)
        return tmp_path / "мои фото"

    return write


@pytest.fixture
def command(tmp_path, tiny_detr):
    def arguments(*options, out="out"):
        paths = [tmp_path / "captions.csv", "--images", tmp_path / "мои фото", "--out", tmp_path / out]
        return ["prepare", *map(str, paths), "--detector", tiny_detr, "--size", "64", *options]

    return arguments


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_photos_become_a_data_set_and_bad_ones_are_listed(photos, command, tmp_path, capsys):
    images = photos(6)
    (images / "1.png").unlink()
    (images / "2.png").write_text("<html>")
    with (tmp_path / "captions.csv").open("a") as file:
        file.write("bare.png,\n")
    assert cli.main(command("--max-bb", "3", "--min-bb", "3")) == 0

    dataset = Dataset(tmp_path / "out")
    assert {name: len(split) for name, split in dataset.splits.items()} == {"train": 2, "val": 1, "test": 1}
    assert (dataset.features.width, dataset.features.classes) == (12, 4)
    again = Detector.from_features(dataset.features)
    for split in dataset.splits.values():
        for position, listing in enumerate(split.listings()):
            number = listing.name.removesuffix(".png")
            assert (listing.payload_length, list(listing.captions.values())) == (
                4,
                [f"photo {number}", f"view {number}"],
            )
            (regions,) = again.regions([read_image(images / listing.name, 64)])
            stored = Regions.decode(split.payload(position))
            np.testing.assert_allclose(stored.features_RD, regions.features_RD, rtol=2**-10)
    with (tmp_path / "out" / "skipped.csv").open(encoding="utf-8-sig") as file:
        reasons = {row["image"]: row["reason"].split(",")[0] for row in csv.DictReader(file)}
    assert reasons == {"1.png": "file not found", "2.png": "not an image", "bare.png": "no caption"}

    printed = capsys.readouterr()
    assert "4/4 images" in printed.out and "train 2 images 4 captions" in " ".join(printed.out.split())
    assert printed.out.endswith(f":small --config.data.path={tmp_path / 'out'}\n")
    assert "Left out: 3" in printed.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["captions.csv", "out", "мои фото"]
    assert cli.main(command()) == 2
    assert "already exists" in capsys.readouterr().err


def test_the_splits_of_the_source_are_kept(photos, command, tmp_path, capsys):
    photos(3)
    (tmp_path / "captions.csv").write_text("image,caption,split\n0.png,a,Testing\n1.png,b,train\n2.png,c,train\n")
    assert cli.main(command()) == 0
    splits = Dataset(tmp_path / "out").splits
    names = {name: [image.name for image in split.listings()] for name, split in splits.items()}
    assert names["test"] == ["0.png"] and len(names["val"]) == 1
    assert sorted(names["train"] + names["val"]) == ["1.png", "2.png"]
    assert "eval_split" not in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_same_bytes(photos, command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(build, "_MIN_SHARD_IMAGES", 16)
    images = photos(70)
    for number in range(5, 70, 10):
        (images / f"{number}.png").write_text("")
    with subprocess.Popen([sys.executable, "-c", STALLING, *command()], stdout=subprocess.PIPE, text=True) as first:
        try:
            assert "stalled\n" in iter(first.stdout)
            assert cli.main(command()) == 2
            assert "Another run is writing" in capsys.readouterr().err
        finally:
            first.send_signal(signal.SIGKILL)
    assert not (tmp_path / "out").exists()

    assert cli.main(command("--conf-th", "0.5")) == 2
    assert "unfinished work on other inputs or settings" in capsys.readouterr().err
    assert cli.main(command()) == 0
    assert "Resuming: 32 of 70" in capsys.readouterr().out
    assert cli.main(command(out="unbroken")) == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert len((tmp_path / "out" / "skipped.csv").read_text().splitlines()) == 1 + 7


def test_the_wrong_images_folder_fails_before_the_detector_is_loaded(photos, command, tmp_path, capsys):
    photos(3)
    assert cli.main(command("--images", str(tmp_path), "--detector", str(tmp_path / "absent"))) == 2
    assert "the first is 0.png (file not found). Give the folder" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["captions.csv", "мои фото"]


@pytest.mark.parametrize(
    "option",
    ["--size=8", "--conf-th=nan", "--min-bb=101", "--val-fraction=0.95", "--encoding=klingon", "--split-column=fold"],
)
def test_an_impossible_option_is_refused_by_name(photos, command, capsys, option):
    photos(1)
    assert cli.main(command(option)) == 2
    assert option.partition("=")[0] in capsys.readouterr().err
