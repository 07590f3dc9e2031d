"""The data kind of video clips with captions. `prepare/clips.py` plans its data sets, since that decodes videos."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from vlp_jax.data.clips.clip_set import stored_clip
from vlp_jax.data.clips.demo import CLIPS, FEATURES, invent_splits
from vlp_jax.data.clips.frames import ClipSpan, Frames, decode_pixels, spread_frames
from vlp_jax.data.data_kind import DataKind, OptionGroup
from vlp_jax.data.formats.entries import ImageEntry
from vlp_jax.data.store import Dataset, Payload, Split, StoredExample


class ClipKind(DataKind):
    """Video clips with captions. An example is a few frames of a video, or of a stretch of one."""

    name = "clips"
    contents = "video clips"
    noun = "clip"
    made_from = "videos"
    option_groups = ("clips", "images", "part")
    implied_by = ("videos", "video_column")
    version = 3
    config = "clip4mc"
    demo = CLIPS
    demo_folder = "clips-1"

    def refusal(self, group: OptionGroup) -> str:
        if group in ("regions", "no_detector", "no_images"):
            return "Clips are kept as frames, so omit the options for regions. Their size is --frame-size."
        return super().refusal(group)

    def example(self, entry: ImageEntry, payload: Payload | None) -> StoredExample:
        assert isinstance(payload, Frames)
        return stored_clip(entry.name, payload, entry.captions)

    def write_demo(self, out: Path, path: str) -> None:
        self.write(out, FEATURES, invent_splits(), job=path)

    def row_fields(self, entry: ImageEntry, number: int) -> dict[str, Any]:
        span = ClipSpan.of(entry.name)
        return {} if span.start is None else {"name": span.video, "start": span.start, "end": span.end}

    def row_line(self, row: Mapping[str, Any]) -> str:
        if "start" in row:
            row = {**row, "name": f"{row['name']} {row['start']:g}-{row['end']:g} s"}
        return super().row_line(row)

    def stores_pictures(self, dataset: Dataset) -> bool:
        return True

    def stills(self, split: Split, number: int, size: int) -> list[Image.Image]:
        pixels_THWC = decode_pixels(split.payload(number))
        return [Image.fromarray(pixels_THWC[frame]) for frame in spread_frames(len(pixels_THWC), 4)]


KIND = ClipKind()
