"""Decoding videos."""

import numpy as np
import pytest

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
