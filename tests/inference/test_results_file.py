"""`predict --out` writes what `--json` prints, and goes on after an interruption without repeating work."""

import csv
import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.published import jpeg
from vlp_jax import cli
from vlp_jax.inference import answering, regions, results_file
from vlp_jax.recipes.affection import predictor as idioms
from vlp_jax.recipes.mabsa import predictor as posts

KILLED_MIDWAY = """
import os, signal, sys
from vlp_jax import cli
from vlp_jax.inference import results_file

results_file._SAVE_EVERY_SECONDS = 0
reach = results_file._SavedProgress.reach

def reach_or_die(self, done):
    if done == 41:  # Its rows are on the disk, and do not count yet.
        self._rows.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    reach(self, done)

results_file._SavedProgress.reach = reach_or_die
cli.main(sys.argv[1:])
"""


def printed_rows(words, capsys):
    capsys.readouterr()
    assert cli.main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def rounded(rows):
    """Another batch may round otherwise."""
    return json.loads(json.dumps(rows), parse_float=lambda text: pytest.approx(float(text), abs=1e-4))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def interrupt(words, monkeypatch, after=2):
    """Runs a command until it has reported its progress so many times, and returns how many inputs were done."""
    reach, reports = results_file._SavedProgress.reach, []

    def reach_or_stop(self, done):
        if len(reports) == after:
            raise KeyboardInterrupt
        reports.append(done)
        reach(self, done)

    with monkeypatch.context() as patch:
        patch.setattr(results_file._SavedProgress, "reach", reach_or_stop)
        assert cli.main(words) == 130
    return reports[-1]


@pytest.fixture
def command_for(tiny_model, tiny_config, collection, tmp_path, monkeypatch):
    for module, name in ((regions, "_IMAGES"), (answering, "_EXAMPLES"), (posts, "_POSTS"), (idioms, "_USES")):
        monkeypatch.setattr(module, f"{name}_AT_ONCE", 1)

    def make(recipe):
        data = tiny_config(recipe=recipe)["data.path"]
        (tmp_path / "idioms.txt").write_text("".join(f"see red{' red' * n}\n" for n in range(14)))
        for name in "abc":
            shutil.copy(collection / "photos" / "farm.mp4", tmp_path / f"{name}.mp4")
        inputs = {
            "retrieval": [data, "--text=a dog", "--text=a cat"],
            "oscar_caption": [data, "--split=val", "--split=test", "--num-beams=2", "--num-keep-best=2"],
            "uniter_vqa": [data, "--split=val", "--top=2"],
            "mabsa_finetune": [data, "--split=val", "--split=test", "--num-beams=1"],
            "affection": [str(tmp_path / "idioms.txt")],
            "clip4mc": [*(str(tmp_path / f"{name}.mp4") for name in "abc"), "--text=a dog"],
        }
        return ["predict", tiny_model(recipe), *inputs[recipe]]

    return make


@pytest.mark.parametrize(
    ("recipe", "header"),
    [
        ("retrieval", "image_id,text,score"),
        pytest.param("oscar_caption", "image_id,caption,conf,caption_2,conf_2", marks=pytest.mark.slow),
        ("uniter_vqa", "image,text,answer,probability,answer_2,probability_2"),
        pytest.param("mabsa_finetune", "id,text,term,start,end,polarity", marks=pytest.mark.slow),
        ("affection", "idiom,context,"),
        ("clip4mc", "video,start,end,text,score"),
    ],
)
def test_every_predictor_goes_on_where_it_stopped(recipe, header, command_for, tmp_path, monkeypatch, capsys):
    words, out = command_for(recipe), tmp_path / "results.jsonl"
    expected = printed_rows(words, capsys)
    done = interrupt([*words, f"--out={out}"], monkeypatch)
    assert not out.exists()
    assert cli.main([*words, f"--out={out}"]) == 0
    assert f"Resuming: {done} of" in capsys.readouterr().out
    assert read_jsonl(out) == rounded(expected)
    assert not list(tmp_path.glob("*.partial"))

    assert cli.main([*words, f"--out={tmp_path / 'results.csv'}"]) == 0
    assert (tmp_path / "results.csv").read_text(encoding="utf-8-sig").startswith(header)
    assert len(read_csv(tmp_path / "results.csv")) >= len(expected)


def test_a_killed_process_goes_on(siglip, collection, tmp_path, capsys):
    photos, out = shutil.copytree(collection / "photos", tmp_path / "photos"), tmp_path / "results.jsonl"
    for name in ("2.jpg", "60.jpg"):
        (photos / name).write_text("no picture")
    words = ["predict", siglip.name, str(photos), "--text=a dog", "--text=a cat"]
    assert subprocess.run([sys.executable, "-c", KILLED_MIDWAY, *words, f"--out={out}"]).returncode == -signal.SIGKILL
    assert cli.main([*words, f"--out={out}"]) == 0
    shown = capsys.readouterr()
    assert "Resuming: 40 of 97 inputs" in shown.out
    assert "60.jpg is left out" in shown.err
    assert "/2.jpg" not in shown.err
    assert read_jsonl(out) == rounded(printed_rows(words, capsys))


def test_other_work_is_never_mixed_in(siglip, collection, tmp_path, monkeypatch, capsys):
    photos = shutil.copytree(collection / "photos", tmp_path / "photos")
    words = ["predict", siglip.name, str(photos), f"--out={tmp_path / 'results.csv'}", "--text=a dog"]
    interrupt(words, monkeypatch)
    assert cli.main([*words, "--text=a cat"]) == 2
    assert "unfinished results of another model or command" in capsys.readouterr().err
    (photos / "0.jpg").write_bytes(jpeg(500))
    assert cli.main(words) == 2
    assert "inputs that have changed since" in capsys.readouterr().err
    assert (tmp_path / "results.csv.partial" / "state.json").exists()


def test_a_table_keeps_text_as_text_and_replaces_only_its_own(siglip, collection, tmp_path, capsys):
    out, texts = tmp_path / "results.csv", ['=SUM(1) "a", dog', "a café\ncat"]
    inputs = [str(collection / "photos" / name) for name in ("0.jpg", "farm.mp4")]
    words = ["predict", siglip.name, *inputs, *(f"--text={text}" for text in texts), f"--out={out}"]
    assert cli.main(words) == 0
    rows = read_csv(out)
    assert {row["text"] for row in rows} == {f"'{texts[0]}", texts[1]}
    assert (rows[0]["video"], rows[-1]["image_id"], rows[-1]["video"]) == ("", "", inputs[1])
    assert out.read_bytes().startswith(b"\xef\xbb\xbf")
    assert cli.main(words) == 0
    out.write_text("my notes")
    assert cli.main(words) == 2
    assert out.read_text() == "my notes"
    assert cli.main(["predict", siglip.name, "absent.jpg", "--text=a", f"--out={tmp_path / 'new.csv'}"]) == 2
    assert cli.main([*words[:-1], "--out=results.xlsx"]) == 2
    assert "ends in .csv or .jsonl" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.partial"))
