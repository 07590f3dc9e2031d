"""A prepared data set of pictures as the source of an index."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vlp_jax.data.captions.pictures import open_pictures
from vlp_jax.data.clips.kind import KIND as CLIPS
from vlp_jax.data.clips.opening import names_clip_set
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.store import Dataset, is_prepared
from vlp_jax.inference.indexing import DualEncoder
from vlp_jax.inference.sources import (
    CaptionRecord,
    Encoded,
    Part,
    Source,
    digest_of,
    location_of,
)
from vlp_jax.inference.storage import SourceInfo

EncodePictures = Callable[[Sequence[Part], Callable[[int], File]], Iterator[Encoded]]  # given each item's file


class PictureSetSource(Source):
    """The pictures of a prepared data set, with their captions."""

    def __init__(self, model: DualEncoder, encode: EncodePictures, location: str, splits: Sequence[str]) -> None:
        super().__init__(lambda: model)
        data = open_pictures(location)
        self._encode = encode
        self._splits = [data.split(name) for name in dict.fromkeys(splits or data.splits)]
        places = {name: (split, number) for split in self._splits for number, name in enumerate(split.names())}
        self._places = list(places.values())
        self.names = list(places)
        folder = str(data.folder) if data.folder else None
        self.info = SourceInfo(location_of(location), True, ["pictures"], folder, chosen_splits=list(splits))

    def file(self, number: int) -> File:
        split, picture = self._places[number]
        return split.file(picture)

    def stamp(self, number: int) -> str:
        split, picture = self._places[number]
        return f"{split.pictures_fingerprint} {picture}"

    def digest(self, number: int) -> str:
        return digest_of(self.file(number))

    def encode(self, parts: Sequence[Part]) -> Iterator[Encoded]:
        return self._encode(parts, self.file)

    def captions(self) -> Iterator[CaptionRecord]:
        for split in self._splits:
            names = split.names()
            yield from zip(split.texts(), (names[picture] for picture in split.caption_images), strict=True)


def names_picture_set(source: str) -> bool:
    """Tell whether `source` is meant as a data set, and not as one of clips."""
    root = Path(source).expanduser()
    if os.path.isdir(root) and is_prepared(root):  # noqa: PTH112
        return not CLIPS.holds(Dataset(root))
    return source.startswith("demo:") and not names_clip_set(source)
