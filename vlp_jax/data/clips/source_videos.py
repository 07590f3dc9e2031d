"""Tells from a clip's name which video it was cut from, so that the cuts of one video can stay in one split."""

import posixpath
import re

from vlp_jax.data.clips.frames import ClipSpan
from vlp_jax.data.formats.paths import VIDEO_FILE

_TIME = r"\d{1,6}(?:\.\d+)?"  # Longer numbers are dates, as in a camera's VID_20240131_120000.
_TIMED_CUT = re.compile(rf"(?P<source>.+)_(?P<start>{_TIME})_(?P<end>{_TIME})")  # MSVD, Kinetics, VATEX, QVHighlights
_SCENE_CUT = re.compile(r"(?P<source>.+)-Scene-\d+")  # PySceneDetect
_YOUTUBE_ID = re.compile(r"[\w-]{11}", re.ASCII)


def source_video(clip: str) -> str:
    """Return a name that all clips of one video share.

    It is "farm" for farm.mp4#t=0,8, for farm_12_28.mp4 and for farm-Scene-003.mp4.
    The folder is part of that name, unless a cut is named after a YouTube id, which is the same video in any folder.
    """
    folder, stem = posixpath.split(VIDEO_FILE.sub("", ClipSpan.of(clip).video))
    timed = _TIMED_CUT.fullmatch(stem)
    if timed and float(timed["start"]) < float(timed["end"]):
        source = timed["source"]
        return source if _YOUTUBE_ID.fullmatch(source) else posixpath.join(folder, source)
    scene = _SCENE_CUT.fullmatch(stem)
    return posixpath.join(folder, scene["source"] if scene else stem)
