"""Data sets that keep their pictures: preparing them, and opening them with `open_pictures`."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import vlp_jax
from vlp_jax.data import demo
from vlp_jax.data.captions.kind import KIND
from vlp_jax.data.captions.pictures import open_pictures
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.regions import Regions
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare import build
from vlp_jax.prepare.detr import DetrDetector
from vlp_jax.prepare.images import read_image
from vlp_jax.report.pictures import Album

COUNT = 12
NAMES = [f"{number}.png" for number in range(COUNT)]


@pytest.fixture
def photos(tmp_path, picture, monkeypatch):
    """A folder of pictures, and one of their features beside it. A shard holds four."""
    monkeypatch.setattr(build, "_MIN_SHARD_IMAGES", 4)
    for name in ("photos", "npz"):
        (tmp_path / name).mkdir()
    for number, name in enumerate(NAMES):
        picture(number).save(tmp_path / "photos" / name)
        np.savez(tmp_path / "npz" / str(number), features=np.full((1, 2), number), boxes=[[0, 0, 1.0, 1]])
    return tmp_path / "photos"


@pytest.fixture
def prepare(photos, tmp_path):
    """Prepares the photos as one split. Each has one or two captions, which end in its name."""

    def run(out="out", word="photo", **options):
        rows = [{"image": name, "caption": f"{word} {name}"} for name in [*NAMES, *NAMES[::3]]]
        options = {"images": photos, "val_fraction": 0, "test_fraction": 0} | (options or {"detector": "none"})
        return str(vlp_jax.prepare(rows, tmp_path / out, **options))

    return run


@pytest.fixture
def prepare_without_pictures(prepare, monkeypatch):
    """Prepares as the releases did that kept no pictures."""

    def run(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(KIND, "keeps_pictures", False)
            return prepare(*arguments, **options)

    return run


def files_of(pictures):
    """Each picture's bytes by its name, after checking that its captions are its own."""
    names = pictures.names()
    assert [text.split()[-1] for text in pictures.texts()] == [names[image] for image in pictures.caption_images]
    files = [pictures.file(number) for number in range(len(pictures))]
    return dict(zip(names, [file if isinstance(file, bytes) else file.read_bytes() for file in files], strict=True))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_data_set_is_whole_after_it_has_moved_and_its_photos_have_gone(prepare, photos, tmp_path, capsys):
    (photos / "7.png").write_text("<html>")
    expected = contents(photos)
    del expected["7.png"]
    before = open_pictures(prepare(detector="NoNe"))
    assert "--config=clip:small" in capsys.readouterr().out.replace("configs/clip.py", "clip")
    assert before.folder == photos
    fingerprint = before.split("train").fingerprint

    shutil.rmtree(photos)
    moved = str((tmp_path / "out").rename(tmp_path / "moved"))
    data = open_pictures(moved)
    pictures = pickle.loads(pickle.dumps(data.split("train")))
    assert (data.splits, data.folder, pictures.fingerprint) == (["train"], None, fingerprint)
    assert files_of(pictures) == expected
    assert len(pictures.texts()) == 15
    assert Album(moved, "train", None).picture("3.png", False).startswith("<img")


def test_a_picture_that_fails_only_when_its_shard_is_written_is_listed(prepare, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("vlp_jax.prepare.regions._TINY_SET", 0)
    (photos / "7.png").write_text("<html>")
    expected = {name: data for name, data in contents(photos).items() if name != "7.png"}
    assert files_of(open_pictures(prepare()).split("train")) == expected
    assert "7.png," in (tmp_path / "out" / "skipped.csv").read_text()


def test_fingerprints_follow_pictures_and_captions(prepare, photos, picture):
    first = open_pictures(prepare()).split("train")
    reworded = open_pictures(prepare("reworded", word="view")).split("train")
    picture(99).save(photos / "3.png")
    redrawn = open_pictures(prepare("redrawn")).split("train")
    assert len({first.fingerprint, reworded.fingerprint, redrawn.fingerprint}) == 3
    assert first.pictures_fingerprint == reworded.pictures_fingerprint != redrawn.pictures_fingerprint


def test_a_drawn_validation_split_keeps_copies_together(prepare, photos):
    for number in range(6, COUNT):
        shutil.copy(photos / NAMES[number - 6], photos / NAMES[number])
    data = open_pictures(prepare(), held_out=0.34)
    assert data.splits == ["train", "val"]
    train, val = files_of(data.split("train")), files_of(data.split("val"))
    assert (len(train), len(val), train | val) == (8, 4, contents(photos))
    assert not set(train.values()) & set(val.values())
    files = list(train.values())
    assert data.split("train").copies.tolist() == [files.index(file) for file in files]


def test_pictures_change_nothing_that_models_of_regions_read(prepare, prepare_without_pictures, tmp_path, capsys):
    prepare_without_pictures("bare", features=tmp_path / "npz")
    assert "pretrain:small" in capsys.readouterr().out.replace(".py:", ":")
    prepare(features=tmp_path / "npz")
    bare, kept = Dataset(tmp_path / "bare"), Dataset(tmp_path / "out")
    assert (kept.version, kept.split("train").fingerprint) == (1, bare.split("train").fingerprint)

    (tmp_path / "out" / "train" / "00001" / "pictures.array_record").unlink()
    assert len(list(open_corpus(str(kept.root)).texts("train"))) == 16
    with pytest.raises(UserError, match=r"00001/pictures\.array_record is missing"):
        open_pictures(str(kept.root)).split("train")


def test_with_features_an_image_stays_without_its_picture(prepare, photos, tmp_path, capsys):
    (photos / "3.png").unlink()
    path = prepare(features=tmp_path / "npz")
    assert "The pictures of 1 images are missing" in capsys.readouterr().err
    assert len(Dataset(tmp_path / "out").split("train")) == COUNT
    assert files_of(open_pictures(path).split("train")) == contents(photos)
    assert Album(path, "train", None).picture("3.png", False).startswith("<div")


@pytest.mark.parametrize("with_features", [False, True])
def test_parts_give_the_same_data_set_and_notice_a_changed_picture(prepare, photos, picture, tmp_path, with_features):
    options = {"features": tmp_path / "npz"} if with_features else {"detector": "none"}
    prepare(part="0/2", **options)
    for number, name in enumerate(NAMES):
        picture(50 + number).save(photos / name)
    with pytest.raises(UserError, match="Run --part 0/2 again"):
        prepare(part="1/2", **options)
    assert files_of(open_pictures(prepare(part="0/2", **options)).split("train")) == contents(photos)
    prepare("whole", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_unfinished_work_without_pictures_gets_them_and_keeps_its_regions(
    prepare, prepare_without_pictures, photos, tiny_detr, tmp_path, monkeypatch
):
    options = {"detector": tiny_detr, "size": 32}
    prepare_without_pictures(part="0/2", **options)
    prepare(part="1/2", **options)
    assert not (tmp_path / "out").exists()
    monkeypatch.delattr(DetrDetector, "stream")
    assert files_of(open_pictures(prepare(part="0/2", **options)).split("train")) == contents(photos)


def test_an_older_data_set_is_read_from_its_folder(prepare_without_pictures, photos, picture, tmp_path):
    path = prepare_without_pictures(features=tmp_path / "npz")
    first = open_pictures(path).split("train")
    assert files_of(pickle.loads(pickle.dumps(first))) == contents(photos)
    picture(99).save(photos / "3.png")
    assert open_pictures(path).split("train").fingerprint != first.fingerprint

    (photos / "3.png").unlink()
    with pytest.raises(UserError, match=r"1 of those of train are missing from .*photos: 3\.png\. Put them back"):
        open_pictures(path).split("train")
    shutil.rmtree(photos)
    with pytest.raises(UserError, match="photos has gone"):
        open_pictures(path)


def test_posts_with_a_picture_serve_as_captions(photos, tmp_path):
    rows = [{"text": f"see {name}", "image": name, "sentiment": "positive"} for name in NAMES]
    rows.append({"text": "no picture", "image": "", "sentiment": "negative"})
    options = {"kind": "posts", "images": photos, "val_fraction": 0, "test_fraction": 0}
    with pytest.raises(UserError, match="--detector none is for captions, not posts"):
        vlp_jax.prepare(rows, tmp_path / "out", detector="none", **options)
    vlp_jax.prepare(rows, tmp_path / "out", features=tmp_path / "npz", **options)
    assert files_of(open_pictures(str(tmp_path / "out")).split("train")) == contents(photos)


def test_the_demo_is_drawn_from_its_regions():
    pictures = open_pictures("demo:shapes").split("val")
    regions = Regions.decode(Dataset(KIND.locate("demo:shapes")).split("val").payload(5))
    assert read_image(pictures.file(5), 64).tobytes() == demo.redraw(regions, 64).tobytes()
    assert (len(pictures), len(pictures.texts())) == (100, 300)


def test_a_data_set_without_regions_is_refused_where_they_are_read(prepare, tmp_path):
    with pytest.raises(UserError, match=r"prepared with --detector none.* Prepare it again without that option"):
        open_corpus(prepare())
    assert Dataset(tmp_path / "out").version == 5  # Releases that would look for its regions read up to 4.
    for option in ({"max_bb": 30}, {"size": 64}, {"features": tmp_path / "npz"}):
        with pytest.raises(UserError, match="have no effect with"):
            prepare("other", detector="none", **option)


def test_what_has_no_pictures_is_refused_with_a_remedy(photos, make_dataset, make_clips, golden, tmp_path):
    (tmp_path / "unfinished.partial").mkdir()
    for path, message in {
        "": "config.data.path is not set",
        tmp_path / "absent": "does not exist",
        tmp_path / "unfinished": "Its preparation is unfinished",
        photos: "is not a prepared data set. Make one of pictures and their captions",
        make_dataset(): "was made without pictures",
        make_clips(): "holds video clips. Use it with the clip4mc config",
        "demo:idioms": "Use it with the affection config",
        next(golden.glob("oscar/**/coco_caption")): "has region features, and this model reads the pictures",
    }.items():
        with pytest.raises(UserError, match=message):
            open_pictures(str(path))


@pytest.mark.parametrize("name", ["pictures.array_record", "pictures.json"])
def test_a_damaged_file_of_pictures_is_named_when_its_split_is_opened(prepare, tmp_path, name):
    path = prepare(word=name)  # No other test has these captions, so their index is not cached.
    (tmp_path / "out" / "train" / "00002" / name).write_text("{}")
    with pytest.raises(UserError, match=f"00002/{name} is damaged"):
        open_pictures(path).split("train")


def test_a_folder_with_karpathys_file_is_prepared_and_opened_without_jax(photos, tmp_path):
    images = [{"filename": name, "split": "train", "sentences": [{"raw": f"photo {name}"}]} for name in NAMES]
    (photos / "dataset.json").write_text(json.dumps({"images": images}))
    code = """
import sys
from vlp_jax import cli
from vlp_jax.data.captions.pictures import open_pictures

assert cli.main(["prepare", sys.argv[1], "--detector", "none", "--out", sys.argv[2]]) == 0
assert len(open_pictures(sys.argv[2]).split("train")) == 10
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, photos, tmp_path / "out"], check=True)
    with pytest.raises(UserError, match="is a prepared data set already"):
        vlp_jax.prepare(tmp_path / "out", tmp_path / "again")
