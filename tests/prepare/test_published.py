"""`prepare` reads data as it is published, and each text stays with its own picture."""

import io
import json
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import vlp_jax
from tests.made_up_clip import write_siglip
from tests.published import caption, jpeg, write_hub_parquet, write_img2dataset, write_parquet, write_tar
from tests.published import write_webdataset as write_wds
from vlp_jax import cli
from vlp_jax.data.captions.pictures import open_pictures
from vlp_jax.data.formats import parquet
from vlp_jax.data.formats.paths import list_files, pattern_of
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare import build
from vlp_jax.prepare.images import read_image
from vlp_jax.report.pictures import Album

SPLITS = {"train": range(12), "validation": range(12, 15), "test": range(15, 18)}
EXPECTED = {"train": set(range(12)), "val": {12, 13, 14}, "test": {15, 16, 17}}
BOTH = ("image", jpeg), ("caption", caption)


def preview(source, **options):
    return vlp_jax.prepare(source, dry_run=True, verbose=False, **options)


def prepared(source, out, **options):
    """The seeds in each split, once every stored picture is seen to be the one that its caption names."""
    dataset = Dataset(vlp_jax.prepare(source, out, detector="none", verbose=False, **options))
    seeds = {}
    for name, split in dataset.splits.items():
        for number, listing in enumerate(split.listings()):
            (text,) = listing.captions.values()
            seed = int(text.split()[-1])
            assert read_image(split.picture(number), None) == read_image(jpeg(seed), None)
            seeds.setdefault(name, set()).add(seed)
    return seeds


def hub_parquet(folder):
    for split, seeds in SPLITS.items():
        write_hub_parquet(folder / "data" / f"{split}-00000-of-00001.parquet", seeds)
    (folder / "teaser.jpg").write_bytes(jpeg(100))


def tars_by_name(folder):
    for split, seeds in SPLITS.items():
        write_wds(folder / f"cc-{split}-0000.tar", seeds[:2])
        write_wds(folder / f"cc-{split}-0001.tar", seeds[2:])


def compressed_tars_in_folders(folder):
    for split, seeds in SPLITS.items():
        write_wds(folder / split.title() / "0.tar.gz", seeds)


def converted_by_the_hub(folder):
    for split, seeds in SPLITS.items():
        write_hub_parquet(folder / "default" / f"partial-{split}" / "0000.parquet", seeds)


def unnumbered_beside_a_cover(folder):
    for split, seeds in SPLITS.items():
        write_wds(folder / f"coco_{split}2017" / "0999.tar", seeds[:1])
        write_hub_parquet(folder / f"{split}.parquet", seeds[1:2])
        write_wds(folder / f"coco_{split}2017" / "1000.tar", seeds[2:])
    (folder / "cover.jpg").write_bytes(jpeg(100))


def image_folder(suffix):
    def write(folder):
        for split, seeds in SPLITS.items():
            (folder / split / "pictures").mkdir(parents=True)
            rows = [{"file_name": f"pictures/{n}.jpg", "text": caption(seed)} for n, seed in enumerate(seeds)]
            for row, seed in zip(rows, seeds, strict=True):
                (folder / split / row["file_name"]).write_bytes(jpeg(seed))
            (folder / split / "pictures" / "0.txt").write_text("a stray note")
            metadata = folder / split / f"metadata.{suffix}"
            if suffix == "parquet":
                write_parquet(metadata, rows)
            elif suffix == "csv":
                metadata.write_text("File_Name;Text\n" + "".join(f"{row['file_name']};{row['text']}\n" for row in rows))
            else:
                metadata.write_text("".join(json.dumps(row) + "\n" for row in rows))

    return pytest.param(write, id=f"metadata.{suffix}")


@pytest.mark.parametrize(
    "write",
    [
        hub_parquet,
        converted_by_the_hub,
        unnumbered_beside_a_cover,
        tars_by_name,
        compressed_tars_in_folders,
        *map(image_folder, ("csv", "jsonl", "parquet")),
    ],
)
def test_a_folder_keeps_its_splits(write, tmp_path):
    write(tmp_path / "source")
    assert prepared(tmp_path / "source", tmp_path / "out") == EXPECTED


@pytest.mark.parametrize("output_format", ["files", "webdataset", "parquet"])
def test_img2datasets_output(output_format, tmp_path):
    source = write_img2dataset(tmp_path / "source", range(20), output_format)
    seeds = prepared(source, tmp_path / "out")
    assert {split: len(members) for split, members in seeds.items()} == {"train": 16, "val": 2, "test": 2}
    assert set().union(*seeds.values()) == set(range(20))
    if output_format == "parquet":
        assert "HTTP Error 404" in (tmp_path / "out" / "skipped.csv").read_text()


@pytest.mark.parametrize("output_format", ["files", "webdataset", "parquet"])
def test_img2datasets_further_columns(output_format, tmp_path):
    source = write_img2dataset(tmp_path / "source", range(20), output_format, split="test")
    assert preview(source)["splits"] == {"test": 20}


def test_the_hubs_other_splits_gaps_and_subsets(tmp_path, capsys):
    write_hub_parquet(tmp_path / "converted/train/0000.parquet", range(10))
    write_hub_parquet(tmp_path / "converted/testdev/0000.parquet", range(10, 13))
    assert preview(tmp_path / "converted")["splits"]["testdev"] == 3
    write_hub_parquet(tmp_path / "hub/en/train-00000-of-00003.parquet", range(5))
    write_hub_parquet(tmp_path / "hub/de/train-00000-of-00001.parquet", range(5, 10))
    preview(tmp_path / "hub")
    warned = capsys.readouterr().err
    assert "Only 1 of the 3 shards of train" in warned
    assert "The subsets de, en of" in warned


def test_several_pictures_in_a_row(tmp_path, monkeypatch):
    rows = [{f"{name}_{side}": make(10 * side + n) for side in (0, 1) for name, make in BOTH} for n in range(10)]
    source = write_parquet(tmp_path / "pairs.parquet", rows)
    with pytest.raises(UserError, match="two pictures in a row, image_0 and image_1"):
        preview(source)
    seeds = prepared(source, tmp_path / "out", image_column="image_1", caption_column="caption_1")
    assert set().union(*seeds.values()) == set(range(10, 20))

    rows = [{"image_1": jpeg(n), "image_2": None if n else jpeg(50), "question": "?", "answer": "a"} for n in range(9)]
    source = write_parquet(tmp_path / "questions.parquet", rows)
    with pytest.raises(UserError, match="row 1: the second image's name is missing"):
        preview(source)
    assert len(preview(source, image_column="image_1")["rows"]) == 9

    monkeypatch.chdir(tmp_path)
    Path("7.jpg").write_bytes(jpeg(7))
    rows = [{"image": "7.jpg", "mask": Image.new("L", (4, 4)), "text": caption(7)}]
    assert prepared(rows, tmp_path / "masked") == {"train": {7}}


def test_a_zipped_image_folder_in_the_datasets_library(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for seed in range(10):
            archive.writestr(f"{seed}.jpg", jpeg(seed))
    rows = [{"image": f"zip://{seed}.jpg::{tmp_path / 'all.zip'}", "text": caption(seed)} for seed in range(10)]
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    assert set().union(*prepared(dataset, tmp_path / "out").values()) == set(range(10))


def test_globs_ranges_and_what_a_shell_makes_of_them(tmp_path, capsys):
    folder = tmp_path / "[new] shards"
    shards = [str(write_wds(folder / f"{n:04d}.tar", range(5 * n, 5 * n + 5))) for n in range(3)]
    assert len(preview(folder / "*.tar")["rows"]) == 15
    assert len(preview(folder / "{0001..0002}.tar")["rows"]) == 10
    with pytest.raises(UserError, match=r"No file matches .*0003\.tar"):
        preview(folder / "{0001..0003}.tar")
    shards = [str(write_wds(tmp_path / "plain" / f"{n:04d}.tar", range(5 * n, 5 * n + 5))) for n in range(3)]
    assert cli.main(["prepare", *shards, "--dry-run", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["rows"]) == 15
    assert cli.main(["prepare", *shards[:2], "--dry-run"]) == 2
    assert "a glob in quotation marks" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_a_pattern_of_some_paths_finds_just_those(seed, tmp_path):
    rng = np.random.default_rng(seed)
    folder = tmp_path / rng.choice(["plain", "[new] shards", "a*b"])
    names = {f"{rng.choice(['train', 'test'])}/{rng.choice(['a', 'b[1]'])}{n}.tar" for n in rng.integers(12, size=6)}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    chosen = sorted(folder / name for name in names if seed % 2 or name.startswith("train"))
    if len(chosen) > 1:
        root, found = list_files(Path(pattern_of(list(map(str, chosen)))))
        assert [root / name for name in found] == chosen


def test_a_split_column_outranks_the_files_name(tmp_path):
    rows = [
        {"image": {"bytes": jpeg(seed), "path": None}, "filename": "x.jpg", "caption": [caption(seed)], "split": split}
        for split, seeds in SPLITS.items()
        for seed in seeds
    ]
    assert prepared(write_parquet(tmp_path / "test-00000-of-00001.parquet", rows), tmp_path / "out") == EXPECTED


def test_rows_with_one_picture_are_its_captions(tmp_path):
    rows = [{"image": {"bytes": jpeg(n // 3), "path": None}, "text": caption(n), "vector": [0.5]} for n in range(30)]
    result = preview(write_parquet(tmp_path / "all.parquet", rows))
    assert sum(result["splits"].values()) == 10
    assert len(result["rows"]) == 30


def test_copies_under_other_names_stay_in_one_split(tmp_path):
    members = {f"{n}.{end}": value for n in range(40) for end, value in (("jpg", jpeg(n // 4)), ("txt", str(n // 4)))}
    rows = preview(write_tar(tmp_path / "0000.tar", members))["rows"]
    assert len({(row["text"], row["split"]) for row in rows}) == 10
    assert len({row["split"] for row in rows}) == 3


def test_a_samples_other_files(tmp_path, capsys):
    members = {"a.png": jpeg(6)}
    members |= {"._a.jpg": b"\0", "./a.JPG": jpeg(0), "a.mask.png": jpeg(1), "a.json": '{"caption": "from json"}'}
    members |= {
        "b.image.png": jpeg(2),
        "b.TXT": "\ufeffone\r\ntwo\r\n",
        "b.depth.png": jpeg(5),
        "c.jpg": jpeg(3),
        "v1.2.jpg": jpeg(4),
    }
    result = preview(write_tar(tmp_path / "x.tar", members | {"v1.2.txt": "dotted"}))
    texts = sorted((row["name"], row["text"]) for row in result["rows"])
    assert texts == [("x.tar/a.JPG", "from json"), ("x.tar/b.image.png", "one two"), ("x.tar/v1.2.jpg", "dotted")]
    assert "not read: depth.png, mask.png, png" in capsys.readouterr().err
    assert [entry["reason"] for entry in result["skipped"]] == ["no file of texts has its name"]


def hub_dataset(seeds, **columns):
    pictures = [{"bytes": jpeg(seed), "path": None} for seed in seeds]
    columns = columns or {"caption": list(map(caption, seeds))}
    return datasets.Dataset.from_dict({"image": pictures, **columns}).cast_column("image", datasets.Image())


def test_the_datasets_library(tmp_path):
    by_split = datasets.DatasetDict({split: hub_dataset(seeds) for split, seeds in SPLITS.items()})
    assert prepared(by_split, tmp_path / "all") == EXPECTED
    some = by_split["train"].shuffle(0).select(range(10)).with_format("numpy")
    assert sum(map(len, prepared(some, tmp_path / "some").values())) == 10
    assert sum(map(len, prepared(by_split["train"].to_iterable_dataset(), tmp_path / "stream").values())) == 12


def test_classes_get_their_names(tmp_path):
    labelled = hub_dataset(range(10), label=[0, 1] * 5).cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    labelled.to_parquet(tmp_path / "pets.parquet")
    for seed in range(10):
        folder = tmp_path / "pets" / "data" / ("test" if seed > 7 else "train") / ("dog" if seed % 2 else "cat")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{seed}.jpg").write_bytes(jpeg(seed))
    (tmp_path / "pets" / "cover.jpg").write_bytes(jpeg(100))
    for source in (labelled, tmp_path / "pets.parquet", tmp_path / "pets"):
        result = preview(source)
        assert result["kind"] == "questions"
        assert sorted(answer for row in result["rows"] for answer in row["answers"]) == ["cat"] * 5 + ["dog"] * 5


def test_rows_may_hold_pictures_in_any_form(tmp_path):
    (tmp_path / "3.jpg").write_bytes(jpeg(3))
    opened = [Image.open(io.BytesIO(jpeg(seed))) for seed in (1, 2)]
    forms = [jpeg(0), opened[0], np.asarray(opened[1]), {"bytes": None, "path": str(tmp_path / "3.jpg")}, None]
    rows = ({"photo": form, "text": caption(seed)} for seed, form in enumerate([None, *forms], -1))
    assert set().union(*prepared(rows, tmp_path / "out").values()) == {0, 1, 2, 3}
    assert 'row 1",no picture' in (tmp_path / "out" / "skipped.csv").read_text()


def test_two_pictures_a_row_get_their_own_regions(tmp_path):
    rows = [{"image0": jpeg(n), "image1": jpeg(50 + n), "sentence": "two dogs", "label": n % 2} for n in range(10)]
    source, detector = write_parquet(tmp_path / "pairs.parquet", rows), write_siglip(tmp_path / "detector")
    dataset = Dataset(vlp_jax.prepare(source, tmp_path / "out", detector=detector, verbose=False))
    pictures = {
        listing.name: split.picture(number)
        for split in dataset.splits.values()
        for number, listing in enumerate(split.listings())
    }
    assert len(pictures) == 20
    assert (pictures["pairs.parquet/3"], pictures["pairs.parquet/3b"]) == (jpeg(3), jpeg(53))


def test_a_report_shows_the_pictures_of_posts_from_their_shard(tmp_path):
    rows = [{"image": jpeg(n), "tweet": caption(n), "sentiment": "positive"} for n in range(10)]
    source, detector = write_parquet(tmp_path / "posts.parquet", rows), write_siglip(tmp_path / "detector")
    out = vlp_jax.prepare(source, tmp_path / "out", detector=detector, verbose=False)
    name = next(Dataset(out).split("train").listings()).name
    assert Album(str(out), "train", None).picture(name, False).startswith("<img")
    pictures = open_pictures(str(out)).split("train")
    assert read_image(pictures.file(0), None) == read_image(jpeg(int(pictures.texts()[0].split()[-1])), None)


def test_a_table_may_only_name_its_pictures(tmp_path):
    for seed in range(10):
        (tmp_path / f"{seed}.jpg").write_bytes(jpeg(seed))
    rows = [{"image": {"bytes": None, "path": f"{seed}.jpg"}, "caption": caption(seed)} for seed in range(10)]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).data.table
    pyarrow.parquet.write_table(table, tmp_path / "captions.parquet")
    assert sum(map(len, prepared(tmp_path / "captions.parquet", tmp_path / "out").values())) == 10


@pytest.mark.parametrize("name", ["0000.parquet", "0000.tar", "0000.tgz"])
@pytest.mark.parametrize("share", [0, 0.3, 0.6])
def test_a_shard_that_is_cut_off_is_refused_by_name(name, share, tmp_path):
    path = (write_hub_parquet if "parquet" in name else write_wds)(tmp_path / "source" / name, range(20))
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * len(whole)) // 512 * 512])
    with pytest.raises(UserError, match=f"{name} is cut off or damaged .* Download it again"):
        preview(tmp_path / "source")


def test_a_hard_link_is_a_copy(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(0))
    (tmp_path / "b.jpg").hardlink_to(tmp_path / "a.jpg")
    (tmp_path / "c.jpg").symlink_to(tmp_path / "a.jpg")
    (tmp_path / "text").write_text(caption(0))
    with tarfile.open(tmp_path / "links.tar", "w") as tar:
        for name in "abc":
            tar.add(tmp_path / f"{name}.jpg", f"{name}.jpg")
            tar.add(tmp_path / "text", f"{name}.txt")
    assert [row["name"] for row in preview(tmp_path / "links.tar")["rows"]] == ["links.tar/a.jpg", "links.tar/b.jpg"]
    assert prepared(tmp_path / "links.tar", tmp_path / "out") == {"train": {0}}


def test_other_faults_name_their_cause(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"holds a\.jpg twice"):
        preview(write_tar(tmp_path / "twice.tar", [("a.jpg", jpeg(0)), ("a.txt", "a"), ("a.jpg", jpeg(1))]))
    with pytest.raises(UserError, match=r"bad\.tar, a\.jpg: its \.json file is not valid JSON"):
        preview(write_tar(tmp_path / "bad.tar", {"a.jpg": jpeg(0), "a.json": "{"}))
    source = write_hub_parquet(tmp_path / "good.parquet", range(5))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match=r"needs the parquet extra\. Run .* -m pip install 'vlp-jax\[parquet\]'"):
        preview(source)


def test_a_shard_that_changes_meanwhile_loses_no_picture(tmp_path, monkeypatch):
    source = write_wds(tmp_path / "0000.tar", range(60))
    write_shards = build._write_shards
    monkeypatch.setattr(build, "_write_shards", lambda *a: (write_wds(source, range(60, 120)), write_shards(*a)))
    with pytest.raises(UserError, match="has changed while it was read"):
        prepared(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_row_groups_are_read_in_order_although_the_splits_are_drawn(tmp_path):
    source = write_hub_parquet(tmp_path / "all.parquet", range(400), group=20)
    before = parquet._spooled.cache_info().misses
    prepared(source, tmp_path / "out")
    assert parquet._spooled.cache_info().misses - before < 150  # About 20 for each split. Unordered, it is over 300.


def fingerprints(folder):
    return {name: (split.fingerprint, split.pictures_fingerprint) for name, split in Dataset(folder).splits.items()}


@pytest.mark.parametrize("suffix", ["parquet", "tar"])
def test_parts_and_a_killed_run_give_the_same_data_set(suffix, tmp_path):
    write = write_hub_parquet if suffix == "parquet" else write_wds
    for number in range(3):
        write(tmp_path / "source" / f"{number:04d}.{suffix}", range(400 * number, 400 * number + 400))
    source = tmp_path / "source" / f"*.{suffix}"
    whole = fingerprints(vlp_jax.prepare(source, tmp_path / "whole", detector="none", verbose=False))
    for part in ("1/2", "0/2"):
        assert not (tmp_path / "parts").exists()
        vlp_jax.prepare(source, tmp_path / "parts", detector="none", part=part, verbose=False)
    assert fingerprints(tmp_path / "parts") == whole

    words = ["prepare", str(source), "--detector=none", f"--out={tmp_path / 'killed'}"]
    with subprocess.Popen([sys.executable, "-m", "vlp_jax.cli", *words], stdout=subprocess.DEVNULL) as process:
        first = tmp_path / "killed.partial" / "train" / "00000" / "shard.json"
        while not first.exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    written = first.stat().st_mtime_ns
    assert cli.main(words) == 0
    assert fingerprints(tmp_path / "killed") == whole
    assert (tmp_path / "killed" / "train" / "00000" / "shard.json").stat().st_mtime_ns == written
