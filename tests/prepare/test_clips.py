"""`vlp-jax prepare` for clips."""

import csv

import numpy as np
import pytest

from tests.prepare.test_videos import SIZE, counting, numbers
from vlp_jax.cli import main
from vlp_jax.data.clips.frames import ClipSpan
from vlp_jax.data.clips.opening import open_clips


@pytest.fixture
def prepare(write_video, tmp_path):
    (tmp_path / "videos").mkdir()
    for number, name in enumerate("abcd"):
        path = write_video(tmp_path / "videos" / f"{name}.mp4", counting(60))
        path.write_bytes(path.read_bytes() + b"\0\0\0\x08free" * number)  # Padding: they are not copies.

    def run(source, *flags, text=None):
        if text:
            (tmp_path / source).write_text(text)
        out = str(tmp_path / "out")
        status = main(["prepare", str(tmp_path / source), "--out", out, "--frames=3", "--frame-size=16x32", *flags])
        return status or open_clips(out, None)

    return run


def contents(data):
    found = {}
    for split, clips in ((split, data.split(split)) for split in data.splits):
        names = list(clips.names())
        found[split] = [(names[n], text) for n, text in zip(clips.caption_clips, clips.texts(None), strict=True)]
    return found


def test_clips_that_cannot_be_read_are_listed_and_the_rest_are_kept(prepare, tmp_path):
    (tmp_path / "videos" / "d.mp4").write_text("not a video")
    rows = [
        "a.mp4,one,4,4.9,0.01",
        "a.mp4,again,4,4.9,",
        "B,two,,,",
        "c.mp4,late,7,8,",
        "d.mp4,bad,,,",
        "=e.mp4,lost,,,",
    ]
    data = prepare("a.csv", text="\n".join(["split,video,caption,start,end,size", *(f"test,{row}" for row in rows)]))
    assert contents(data) == {"test": [("a.mp4#t=4,4.9", "one"), ("a.mp4#t=4,4.9", "again"), ("b.mp4", "two")]}
    clips = data.split("test")
    assert numbers(clips.frames(0, 3)) == [41, 44, 47] and data.size == SIZE
    np.testing.assert_allclose(clips.entity_sizes, [0.01, np.nan])
    with (tmp_path / "out" / "skipped.csv").open(encoding="utf-8-sig") as file:
        reasons = dict(csv.reader(file))
    assert (
        reasons.keys() == {"clip", "c.mp4#t=7,8", "d.mp4", "'=e.mp4"}
        and "after the video's end" in reasons["c.mp4#t=7,8"]
    )


def test_a_folder_of_transcripts_is_cut_into_windows_and_split_by_video(prepare, tmp_path, capsys):
    for name in "abc":
        cues = (f"00:0{i}.000 --> 00:0{i + 1}.000\n{name}{i}" for i in range(4))
        (tmp_path / "videos" / f"{name}.en.vtt").write_text("\n\n".join(["WEBVTT", *cues]))
    found = contents(prepare("videos", "--min-words=2", "--clip-seconds=3"))
    assert "d.mp4" in capsys.readouterr().err and found.keys() == {"train", "val", "test"}
    for pairs in found.values():
        own = ClipSpan.of(pairs[0][0]).video[0]
        assert pairs == [(f"{own}.mp4#t=0,3", f"{own}0 {own}1"), (f"{own}.mp4#t=1.5,4.5", f"{own}2 {own}3")]


@pytest.mark.parametrize(("sources", "shared"), [("abc", False), ("aab", True)])
def test_files_that_are_cuts_of_one_video_stay_in_one_split(prepare, tmp_path, capsys, sources, shared):
    video = (tmp_path / "videos" / "a.mp4").read_bytes()
    names = [f"{sources[number % 3]}_{number}_{number + 5}.mp4" for number in range(12)]
    for number, name in enumerate(names):
        (tmp_path / "videos" / name).write_bytes(video + b"\0\0\0\x08free" * number)
    found = contents(prepare("a.csv", text="\n".join(["video,caption", *(f"{name},Hi" for name in names)])))
    videos = [{name[0] for name, _ in pairs} for pairs in found.values()]
    assert len(videos) == 3 and (sum(map(len, videos)) > len(set(sources))) == shared
    assert ("the splits share videos" in capsys.readouterr().err) == shared


def test_splitting_by_caption_keeps_every_clip_and_shares_no_wording(prepare):
    rows = [f"{name}.mp4,{text}" for name in "ab" for text in ("A cow.", "a cow", "A pig", "A hen", "a hen.")]
    found = contents(prepare("a.csv", "--split-by=captions", text="\n".join(["video,caption", *rows])))
    wordings = [{(name, text[2:5]) for name, text in pairs} for pairs in found.values()]
    assert [len(one) for one in wordings] == [2, 2, 2] and len(set.union(*wordings)) == 6
    assert sum(map(len, found.values())) == len(rows)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("video,caption\nx.mp4,Hi", [], "No clip can be read"),
        ("video,caption,split\na.mp4,Hi,val\nb.mp4,Ho,", [], "a.csv, line 3: it has no split"),
        ("video,caption\na.mp4,Hi", ["--size=64"], "Their size is --frame-size"),
        ("video,caption\na.mp4,Hi", ["--frame-size=big"], "Give HEIGHTxWIDTH"),
        ("image,caption\na.jpg,Hi", [], "Omit the options for clips"),
    ],
)
def test_a_fault_is_one_message_and_nothing_is_written(prepare, tmp_path, capsys, text, flags, message):
    assert prepare("a.csv", *flags, text=text) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.glob("out*"))
