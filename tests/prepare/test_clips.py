"""Decoding videos, and `vlp-jax prepare` for clips."""

import csv

import numpy as np
import pytest

from vlp_jax.cli import main
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.frames import ClipSpan
from vlp_jax.prepare.videos import UnreadableVideoError, Video

SIZE = (16, 32)


def counting(count):
    """Each frame's grey is four times its number."""
    return np.broadcast_to(4 * np.arange(count, dtype=np.uint8)[:, None, None, None], (count, 32, 48, 3))


def numbers(frames):
    return np.rint(frames.mean((1, 2, 3)) / 4).astype(int).tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.{suffix}", {"g": "7"}) for suffix in ("mp4", "mkv", "ts", "avi")),
        ("a.webm", {"codec": "libvpx"}),
        ("a.avi", {"codec": "mpeg4"}),
    ],
)
def test_frames_are_those_on_show_at_even_times_with_or_without_seeking(write_video, tmp_path, name, options):
    video = Video.open(write_video(tmp_path / name, counting(60), **options))
    assert video.seconds == pytest.approx(6, abs=0.01)
    assert numbers(video.clip(None, None, 4, SIZE)) == [7, 22, 37, 52]
    assert numbers(video.clip(4, 4.9, 3, SIZE)) == [41, 44, 47]
    assert numbers(video.clip(5.8, 9, 2, SIZE)) == [58, 59]


def test_odd_and_varying_rates_and_short_videos(write_video, tmp_path):
    odd = Video.open(write_video(tmp_path / "odd.mp4", counting(60), rate="30000/1001"))
    assert odd.seconds == pytest.approx(2.002) and numbers(odd.clip(None, None, 4, SIZE)) == [7, 22, 37, 52]
    varying = Video.open(write_video(tmp_path / "varying.mkv", counting(5), times=[0, 0.1, 0.2, 3, 3.9]))
    assert numbers(varying.clip(0, 4, 4, SIZE)) == [2, 2, 2, 3]
    for count, expected in ((1, [0, 0, 0, 0]), (2, [0, 0, 1, 1])):
        assert (
            numbers(Video.open(write_video(tmp_path / "s.mp4", counting(count))).clip(None, None, 4, SIZE)) == expected
        )


@pytest.mark.parametrize(("turns", "mirrored"), [(1, False), (2, False), (3, False), (0, True), (1, True)])
def test_a_rotated_video_is_upright_and_in_rgb(write_video, tmp_path, turns, mirrored):
    upright = np.zeros((3, 64, 96, 3), np.uint8)
    upright[:, :32, :48, 0] = 250
    stored = np.rot90(upright[:, :, ::-1] if mirrored else upright, -turns, (1, 2))
    path = write_video(tmp_path / "a.mp4", stored, rotation=90 * turns, mirrored=mirrored)
    (frame,) = Video.open(path).clip(None, None, 1, SIZE)
    np.testing.assert_allclose(frame[4::8, 8::16], [[[250, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]], atol=12)


@pytest.mark.parametrize("name", ["a.mp4", "faststart.mp4", "a.mkv"])
def test_a_video_that_is_cut_off_is_refused(write_video, tmp_path, name):
    noise = np.random.default_rng(0).integers(256, size=(60, 32, 48, 3), dtype=np.uint8)
    path = write_video(tmp_path / name, noise, container={"movflags": "faststart"} if "fast" in name else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableVideoError, match=r"cut off|damaged"):
        Video.open(path).clip(None, None, 4, SIZE)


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
