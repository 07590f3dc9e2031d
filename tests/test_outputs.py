"""Outputs replace nothing of the user's, go into existing folders, and leave no draft behind."""

import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from vlp_jax import cli, console, files, outputs
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.store import write_records
from vlp_jax.errors import UserError
from vlp_jax.inference.storage import TableFiles

WRITER = """
import signal, sys
from pathlib import Path
from vlp_jax.outputs import staged
with staged(Path(sys.argv[1])) as draft:
    draft.mkdir()
    print(draft, flush=True)
    signal.pause()
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def write_folder(out):
    outputs.require_vacant(out)
    with outputs.staged(out) as draft:
        (draft / "model").mkdir(parents=True)
        (draft / "index.json").write_text("{}")
        (draft / "vectors").write_text("1")


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/a").mkdir(parents=True)

    def run(score, *options):
        Path("runs/a/eval.json").write_text(f'{{"val": {{"mean_recall": {score}}}}}')
        return cli.main(["report", "runs", "--csv", "scores.csv", *options])

    return run


def test_a_report_refreshes_its_own_files_until_they_are_edited(report, capsys):
    assert (report(51.5), report(62.5)) == (0, 0)
    assert "62.5" in Path("scores.csv").read_text() and "62.5" in Path("report.html").read_text()
    Path("scores.csv").write_text(edited := Path("scores.csv").read_text() + "my note\n")
    assert report(73.5) == 2
    assert "has been changed since this command wrote it. Choose another --csv" in capsys.readouterr().err
    assert Path("scores.csv").read_text() == edited and "62.5" in Path("report.html").read_text()


@pytest.mark.parametrize("name", ["report.html", "scores.csv"])
def test_a_report_keeps_the_users_file_and_writes_nothing(report, name, tmp_path):
    Path(name).write_text("mine")
    assert report(50) == 2
    assert Path(name).read_text() == "mine" and names(tmp_path) == sorted([name, "runs"])


def test_search_checks_its_page_before_it_opens_the_index(report, capsys):
    assert report(50) == 0
    assert cli.main(["search", "absent", "a dog", "--html", "report.html"]) == 2
    assert "this command did not write it. Choose another --html" in capsys.readouterr().err


def test_a_link_is_judged_by_its_file_and_an_empty_file_may_be_filled(tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    (tmp_path / "link.png").symlink_to("mine.png")
    with pytest.raises(UserError, match=r"mine\.png already exists"):
        outputs.require_replaceable(tmp_path / "link.png", "predict", "--plot")
    with pytest.raises(UserError, match="not a folder that you may write"):
        outputs.require_replaceable(tmp_path / "mine.png" / "plot.png", "predict", "--plot")
    (tmp_path / "empty.png").touch()
    with outputs.writing(tmp_path / "empty.png", "predict", "--plot"):
        files.write_text(tmp_path / "empty.png", "plot")
    assert (tmp_path / "empty.png").read_text() == "plot"


def test_an_existing_folder_is_filled_and_not_replaced(tmp_path):
    (tmp_path / "volume" / "lost+found").mkdir(parents=True)
    before = (tmp_path / "volume").stat().st_ino, tmp_path.stat().st_mtime_ns
    write_folder(tmp_path / "volume")
    assert names(tmp_path / "volume") == ["index.json", "lost+found", "model", "vectors"]
    assert ((tmp_path / "volume").stat().st_ino, tmp_path.stat().st_mtime_ns) == before


def test_a_file_that_appears_in_the_folder_meanwhile_is_kept(tmp_path):
    with pytest.raises(OSError, match="Something else"), outputs.staged(tmp_path) as draft:
        draft.mkdir()
        (draft / "a").write_text("ours")
        (tmp_path / "a").write_text("mine")
    assert names(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "mine"


def test_an_interrupted_move_shows_no_manifest_and_is_completed_later(tmp_path, monkeypatch):
    def rename(path, target, real=Path.rename):
        if path.name == "vectors":
            raise KeyboardInterrupt
        real(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        write_folder(tmp_path)
    assert "index.json" not in names(tmp_path)
    with pytest.raises(UserError, match="already exists"):
        write_folder(tmp_path)
    assert names(tmp_path) == ["index.json", "model", "vectors"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_draft_is_cleared_once_its_writer_is_dead_and_no_sooner(tmp_path, exists):
    if exists:
        (tmp_path / "out").mkdir()
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "out"], stdout=subprocess.PIPE, text=True) as first:
        try:
            draft = Path(first.stdout.readline().strip())
            outputs.clear_dead(draft.parent)
            assert draft.exists()
        finally:
            first.send_signal(signal.SIGKILL)
    write_folder(tmp_path / "out")
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], ["index.json", "model", "vectors"])


def test_another_machines_draft_is_cleared_only_when_it_has_long_been_idle(tmp_path):
    lock, draft = tmp_path / ".out.0123abcd.vlp-lock", tmp_path / ".out.0123abcd.tmp"
    lock.write_text("another machine")
    draft.mkdir()
    (draft / "vectors").touch()
    (tmp_path / ".mine.0123abcd.tmp").touch()
    for path in (lock, draft, draft / "vectors"):
        outputs.clear_dead(tmp_path)
        assert draft.exists()
        os.utime(path, (0, 0))
    outputs.clear_dead(tmp_path)
    assert names(tmp_path) == [".mine.0123abcd.tmp"]


@pytest.mark.parametrize("what", ["records", "vectors", "graph", "cache"])
def test_a_write_without_room_ends_in_one_message_and_leaves_nothing(what, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path))
    rows = np.ones((20, 16), np.float32)
    if what == "graph":
        pytest.importorskip("faiss")

    def command():
        with outputs.staged(tmp_path / "out") as draft:
            draft.mkdir()
            side = TableFiles(draft, "images", rows.shape[1])
            side.write_vectors(rows)
            usual = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
            try:
                {
                    "records": lambda: write_records(draft / "records", [rows.tobytes()], 1),
                    "vectors": lambda: side.write_vectors(rows),
                    "graph": side.write_graph,
                    "cache": lambda: CachedArrays("test", 0, lambda: {"rows": rows}),
                }[what]()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    assert console.run_command(command) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert os.strerror(errno.EFBIG) in message and str(tmp_path) in message and ".tmp" not in message
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]


def test_a_lack_of_memory_ends_in_one_message_and_other_errors_do_not(capsys):
    def fail(message):
        raise RuntimeError(message)

    for command in (lambda: bytearray(2**60), lambda: np.empty(2**60, np.uint8), lambda: fail("RESOURCE_EXHAUSTED: x")):
        assert console.run_command(command) == 2
        (message,) = capsys.readouterr().err.splitlines()
        assert message.startswith("error: Out of memory")
    with pytest.raises(RuntimeError):
        console.run_command(lambda: fail("a bug"))


def test_a_failed_output_leaves_the_old_one_and_nothing_else(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(ZeroDivisionError), outputs.staged(tmp_path / "out") as draft:
        draft.write_text("half")
        _ = 1 / 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}
