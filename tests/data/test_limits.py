"""A record past the limit is refused before it is unpacked."""

import io
import os
import zipfile

import lz4.frame
import numpy as np
import pytest

from vlp_jax.data import MAX_RECORD_BYTES
from vlp_jax.data.oscar_files.features import FeatureTsv
from vlp_jax.data.pickles import read_pickled_arrays
from vlp_jax.data.uniter_db.database import RecordError, decode_arrays, decode_caption
from vlp_jax.errors import UserError
from vlp_jax.prepare.feature_files import read_features
from vlp_jax.prepare.options import ClipSettings, RegionSettings
from vlp_jax.prepare.videos import UnreadableVideoError, Video

TOO_LARGE = "over the limit of 256 MiB"


def test_an_archive_that_unpacks_to_too_much(tmp_path):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("features.npy", b"")
        archive.getinfo("features.npy").file_size = MAX_RECORD_BYTES + 1
    with pytest.raises(RecordError, match=TOO_LARGE):
        decode_arrays(packed.getbuffer(), ["features"], 1)
    (tmp_path / "a.npz").write_bytes(packed.getvalue())
    with pytest.raises(UserError, match=rf"a\.npz.*{TOO_LARGE}"):
        read_features(tmp_path / "a.npz")


def test_a_caption_that_unpacks_to_too_much():
    with pytest.raises(RecordError, match=TOO_LARGE):
        decode_caption(memoryview(lz4.frame.compress(bytes(MAX_RECORD_BYTES + 1))))


@pytest.mark.parametrize("read", [read_pickled_arrays, lambda path: FeatureTsv(path).stored_width])
def test_a_huge_file_of_one_record(tmp_path, read):
    (path := tmp_path / "huge").write_text("key\t36\tAAAA")
    os.truncate(path, 100 * MAX_RECORD_BYTES)
    with pytest.raises(UserError, match=f"huge.*{TOO_LARGE}"):
        read(path)


def test_regions_and_frames(tmp_path):
    arrays = {"features": np.ones((1001, 2)), "boxes": np.zeros((1001, 4))}
    np.savez(tmp_path / "all.npz", **arrays)
    np.savez(tmp_path / "ranked.npz", conf=np.ones(1001), **arrays)
    assert len(read_features(tmp_path / "ranked.npz", RegionSettings(max_bb=1000))) == 1000
    with pytest.raises(UserError, match="1,001 boxes, over the limit"):
        read_features(tmp_path / "all.npz")
    with pytest.raises(UserError, match="max-bb <= 1000"):
        RegionSettings(max_bb=1001)
    with pytest.raises(UserError, match=TOO_LARGE):
        ClipSettings(frames=128, frame_size="1024x1024")


def test_a_video_with_huge_frames(tmp_path, write_video):
    path = write_video(tmp_path / "huge.mp4", np.zeros((1, 4322, 8192, 3), "u1"), preset="ultrafast")
    with pytest.raises(UnreadableVideoError, match="more than 35,389,440 pixels"):
        Video.open(path)
