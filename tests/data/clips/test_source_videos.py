"""Clips of one source video are known by their names, and are kept out of train when another split has one."""

import numpy as np
import pytest

from vlp_jax.data.clips.clip_set import stored_clip
from vlp_jax.data.clips.frames import Frames, frame_info
from vlp_jax.data.clips.kind import KIND
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.clips.source_videos import source_video
from vlp_jax.errors import UserError


def write_clips(out, **splits):
    rng = np.random.default_rng(0)

    def clip(name):
        return stored_clip(name, Frames(rng.integers(256, size=(2, 8, 8, 3), dtype="u1"), 2.0), {name: f"in {name}"})

    KIND.write(out, frame_info(2, (8, 8)), {split: list(map(clip, names)) for split, names in splits.items()})
    return str(out)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("farm.mp4#t=0,8", "farm_12_28.mp4", True),
        ("farm-Scene-003.mp4", "farm_60.0_210.0.webm#t=1,2", True),
        ("train/-_hbPLsZvvo_000018_000025.mp4", "val/-_hbPLsZvvo_5_8.avi", True),
        ("monday/clip_0_10.mp4", "tuesday/clip_0_10.mp4", False),
        ("VID_20240131_120000.mp4", "VID_20240131_130000.mp4", False),
        ("take_7_1.mp4", "take_7_2.mp4", False),
        ("video_1.mp4", "video_2.mp4", False),
    ],
)
def test_names_say_which_clips_are_of_one_video(first, second, same):
    assert (source_video(first) == source_video(second)) == same


@pytest.mark.parametrize("seed", range(5))
def test_train_shares_no_video_with_a_stored_or_a_drawn_split(tmp_path, seed):
    videos = np.random.default_rng(seed).integers(12, size=40)
    names = [f"v{video}_{number}_{number + 1}.mp4" for number, video in enumerate(videos)]
    data = open_clips(write_clips(tmp_path / "a", train=names[2:], test=names[:2]), None, "", 0.2, separate_videos=True)
    train, val, test = ({*data.split(split).names()} for split in ("train", "val", "test"))
    held_out = {name.split("_")[0] for name in val | test}
    assert val and train == {name for name in names if name.split("_")[0] not in held_out}
    assert data.left_out == len(names) - len(train | val | test)
    clips = data.split("train")
    assert list(clips.texts(None)) == [f"in {name}" for name in clips.names()]


def test_splits_that_share_most_videos_are_refused(tmp_path):
    path = write_clips(tmp_path / "a", train=["a.mp4", "b.mp4", "c.mp4"], val=["a.mp4", "b.mp4#t=1,2"])
    assert len(open_clips(path, None).split("train")) == 3
    with pytest.raises(UserError, match=r"2 of the 3 training clips .* such as a\.mp4.*separate_videos=False"):
        open_clips(path, None, separate_videos=True).split("train")
