"""Small copies of photos and clips, for a page."""

import functools
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from vlp_jax.data.clips.frames import ClipSpan
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.formats.paths import IMAGE_FILE, VIDEO_FILE, MediaFolder
from vlp_jax.data.formats.shard_set import embedded_picture
from vlp_jax.data.kinds import locate, stored_kind
from vlp_jax.data.store import Dataset, is_prepared
from vlp_jax.errors import UserError
from vlp_jax.prepare.images import UnreadableImageError, read_image, resize_to_fit
from vlp_jax.prepare.videos import UnreadableVideoError, Video
from vlp_jax.report.markup import Html, data_url, tag

_STILL = (125, 200)  # the height and width of each of the four frames that show a clip
_THUMBNAIL = 256  # pixels on the longer side


def file_still(file: File, name: str, clip: bool, size: int) -> Image.Image:
    """Return a photo at `size` pixels, or four frames of the clip `name`."""
    return _video_grid(file, ClipSpan.of(name)) if clip and isinstance(file, Path) else read_image(file, size)


def albums_of(data: str) -> list["Album"]:
    """Return an album for each split of a data set, or none if that does not open."""
    dataset = _open_dataset(data)
    return [Album(data, split, None) for split in dataset.splits] if dataset else []


class Album:
    """The pictures of a split: from the data set if it holds them, and else from their files.

    `data` is a run's `data.path`, and `folder` is a further place to look for the files.
    """

    def __init__(self, data: str, split: str, folder: Path | None) -> None:
        self._data = data
        self._split = split
        self._folder = folder
        self.missing: set[str] = set()
        self.picture = functools.cache(self._picture)
        self._folders = functools.cache(self._open_folders)

    def holds(self, name: str) -> bool:
        """Tell whether the data set itself can show a photo or clip."""
        return name in self._stored_numbers

    def stored_still(self, name: str, size: int) -> Image.Image:
        """Return a photo that the data set holds, or four frames of such a clip."""
        assert self._dataset
        stills = stored_kind(self._dataset).stills(self._dataset.splits[self._split], self._stored_numbers[name], size)
        return stills[0] if len(stills) == 1 else resize_to_fit(_grid(stills), size)

    def _picture(self, name: str, clip: bool) -> Html:
        """Return the thumbnail of a photo or clip. If there is none, return its name, and note that as missing."""
        if self.holds(name):
            return thumbnail_tag(name, functools.partial(self.stored_still, name, _THUMBNAIL))
        files = [ClipSpan.of(name).video] if clip else _possible_files(name)
        for folder in self._folders(clip):
            found = next((folder.file(file) for file in files if folder.has(file)), None)
            if file := found or embedded_picture(folder.root, name):
                return thumbnail_tag(name, functools.partial(file_still, file, name, clip, _THUMBNAIL))
        self.missing.add(name)
        return tag("div.absent", name)

    @functools.cached_property
    def _dataset(self) -> Dataset | None:
        return _open_dataset(self._data)

    @functools.cached_property
    def _stored_numbers(self) -> dict[str, int]:
        """The number in the split of each example that the data set itself can show."""
        try:
            if not self._dataset or not stored_kind(self._dataset).stores_pictures(self._dataset):
                return {}
            return stored_kind(self._dataset).shown_examples(self._dataset.split(self._split))
        except UserError:
            return {}

    def _open_folders(self, clip: bool) -> list[MediaFolder]:
        """Return the folders to look in. The data set's comes first, since the other serves all runs of a report."""
        roots = (self._dataset.pictures if self._dataset else None, self._folder)
        return [MediaFolder(root, VIDEO_FILE if clip else IMAGE_FILE) for root in roots if root]


def _open_dataset(data: str) -> Dataset | None:
    """Return the prepared data set that `data` names, if it still opens."""
    try:
        root = locate(data)
        return Dataset(root) if is_prepared(root) else None
    except (UserError, OSError):
        return None


def _possible_files(name: str) -> list[str]:
    """Return the names that a photo's file may have.

    The originals name a photo by its number, or by its feature file: flickr30k_000000002216.npz is 2216.jpg.
    """
    files = [name, name.removesuffix(".npz")]
    if match := re.fullmatch(r"(\d{1,12})|\w+_(\d{12})\.npz", name):
        number = int(match[1] or match[2])
        coco = {part: f"COCO_{part}_{number:012d}" for part in ("val2014", "train2014")}
        files += [str(number), *coco.values(), *map("/".join, coco.items())]
    return files


def thumbnail_tag(name: str, make: Callable[[], Image.Image]) -> Html:
    """Return the picture that `make` gives as a JPEG inside a tag, or the reason why there is none."""
    data = io.BytesIO()
    try:
        make().save(data, "JPEG", quality=82)
    except (UnreadableImageError, UnreadableVideoError, UserError) as error:
        return tag("div.absent", str(error))
    return tag("img", alt=name, title=name, src=data_url("image/jpeg", data.getvalue()))


def _video_grid(path: Path, span: ClipSpan) -> Image.Image:
    pixels_THWC = Video.open(path).clip(span.start, span.end, 4, _STILL)
    return _grid([Image.fromarray(pixels_HWC) for pixels_HWC in pixels_THWC])


def _grid(frames: Sequence[Image.Image]) -> Image.Image:
    """Lay out four frames two by two, with grey lines between them."""
    width, height = frames[0].size
    gap = max(1, width // 64)
    grid = Image.new("RGB", (2 * width + gap, 2 * height + gap), "grey")
    for place, frame in enumerate(frames):
        row, column = divmod(place, 2)
        grid.paste(frame, (column * (width + gap), row * (height + gap)))
    return grid
