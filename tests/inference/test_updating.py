"""An index that is brought up to date: only changes cost work, and no failure or mistake costs the index."""

import contextlib
import errno
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image

import vlp_jax
from tests.made_up_clip import write_siglip
from vlp_jax import cli, opening
from vlp_jax.backbones.clip.encoder import ClipEncoder
from vlp_jax.errors import UserError
from vlp_jax.inference import photos as decoding
from vlp_jax.inference import sources, storage, updating
from vlp_jax.inference.journal import Journal
from vlp_jax.search import ClipModel, Index

QUERY = "a red dog"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vlp_jax.load(write_siglip(tmp_path_factory.mktemp("model")))


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Six photos in the working folder's `photos`."""
    monkeypatch.chdir(tmp_path)
    for seed in range(6):
        draw(Path(f"photos/{seed}.png"), seed)
    return Path("photos")


@pytest.fixture
def encoded(monkeypatch):
    """A list with an entry for each picture or frame that has passed through the network."""
    seen = []

    def pictures(self, pixels, real=ClipEncoder.stream_pictures):
        return real(self, (seen.append(None) or picture for picture in pixels))

    monkeypatch.setattr(ClipEncoder, "stream_pictures", pictures)
    return seen


@pytest.fixture
def command(capsys):
    """Runs `vlp-jax index ... --out index`, checks its status, and returns what it has said."""

    def run(*arguments, status=0, out="index"):
        capsys.readouterr()
        found = cli.main(["index", *map(str, arguments), "--out", out])
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return run


def test_a_wrong_hint_at_the_models_kind_does_no_harm(model, photos):
    expected, manifest = model.index(photos, "index").search(QUERY), Path("index/index.json")
    assert '"model_kind": "siglip"' in manifest.read_text()
    manifest.write_text(manifest.read_text().replace('"model_kind": "siglip"', '"model_kind": "lightningdot"'))
    assert Index("index").search(QUERY) == expected


def draw(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)).save(path, "PNG")


def rows(folder="index"):
    """Each row's vector by its name, in the index's order."""
    images = storage.open_snapshot(Path(folder)).images
    return dict(zip(images.all_records(), np.array(images.vectors), strict=True))


def assert_is_of(model, folder, index="index"):
    """The index has the model's vector of each PNG in the folder, in order, and no files besides its own."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.png"))
    found = rows(index)
    assert list(found) == names
    np.testing.assert_allclose(list(found.values()), model.embed_images(folder / name for name in names), atol=1e-5)
    assert len(list(Path(index).glob("images*.f32"))) == 1
    assert not [*Path(index).parent.glob("*.journal"), *Path(index).glob("*.journal"), *Path().rglob("*.tmp")]


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def test_only_what_has_changed_is_encoded_and_each_kind_is_counted(model, photos, encoded, command):
    assert "6 added, 0 updated, 0 removed" in command(model.name, photos)
    encoded.clear()
    draw(photos / "new/a.png", 10)
    shutil.copy(photos / "new/a.png", photos / "new/twin.png")
    shutil.copy(photos / "5.png", photos / "copy.png")
    before = (photos / "0.png").stat()
    draw(photos / "0.png", 11)
    os.utime(photos / "0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    (photos / "1.png").unlink()
    (photos / "2.png").rename(photos / "new/2.png")
    (photos / "3.png").touch()
    assert "3 added, 1 updated, 1 removed, 1 renamed, 3 unchanged" in command(photos)
    assert len(encoded) == 2
    assert_is_of(model, photos)


def test_an_index_that_is_up_to_date_needs_no_model_and_no_reading(model, photos, command, monkeypatch):
    (photos / "bad.jpg").write_text("no picture")
    model.index(photos, "index", captions=[QUERY])
    monkeypatch.setattr(opening, "load_dual_encoder", None)
    (photos / "0.png").touch()
    (photos / "1.png").rename(photos / "9.png")
    assert "1 renamed" in command(photos)
    (photos / "2.png").touch()
    assert "is up to date" in command(photos)
    assert Index("index").search_like("9.png")[0].image == "9.png"
    monkeypatch.setattr(sources, "digest_of", None)
    before = contents(".")
    said = command(photos)
    assert "is up to date: 0 added, 0 updated, 0 removed" in said and "bad.jpg (not an image" in said
    assert contents(".") == before


@pytest.mark.parametrize("seed", range(3))
def test_any_history_ends_in_the_index_of_the_folder_as_it_is(model, photos, encoded, seed):
    rng, known = np.random.default_rng(seed), set()
    for _ in range(8):
        for _ in range(rng.integers(5)):
            one, other = (photos / f"{number}.png" for number in rng.choice(range(1, 9), 2, replace=False))
            action = rng.integers(4) if one.exists() else 0
            if action == 0:
                draw(one, rng.integers(12))
            else:
                [os.unlink, lambda path, to=other: path.replace(to), Path.touch][action - 1](one)
        encoded.clear()
        model.index(photos, "index")
        present = {path.read_bytes() for path in photos.iterdir()}
        assert len(encoded) == len(present - known)
        known = present
        assert_is_of(model, photos)


def test_options_stay_until_they_are_given_again(model, photos, command):
    pytest.importorskip("faiss")

    def captions():
        return sorted(hit.caption for hit in Index("index").search_captions("0.png", approximate=True))

    model.index(photos, "index", captions=["a dog", "a cat"])
    assert "Updated index" in command(photos, "--approximate")
    draw(photos / "new.png", 10)
    command(photos)
    assert captions() == ["a cat", "a dog"]
    assert Index("index").search_like("new.png", approximate=True)[0].image == "new.png"
    Path("more.txt").write_text("a dog\nthe snow\n")
    assert "Encoding 1 captions" in command(photos, "--captions=more.txt")
    assert captions() == ["a dog", "the snow"]
    command(photos, "--no-approximate")
    model.index(photos, "index", captions=[])
    assert not [*Path("index").glob("*.faiss"), *Path("index").glob("captions*")]


# Mistakes.


def test_a_source_that_is_gone_empty_or_another_leaves_the_index_alone(model, photos, command):
    model.index(photos, "index")
    before = contents("index")
    photos.rename("moved")
    assert "photos does not exist" in command(photos, status=2)
    photos.mkdir()
    assert "check that its disk is mounted" in command(photos, status=2)
    draw(photos / "stray.png", 10)
    assert "lacks 6 of its 6" in command(photos, status=2)
    for seed in range(6):
        draw(Path(f"camera/{seed}.png"), 20 + seed)
    assert "index is the index of" in command("camera", status=2)
    assert contents("index") == before

    assert "0 added, 0 updated, 0 removed, 0 renamed, 6 unchanged" in command("moved")
    assert Index("index").picture("0.png") == Path("moved/0.png").resolve()
    assert "6 updated" in command("camera", "--prune")
    assert_is_of(model, Path("camera"))


def test_the_loss_of_most_photos_must_be_confirmed(model, photos, command):
    for seed in range(20):
        draw(photos / f"disk/{seed}.png", 10 + seed)
    model.index(photos, "index")
    shutil.rmtree(photos / "disk")
    assert "lacks 20 of its 26" in command(photos, status=2) and len(rows()) == 26
    assert "20 removed" in command(photos, "--prune")


def test_what_cannot_be_opened_stays_and_what_is_no_picture_now_goes(model, photos, command, monkeypatch):
    draw(Path("disk/far.png"), 10)
    (photos / "linked").symlink_to(Path("disk").resolve())
    model.index(photos, "index")
    before = rows()
    Path("disk").rename("unmounted")
    (photos / "0.png").touch()
    (photos / "1.png").write_text("no picture")

    def denied(path, *arguments, real=Path.open, **keywords):
        if path.name == "0.png":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", denied)
        assert "1 removed" in command(photos)
    assert list(rows()) == [name for name in before if name != "1.png"]
    np.testing.assert_array_equal(rows()["0.png"], before["0.png"])
    skipped = Path("index/skipped.csv").read_text()
    assert skipped.count("stays as it was indexed") == 2 and "1.png" in skipped

    Path("unmounted").rename("disk")
    draw(photos / "1.png", 1)
    assert "1 added" in command(photos) and not Path("index/skipped.csv").exists()


def test_an_update_that_finds_most_files_damaged_needs_prune(model, photos, command):
    for seed in range(6, 24):
        draw(photos / f"{seed}.png", seed)
    model.index(photos, "index")
    for seed in range(23):
        (photos / f"{seed}.png").write_bytes(b"")
    assert "--prune" in command(photos, status=2)
    assert len(Index("index")) == 24
    assert "23 removed" in command(photos, "--prune")


def test_a_photo_that_the_disk_fails_to_deliver_is_read_again_next_time(model, photos, monkeypatch):
    def image_or_reason(file, size, real=decoding.image_or_reason):
        return os.strerror(errno.EIO) if file.name == "0.png" else real(file, size)

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "image_or_reason", image_or_reason)
        assert len(model.index(photos, "index")) == 5
    assert len(model.index(photos, "index")) == 6


def test_an_interrupted_first_build_remembers_its_model(photos, command, monkeypatch):
    def encode_files(self, folder, parts, real=ClipModel.encode_files):
        yield from real(self, folder, parts[:2])
        raise UserError("Interrupted.")

    monkeypatch.setattr(updating, "DEFAULT_MODEL", "./no-such-model")
    with monkeypatch.context() as patch:
        patch.setattr(ClipModel, "encode_files", encode_files)
        command(write_siglip(Path("own")), photos, status=2)
    assert "Resuming: 2" in command(photos)


def test_a_page_shows_the_data_sets_own_pictures_once_their_folder_is_gone(model, photos):
    rows = [{"image": path.name, "caption": QUERY} for path in photos.iterdir()]
    model.index(vlp_jax.prepare(rows, "data", images=photos, detector="none", verbose=False), "index")
    shutil.rmtree(photos)
    assert cli.main(["search", "index", QUERY, "--html", "page.html"]) == 0
    assert Path("page.html").read_text().count("<img") == 6


def test_a_query_in_a_script_that_the_model_lacks_is_refused(model, photos):
    with pytest.raises(UserError, match="cannot read"):
        model.index(photos, "index").search("雪の中の犬")


def test_a_photo_that_changes_while_it_is_read_waits_for_the_next_run(model, photos, monkeypatch):
    def encode_files(self, folder, parts, real=ClipModel.encode_files):
        draw(photos / "0.png", 10)
        (photos / "1.png").touch()
        return real(self, folder, parts)

    shutil.copy(photos / "0.png", photos / "twin.png")
    with monkeypatch.context() as patch:
        patch.setattr(ClipModel, "encode_files", encode_files)
        assert len(model.index(photos, "index")) == 5
    model.index(photos, "index")
    assert_is_of(model, photos)


def test_other_weights_are_refused_and_the_index_outlives_its_own(photos, command):
    command(write_siglip(Path("run")), photos)
    assert "is up to date" in command(shutil.copytree("run", "copy"), photos)
    draw(photos / "new.png", 10)
    before = contents("index")
    shutil.rmtree("run")
    assert "their vectors do not mix" in command(write_siglip(Path("run"), seed=1), photos, status=2)
    assert contents("index") == before
    shutil.rmtree("run")
    command(photos)
    assert_is_of(vlp_jax.load("copy"), photos)


def test_an_output_that_is_no_index_is_not_touched(model, photos, command):
    Path("site").mkdir()
    Path("site/index.json").write_text("{}")
    before = contents(".")
    for out, message in (("photos", "is not an index"), ("photos/0.png", "is not an index"), ("site", "not a vlp_jax")):
        assert message in command(model.name, photos, status=2, out=out)
    assert contents(".") == before


def test_an_index_may_lie_among_its_photos_and_keeps_other_files(model, photos, command):
    command(model.name, photos, out="photos/index")
    Path("photos/index/images.txt").write_text("my notes")
    draw(photos / "new.png", 10)
    assert "warning" not in command(photos, out="photos/index")
    assert_is_of(model, photos, "photos/index")
    assert Path("photos/index/images.txt").exists()


def test_a_name_that_is_not_unicode_is_listed_as_skipped(model, photos, command):
    draw(photos / os.fsdecode(b"caf\xe9.png"), 10)
    assert "its name is not UTF-8" in command(model.name, photos) and len(rows()) == 6


def test_an_index_of_version_1_is_searched_and_says_how_to_replace_it(photos, command):
    with tarfile.open(Path(__file__).parents[1] / "stored" / "2.tar.xz") as archive:
        archive.extractall("stored", filter="data")
    index = Index("stored/index", data="stored/data/captions")
    hits = index.search(QUERY, 3, rerank="stored/models/uniter_retrieval")
    assert len({hit.rerank_score for hit in hits}) == 3 and index.search_like(hits[0].image)
    before = contents("stored/index")
    said = command("stored/data/captions", status=2, out="stored/index")
    assert contents("stored/index") == before
    command(*re.search(r"vlp-jax index (.*) --out NEW", said)[1].split())
    assert [hit.image for hit in Index("index").search(QUERY)] == [hit.image for hit in index.search(QUERY)]


# The hub.


def test_an_index_names_a_hub_models_commit_and_keeps_to_it(photos, command, tmp_path, monkeypatch):
    cache, first, second = tmp_path / "hub" / "models--acme--tiny", "a" * 40, "b" * 40
    for seed, commit in enumerate((first, second)):
        write_siglip(cache / "snapshots" / commit, seed)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(first)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(updating, "DEFAULT_MODEL", "acme/tiny")
    model = vlp_jax.load("acme/tiny")
    command(photos)
    assert json.loads(Path("index/index.json").read_text())["hub_model"] == f"acme/tiny@{first}"
    assert not Path("index/model").exists() and not list(Path("index").glob("*.regions"))

    (cache / "refs" / "main").write_text(second)
    draw(photos / "new.png", 10)
    command("acme/tiny", photos)
    assert_is_of(model, photos)
    assert "their vectors do not mix" in command(f"acme/tiny@{second}", photos, status=2)
    Path("acme").mkdir()
    (hit,) = Index("index").search(QUERY, 1)
    assert hit.score == pytest.approx(model.embed_images([hit.path])[0] @ model.embed_texts([QUERY])[0], abs=1e-5)


# Failures, readers and other writers.


def test_a_reader_keeps_its_whole_index_through_updates(model, photos, monkeypatch):
    pytest.importorskip("faiss")
    expected = model.index(photos, "index", captions=["a dog"], approximate=True).search(QUERY)
    reader = Index("index")
    (photos / "0.png").unlink()
    model.index(photos, "index", captions=["a cat"])
    for approximate in (False, True):
        assert [hit.image for hit in reader.search(QUERY, approximate=approximate)] == [hit.image for hit in expected]
    assert reader.search_captions("0.png")[0].caption == "a dog"

    def read_then_update(folder, real=storage.read_manifest):
        manifest = real(folder)
        monkeypatch.setattr(storage, "read_manifest", real)
        (photos / "1.png").unlink()
        model.index(photos, "index")
        return manifest

    monkeypatch.setattr(storage, "read_manifest", read_then_update)
    assert len(Index("index").search(QUERY, approximate=True)) == 4


@pytest.mark.parametrize("is_first", [True, False])
def test_a_second_writer_is_refused(model, photos, monkeypatch, is_first):
    def add(self, key, encoding, real=Journal.add):
        real(self, key, encoding)
        with pytest.raises(UserError, match="Another command is writing index"):
            model.index(photos, "index")

    if not is_first:
        model.index(photos, "index")
    draw(photos / "new.png", 10)
    monkeypatch.setattr(Journal, "add", add)
    model.index(photos, "index")
    assert_is_of(model, photos)


@pytest.mark.parametrize("is_first", [True, False])
def test_the_disk_as_it_is_at_any_step_holds_a_whole_index_and_the_work_so_far(
    model, photos, encoded, monkeypatch, is_first
):
    """A kill leaves the files as they are. So they are copied before each renaming, removal and new vector."""
    Path("disk").mkdir()
    if not is_first:
        model.index(photos, "disk/index", captions=["a dog"])
    old = [] if is_first else list(rows("disk/index"))
    (photos / "0.png").unlink()
    for seed in range(3):
        draw(photos / f"new{seed}.png", 10 + seed)
    moments, added = [], []

    def copying(real):
        def step(*arguments, **keywords):
            moments.append((shutil.copytree("disk", f"moment{len(moments)}"), len(added)))
            return real(*arguments, **keywords)

        return step

    def add(self, key, encoding, real=Journal.add):
        real(self, key, encoding)
        added.extend([key] if not key.startswith("text") else [])

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", copying(add))
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        model.index(photos, "disk/index", captions=["a cat"])
    new = rows("disk/index")
    assert len(moments) > 20
    for disk, done in moments:
        index = Path(disk, "index")
        assert (list(rows(index)) if index.exists() else []) in (old, list(new))
        encoded.clear()
        model.index(photos, index, captions=["a cat"])
        assert len(encoded) == len(added) - done
        np.testing.assert_allclose(list(rows(index).values()), list(new.values()), atol=1e-5)
        assert os.listdir(disk) == ["index"] and sorted(os.listdir(index)) == sorted(os.listdir("disk/index"))  # noqa: PTH208


KILLED = """
import itertools, os, signal, sys
from vlp_jax import cli
from vlp_jax.inference.journal import Journal

def add(self, key, encoding, real=Journal.add, counter=itertools.count()):
    if next(counter) == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    real(self, key, encoding)

Journal.add = add
cli.main(["index", sys.argv[1], "photos", "--out=index"])
"""


def test_a_kill_within_a_video_keeps_its_finished_clips(model, photos, encoded, command, write_video):
    frames = np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8)
    write_video(photos / "film.mp4", frames, rate=1)
    assert subprocess.run([sys.executable, "-c", KILLED, model.name]).returncode == -signal.SIGKILL
    assert "unfinished work of another model" in command(write_siglip(Path("other"), seed=1), photos, status=2)
    assert "Resuming: 8 vectors are done" in command(model.name, photos)
    assert len(encoded) == model.frames and sorted(map(str, Path().iterdir())) == ["index", "other", "photos"]
    np.testing.assert_allclose(list(rows().values()), model.embed_media(photos / name for name in rows()), atol=1e-5)

    encoded.clear()
    (photos / "film.mp4").rename(photos / "renamed.mp4")
    assert "1 renamed" in command(photos) and not encoded and "renamed.mp4#t=8,16" in rows()


@contextlib.contextmanager
def files_of_at_most(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("room", [0, 20_000, 130_000])
def test_a_write_without_room_keeps_the_index_and_the_work_that_fitted(model, photos, encoded, room):
    model.index(photos, "index")
    before = contents("index")
    for seed in range(8):
        draw(photos / f"new{seed}.png", 10 + seed)
    with pytest.raises(OSError), files_of_at_most(room):
        model.index(photos, "index")
    assert before.items() <= contents("index").items() and len(Index("index").search(QUERY)) == 6
    encoded.clear()
    model.index(photos, "index")
    assert len(encoded) in ([8] if room < 100_000 else range(1, 8))
    assert_is_of(model, photos)


def test_a_damaged_journal_is_named(model, photos, command):
    Path("index.journal").mkdir()
    Path("index.journal/journal.sqlite").write_text("junk" * 100)
    assert "index.journal is damaged" in command(model.name, photos, status=2)


def test_memory_does_not_hold_the_vectors(model, photos, monkeypatch):
    width = 2**16
    for seed in range(60):
        draw(photos / f"more/{seed}.png", 10 + seed)
    monkeypatch.setattr(model, "width", width)
    monkeypatch.setattr(
        ClipEncoder, "stream_pictures", lambda self, pixels: (np.ones(width, np.float32) for _ in pixels)
    )
    tracemalloc.start()
    try:
        model.index(photos, "index")
        (photos / "0.png").unlink()
        model.index(photos, "index")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < next(Path("index").glob("*.f32")).stat().st_size / 3


def test_parts_share_the_work_of_making_and_of_updating(model, photos, encoded, capsys):
    def run_part(part):
        encoded.clear()
        assert cli.main(["index", model.name, "photos", "--out=index", f"--part={part}"]) == 0
        return len(encoded)

    assert [run_part("2/3"), run_part("0/3"), run_part("0/3")] == [2, 2, 0]
    assert "once these are too: 1/3" in capsys.readouterr().out
    assert not Path("index").exists()
    assert run_part("1/3") == 2
    for seed in (6, 7):
        draw(Path(f"photos/{seed}.png"), seed)
    assert run_part("1/2") == 2
    assert len(Index("index")) == 6
    assert run_part("0/2") == 0

    shared, whole = (index.search(QUERY) for index in (Index("index"), model.index(photos, "whole")))
    assert [hit.image for hit in shared] == [hit.image for hit in whole]
    assert [hit.score for hit in shared] == pytest.approx([hit.score for hit in whole], abs=1e-5)
    assert not [*Path().glob("index.*"), *Path("index").glob("vlp-*")]


def test_a_command_without_parts_finishes_theirs_unless_its_model_is_another(model, photos, encoded, capsys):
    assert cli.main(["index", model.name, "photos", "--out=index", "--part=0/2"]) == 0
    other = str(write_siglip(Path("other"), seed=1))
    assert cli.main(["index", other, "photos", "--out=index", "--part=1/2"]) == 2
    assert "unfinished work of another model" in capsys.readouterr().err
    shutil.rmtree("index.parts/1-of-2")
    encoded.clear()
    assert len(model.index(photos, "index")) == 6
    assert len(encoded) == 3


@pytest.mark.slow
def test_parts_may_run_at_once(model, photos):
    command = [sys.executable, "-m", "vlp_jax.cli", "index", model.name, "photos", "--out=index"]
    processes = [subprocess.Popen([*command, f"--part={number}/3"]) for number in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(Index("index")) == 6
