"""An index as the server sees it: its images have ids, and it follows updates on the disk.

An id is a checksum of the image's name. So it outlasts an update, and nothing that a client sends becomes a path.
"""

import dataclasses
import functools
import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.inference import storage
from vlp_jax.inference.index import Hit, Index
from vlp_jax.prepare.images import UnreadableImageError
from vlp_jax.prepare.input_files import file_stamp
from vlp_jax.prepare.videos import UnreadableVideoError, Video

THUMBNAIL, PREVIEW = 480, 1600  # pixels on the longer side
_KEPT_THUMBNAILS = 1024  # They take about 30 MB.

Results = list[dict[str, Any]]


class NotFoundError(UserError):
    """The index has no image of that id, or cannot show it."""


class ServedIndex:
    """The index at one moment. A request uses one throughout, and any thread may read it."""

    def __init__(self, index: Index) -> None:
        self.index = index
        id_N = np.fromiter(map(_id_number, index.names()), np.uint64, len(index))
        self._row_N = np.argsort(id_N)
        self._sorted_id_N = id_N[self._row_N]
        self.thumbnail = functools.lru_cache(_KEPT_THUMBNAILS)(functools.partial(_jpeg, index, size=THUMBNAIL))

    def row(self, image_id: str) -> int:
        """Return the row of the image with an id."""
        if len(image_id) == 16 and set(image_id) <= set("0123456789abcdef"):
            number = np.uint64(int(image_id, 16))
            place = int(self._sorted_id_N.searchsorted(number))
            if place < len(self._row_N) and self._sorted_id_N[place] == number:
                return int(self._row_N[place])
        raise NotFoundError("The index has no image with that id. It may have been removed: search again.")

    def name(self, image_id: str) -> str:
        return self.index.rows([self.row(image_id)])[0].image or ""

    def preview(self, name: str) -> bytes:
        return _jpeg(self.index, name, PREVIEW)

    def video(self, name: str) -> Path:
        """Return the file of a clip. No other leaves the server as it is, so it must still be a video."""
        path = self.index.picture(name) if self.index.is_clip(name) else None
        if path is None or not _is_video(path, file_stamp(path)):
            raise NotFoundError("That image has no video file here.")
        return path

    def results(self, hits: Sequence[Hit], first: int) -> Results:
        """Return the objects of `search --json`, with what the page needs besides. `first` results came before them."""
        named = [(hit, hit.image or "") for hit in hits]
        return [
            hit.as_json(rank) | {"id": f"{_id_number(name):016x}", "is_clip": self.index.is_clip(name)}
            for rank, (hit, name) in enumerate(named, first + 1)
        ]


@dataclasses.dataclass(frozen=True)
class ResultRange:
    """The results that a client asks for."""

    offset: int
    top: int


class SearchService:
    """The index in a folder, with its model. Only one thread may call its methods, and any may read `served`."""

    def __init__(self, path: str | os.PathLike[str], *, data: str | None = None, images: str | None = None) -> None:
        self.folder = Path(path).expanduser()
        self._stamp = self._manifest_stamp()  # Before it is read, so that no update in between is missed.
        self.served = ServedIndex(Index(path, data=data, images=images))
        self.served.index.warm_up()

    def is_stale(self) -> bool:
        """Tell whether the index on the disk has changed since it was opened. Any thread may ask this."""
        return self._manifest_stamp() != self._stamp

    def refresh(self) -> ServedIndex:
        """Return the newest index. While the folder holds no sound index, that is the last one that it did."""
        stamp = self._manifest_stamp()
        if stamp != self._stamp:
            try:
                index = self.served.index.reopened()
                if index.model is not self.served.index.model:
                    index.warm_up()
                self.served = ServedIndex(index)
            except (UserError, OSError) as error:
                log.warning(f"{error} Until then, the index is served as it was.")
            else:
                log.info(f"{self.folder} has changed, and has {len(index):,} images now.")
            self._stamp = stamp
        return self.served

    def summary(self) -> dict[str, Any]:
        index = self.refresh().index
        return {"name": self.folder.absolute().name, "images": len(index), "width": index.model.width}

    def browse(self, wanted: ResultRange) -> Results:
        served = self.refresh()
        rows = range(len(served.index))[wanted.offset : wanted.offset + wanted.top]
        return served.results(served.index.rows(rows), wanted.offset)

    def search_text(self, text: str, wanted: ResultRange) -> Results:
        served = self.refresh()
        hits = served.index.search(text, wanted.offset + wanted.top)
        return served.results(hits[wanted.offset :], wanted.offset)

    def search_like(self, image_id: str, wanted: ResultRange) -> Results:
        served = self.refresh()
        return _nearest(served, served.index.vector(served.row(image_id)), wanted)

    def search_picture(self, picture: bytes, wanted: ResultRange) -> Results:
        served = self.refresh()
        return _nearest(served, served.index.model.embed_images([picture])[0], wanted)

    def embed_texts(self, texts: Sequence[str]) -> list[list[float]]:
        return self.refresh().index.model.embed_texts(texts).tolist()

    def embed_picture(self, picture: bytes) -> list[list[float]]:
        return self.refresh().index.model.embed_images([picture]).tolist()

    def _manifest_stamp(self) -> object:
        return file_stamp(self.folder / storage.MANIFEST)


def _nearest(served: ServedIndex, query_D: np.ndarray, wanted: ResultRange) -> Results:
    hits = served.index.search_vector(query_D, wanted.offset + wanted.top)
    return served.results(hits[wanted.offset :], wanted.offset)


def _id_number(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def _jpeg(index: Index, name: str, size: int) -> bytes:
    """Return a picture newly encoded. So a browser can show any format, and no metadata, such as a place, leaves."""
    file = io.BytesIO()
    try:
        index.still(name, size).save(file, "JPEG", quality=84)
    except (UnreadableImageError, UnreadableVideoError, UserError) as error:
        raise NotFoundError(f"That image cannot be shown: {error}") from error
    return file.getvalue()


@functools.lru_cache(256)
def _is_video(path: Path, stamp: object) -> bool:
    try:
        Video.open(path)
    except UnreadableVideoError:
        return False
    return True
