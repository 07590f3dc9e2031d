"""Small copies of photos and clips, for a page."""

import functools
import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from vlp_jax.data import demo
from vlp_jax.data.clips.demo import CLIPS, clips_dataset
from vlp_jax.data.formats.folder import IMAGE_FILE, VIDEO_FILE, ImageFolder
from vlp_jax.data.frames import ClipSpan, spread_frames
from vlp_jax.data.posts.demo import POSTS, posts_dataset
from vlp_jax.data.store import Dataset, is_prepared
from vlp_jax.errors import UserError
from vlp_jax.prepare.images import UnreadableImageError, fit, read_image
from vlp_jax.prepare.videos import UnreadableVideoError, Video
from vlp_jax.report.markup import Html, data_url, tag

_STILL = (125, 200)  # the height and width of each of the four frames that show a clip
_THUMBNAIL = 256  # pixels on the longer side
_DEMOS = {demo.SHAPES: demo.shapes_dataset, POSTS: posts_dataset, CLIPS: clips_dataset}


def of_file(path: Path | None, name: str, clip: bool, size: int) -> Html:
    if path is None:
        return tag("div.absent", "no picture file")
    return _embedded(name, lambda: _stills(path, ClipSpan.of(name)) if clip else read_image(path, size))


class Album:
    """The pictures of a split: from the data set if it holds them, and else from their files."""

    def __init__(self, data: str, split: str, folder: Path | None) -> None:
        self._data, self._split, self._folder = data, split, folder
        self.missing: set[str] = set()
        self.picture, self._folders = functools.cache(self._picture), functools.cache(self._open_folders)

    def _picture(self, name: str, clip: bool) -> Html:
        if self._dataset and name in self._stored:
            return _embedded(name, functools.partial(self._stored_picture, self._dataset, self._stored[name]))
        for folder, file in itertools.product(
            self._folders(clip), [ClipSpan.of(name).video] if clip else _files_of(name)
        ):
            if folder.has(file):
                return of_file(folder.file(file), name, clip, _THUMBNAIL)
        self.missing.add(name)
        return tag("div.absent", name)

    @functools.cached_property
    def _dataset(self) -> Dataset | None:
        try:
            root = _DEMOS[self._data]() if self._data in _DEMOS else Path(self._data)
            return Dataset(root) if is_prepared(root) else None
        except (UserError, OSError):
            return None

    @functools.cached_property
    def _stored(self) -> dict[str, int]:
        if not self._dataset or not (self._dataset.holds_clips or self._dataset.features == demo.FEATURES):
            return {}
        try:
            listed = self._dataset.split(self._split).listings()
            return {one.name: place for place, one in enumerate(listed) if one.region_count}
        except UserError:
            return {}

    def _stored_picture(self, dataset: Dataset, place: int) -> Image.Image:
        split = dataset.splits[self._split]
        if not dataset.holds_clips:
            return demo.redrawn(split.regions(place), _THUMBNAIL)
        pixels_THWC = split.pixels(place)
        return fit(_grid(pixels_THWC[spread_frames(len(pixels_THWC), 4)]), _THUMBNAIL)

    def _open_folders(self, clip: bool) -> list[ImageFolder]:
        """The data set's own comes first, since the other is given for all runs of a report."""
        roots = (self._dataset.pictures if self._dataset else None, self._folder)
        return [ImageFolder(root, VIDEO_FILE if clip else IMAGE_FILE) for root in roots if root]


def _files_of(name: str) -> list[str]:
    """The originals name a photo by its number, or by its feature file: flickr30k_000000002216.npz is 2216.jpg."""
    files = [name, name.removesuffix(".npz")]
    if found := re.fullmatch(r"(\d{1,12})|\w+_(\d{12})\.npz", name):
        number = int(found[1] or found[2])
        coco = {part: f"COCO_{part}_{number:012d}" for part in ("val2014", "train2014")}
        files += [str(number), *coco.values(), *map("/".join, coco.items())]
    return files


def _embedded(name: str, make: Callable[[], Image.Image]) -> Html:
    try:
        make().save(data := io.BytesIO(), "JPEG", quality=82)
    except (UnreadableImageError, UnreadableVideoError, UserError) as error:
        return tag("div.absent", str(error))
    return tag("img", alt=name, title=name, src=data_url("image/jpeg", data.getvalue()))


def _stills(path: Path, span: ClipSpan) -> Image.Image:
    return _grid(Video.open(path).clip(span.start, span.end, 4, _STILL))


def _grid(pixels_4HWC: np.ndarray) -> Image.Image:
    """Grey lines part the frames."""
    _, height, width, _ = pixels_4HWC.shape
    gap = max(1, width // 64)
    grid = Image.new("RGB", (2 * width + gap, 2 * height + gap), "grey")
    for place, pixels_HWC in enumerate(pixels_4HWC):
        grid.paste(Image.fromarray(pixels_HWC), (place % 2 * (width + gap), place // 2 * (height + gap)))
    return grid
