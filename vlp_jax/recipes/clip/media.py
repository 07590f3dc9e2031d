"""Tells photos from videos, and finds both among the inputs of `predict`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.captions.pictures import Pictures, open_pictures
from vlp_jax.data.clips.frames import ClipSpan
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.formats.paths import IMAGE_FILE, VIDEO_FILE
from vlp_jax.errors import UserError
from vlp_jax.extras import install_command
from vlp_jax.inference.pictures import names_picture_set
from vlp_jax.inference.predictor import SPLIT, Request
from vlp_jax.inference.sources import (
    find_media,
    has_video_extra,
    is_video_name,
    names_files,
)
from vlp_jax.inference.storage import Medium
from vlp_jax.inference.video import video_keys
from vlp_jax.prepare.images import image_or_reason
from vlp_jax.prepare.input_files import file_stamp

MEDIA: tuple[Medium, ...] = ("pictures", "videos")
_GLANCE = 32  # Pixels, when the question is only whether a file is a picture.


class NamedMedia:
    """The photos and the videos that a command's files, folders and data sets stand for."""

    def __init__(self, request: Request) -> None:
        self.photos: list[tuple[str, File | tuple[Pictures, int]]] = []  # each one's name and place
        self.videos: dict[str, bool] = {}  # whether each was found in a folder
        if request[SPLIT] and not any(map(names_picture_set, request.inputs)):
            raise UserError("Only a data set of pictures has splits, and none is given. Leave out --split.")
        for name in request.inputs:
            path = Path(name).expanduser()
            if names_picture_set(name):
                data = open_pictures(name)
                for split in map(data.split, dict.fromkeys(request[SPLIT] or data.splits)):
                    self.photos += [(picture, (split, number)) for number, picture in enumerate(split.names())]
            elif os.path.isdir(path) or names_files(name):  # noqa: PTH112 - unlike Path's, it never raises
                self._add_folder(name)
            elif is_clip(name):
                self.videos[name] = False
            elif os.path.isfile(path):  # noqa: PTH113
                self.photos.append((name, path))
            else:
                raise UserError(f"{name} does not exist. Give a picture, a video, a folder or a data set.")

    def file(self, number: int) -> File:
        place = self.photos[number][1]
        return place[0].file(place[1]) if isinstance(place, tuple) else place

    def keys(self) -> list[str]:
        """Return something for each photo, and then for each video, that differs once it has been touched."""
        photos = [
            f"{name} {place[0].pictures_fingerprint if isinstance(place, tuple) else file_stamp(place)}"
            for name, place in self.photos
        ]
        return photos + video_keys(self.videos)

    def _add_folder(self, source: str) -> None:
        found = find_media(source, MEDIA)
        folder, names = found.root, found.names
        videos = set() if found.shards else {name for name in names if is_video_name(name, MEDIA)}
        self.photos += [(str(folder / name), found.file(name)) for name in names if name not in videos]
        if videos and len(videos) < len(names) and not has_video_extra():
            log.warning(f"The videos in {source} are left out, without the video extra. Run {install_command('video')}")
        else:
            self.videos |= {str(folder / name): True for name in sorted(videos)}


def is_clip(item: Any) -> bool:
    """Tell a clip from a photo. A file's suffix decides, or without a known one whether Pillow can read it."""
    if not isinstance(item, str | os.PathLike):
        return isinstance(item, np.ndarray) and item.ndim > 3
    name = str(Path(item).expanduser())
    if IMAGE_FILE.search(name):
        return False
    if VIDEO_FILE.search(name) or ClipSpan.of(name).start is not None:
        return True
    return os.path.isfile(name) and isinstance(image_or_reason(Path(name), _GLANCE), str)  # noqa: PTH113
